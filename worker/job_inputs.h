#pragma once

#include <functional>
#include <string>

#include "data/job_data.h"
#include "worker/checkpoint/hf_weights.h"

namespace lockstep {

// All that a job reads, opened and checked before anything is written.
struct JobInputs {
  TextSettings text;
  HfWeights weights;  // Random weights have the checksum "".
  JobData data;
  JobLength length;
};

// Downloads the model and tokenizes the data where that has not been done.
// `notify` gets progress and remarks for the job's owner. Only rank 0 reads
// token shards through.
// Errors: CANCELLED if a stop signal arrives meanwhile.
absl::StatusOr<JobInputs> OpenJobInputs(
    const v1::ResolvedJob& job, int rank,
    const std::function<void(const std::string&)>& notify);

}  // namespace lockstep
