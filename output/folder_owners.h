// Whose output folders a job would write in.
#pragma once

#include <map>
#include <string>

namespace lockstep {

// Whether a folder at `path` could disturb the job in `output_dir`, as one at
// checkpoints/attempt-0009 would stop it. One at models/mine could not.
bool IsAmongFilesOfJob(const std::string& path, const std::string& output_dir);

// By folder, the owner that its record names, or "". They are the job's own
// folder and, unless that already has an owner, any whose files it lies among.
using FolderOwners = std::map<std::string, std::string>;
FolderOwners FoldersWrittenBy(const std::string& real_output_dir);

}  // namespace lockstep
