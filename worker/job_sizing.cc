#include "worker/job_sizing.h"

#include "data/job_size.h"
#include "fit/fit.h"

namespace lockstep {
namespace {

constexpr const char* kSizedSpecKey = "sized-spec";

absl::StatusOr<v1::JobSpec> MeasureAndFit(const internal::Sizing& sizing,
                                          v1::ResolvedJob job,
                                          const DataOptions& options) {
  const Hardware hardware =
      sizing.has_gpu()
          ? GpuNode(sizing.gpu(), sizing.devices_per_node(),
                    sizing.node_memory_bytes())
          : CpuNode(sizing.node_memory_bytes(), sizing.devices_per_node());
  *job.mutable_spec() = sizing.unfitted();
  ASSIGN_OR_RETURN(const DataSize size, MeasureData(job, options));
  SettleSize(ChooseSize(job, size,
                        [&](v1::ResolvedJob tried) {
                          return FitJob(tried, hardware).fits();
                        }),
             job);
  if (const v1::Plan plan = FitJob(job, hardware); !plan.fits())
    return FailedPrecondition("{}", plan.advice());
  return job.spec();
}

}  // namespace

absl::StatusOr<v1::JobSpec> AgreeOnSize(const internal::TrainTask& task,
                                        const v1::ResolvedJob& job,
                                        const DataOptions& options,
                                        CoordinatorLink& link) {
  v1::JobSpec spec;
  if (task.id().rank() != 0) {
    ASSIGN_OR_RETURN(const std::string bytes, link.Get(kSizedSpecKey));
    if (spec.ParseFromString(bytes)) return spec;
    return absl::InternalError("Rank 0 sent a job that cannot be read.");
  }
  ASSIGN_OR_RETURN(spec, MeasureAndFit(task.sizing(), job, options));
  link.ReportSize(spec);
  RETURN_IF_ERROR(link.Put(kSizedSpecKey, spec.SerializeAsString()));
  return spec;
}

}  // namespace lockstep
