#pragma once

#include <string>
#include <vector>

#include "base/status.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

inline constexpr int kMaxWorkers = 4096;

struct Resolution {
  v1::ResolvedJob job;
  std::vector<std::string> notices;  // What the job asks for and will not get.
};

// Checks a job, fills in its defaults, reads its model's config.json, and turns
// its folders and globs into files. Weights and data are not opened.
// Errors: INVALID_ARGUMENT, with a message that starts with the key at fault.
absl::StatusOr<Resolution> ResolveJob(const v1::JobSpec& spec);

int DefaultSequenceLength(const v1::ModelShape& shape);

// Sequences at once for a job that does not say: enough tokens for the matrix
// products to run at full speed, and no more.
int DefaultMicroBatchSize(int sequence_length);

}  // namespace lockstep
