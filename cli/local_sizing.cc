#include "cli/local_sizing.h"

#include "data/job_size.h"
#include "fit/fit.h"

namespace lockstep::cli {

absl::Status SizeLocally(v1::ResolvedJob& job, const DataOptions& options,
                         const std::optional<Hardware>& hardware) {
  if (!LeavesSizeOpen(job)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const DataSize size, MeasureData(job, options));
  SettleSize(ChooseSize(job, size,
                        [&](v1::ResolvedJob tried) {
                          return !hardware || FitJob(tried, *hardware).fits();
                        }),
             job);
  return absl::OkStatus();
}

}  // namespace lockstep::cli
