// Earlier releases picked the buckets from measurements, and stored the pick.
#pragma once

#include "comm/communicator.h"
#include "lockstep/v1/job_spec.pb.h"
#include "worker/storage/output_folder.h"

namespace lockstep {

// Sets the job's tuning.bucket_mib to what the output folder has for this
// layout, so that such a job keeps its rounding. All ranks must call it, and
// only rank 0 has `folder`.
absl::Status ApplyStoredBuckets(v1::ResolvedJob& job, Rendezvous& rendezvous,
                                const OutputFolder* folder);

}  // namespace lockstep
