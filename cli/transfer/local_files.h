// Which of this machine's files a job needs. The Python client has the same
// rules, in python/lockstep/_local_files.py.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/status.h"
#include "config/job_file.h"

namespace lockstep::cli {

// The files for each path of the jobs at which this machine has any.
absl::StatusOr<std::map<std::string, std::set<std::string>>> FindLocalFiles(
    const std::vector<JobFile>& jobs);

// The folder from which the files for `path` are named: the one above the part
// of it that is no glob.
std::string TopFolderOf(const std::string& path);

}  // namespace lockstep::cli
