// The keys of a job that is sent its steps.
#pragma once

#include "base/status.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// Sets, among `defaults`, those that differ for a policy job.
void SetPolicyDefaults(const v1::JobSpec& given, v1::JobSpec& defaults);

// Refuses the keys that do not go with the job's objective, be it a policy or
// not.
absl::Status CheckPolicyKeys(const v1::JobSpec& given);

// Once the sequence length is known. A step has any number of rollouts, which
// the workers take in parts; global_batch_size becomes the rows of one part.
absl::Status ResolvePolicyBatch(const v1::JobSpec& given, v1::JobSpec& spec);

}  // namespace lockstep
