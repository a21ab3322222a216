// What makes two jobs the same job, so that one may resume the other: all that
// decides the weights, by content and not by path. The job's length, resources,
// tuning, checkpoints and validation files may change.
#pragma once

#include <string>

#include "data/job_data.h"
#include "lockstep/internal/storage.pb.h"

namespace lockstep {

// `weights_checksum` is of the starting weights, or "" if they are random.
internal::OutputRecord IdentityOf(const v1::ResolvedJob& job,
                                  const JobData& data,
                                  const std::string& weights_checksum);

// The first way in which `ours` differs from `stored`, as a clause; "" if none.
std::string DescribeDifference(const internal::OutputRecord& stored,
                               const internal::OutputRecord& ours);

}  // namespace lockstep
