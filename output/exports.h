// What an output folder's exports hold, and which of them may be removed.
#pragma once

#include <string>
#include <vector>

#include "base/status.h"
#include "proto/export_spec.h"

namespace lockstep {

// Where in an export its PEFT folder is, if the job has an adapter, and the
// list of its files that sha256sum checks.
inline constexpr const char* kExportedAdapterPath = "adapter";
inline constexpr const char* kExportedSumsPath = "lockstep/SHA256SUMS";

// How the names of that step's exports start.
std::string ExportPrefix(int step);

// The link to what the job delivers: `model`, or else `adapter`.
std::string ResultPath(const v1::JobSpec& spec);

// The files and folders that the job's model, tokenizer and template come from.
std::vector<std::string> ModelPathsOf(const v1::JobSpec& spec);

// Refuses the `model` or `best` of a job that wrote only its adapter.
absl::Status CheckNotAdapterOnly(const std::string& model_dir);

// It holds an empty file for each export that no job has started from, by the
// export's name. Only those may be removed, so that an export from a release
// that kept no such list stays.
std::string UnusedExportsFolder(const std::string& output_dir);

// If `path` leads into some job's export, that export will not be removed.
absl::Status KeepExportAt(const std::string& path);

}  // namespace lockstep
