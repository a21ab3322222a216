#pragma once

#include <string>
#include <vector>

#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

struct SpecPath {
  std::string key;  // Without indexes: "data.train.path".
  std::string path;
};

// The files, folders and globs that a job names, without names such as "bytes".
std::vector<SpecPath> PathsIn(const v1::JobSpec& spec);

// `paths` are one for each of those, in that order.
void ReplacePaths(const std::vector<SpecPath>& paths, v1::JobSpec& spec);

}  // namespace lockstep
