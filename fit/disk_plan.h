// How much of its output folder's disk a job takes.
#pragma once

#include "base/arithmetic.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// In bytes. An export is the merged model and the adapter, either of which a
// job may lack.
struct DiskSizes {
  double checkpoint = 0;
  double merged = 0;
  double adapter = 0;
};

// The peak, in bytes. It is a range because saves by the clock, and those of
// best steps, cannot be counted in advance.
struct DiskSpace {
  double least = 0;
  double most = 0;
};

// What the job adds to a folder that has `checkpoints` already, as it trains
// from after step `steps.begin` through `steps.end`.
DiskSpace DiskSpaceFor(const v1::JobSpec& spec, const DiskSizes& sizes,
                       Range steps, int checkpoints);

}  // namespace lockstep
