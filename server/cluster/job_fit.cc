#include "server/cluster/job_fit.h"

#include <algorithm>

#include "plan/fit.h"

namespace lockstep {
namespace {

struct FittedJob {
  v1::JobSpec spec;
  v1::Plan plan;
};

FittedJob FitTo(const v1::ResolvedJob& job, const DevicePool& pool,
                int workers) {
  v1::ResolvedJob copy;  // Without the lists of files, which can be long.
  *copy.mutable_shape() = job.shape();
  *copy.mutable_spec() = job.spec();
  v1::ResourcesSpec& resources = *copy.mutable_spec()->mutable_resources();
  resources.set_workers(workers);
  resources.set_device(pool.is_gpu() ? v1::ResourcesSpec::DEVICE_CUDA
                                     : v1::ResourcesSpec::DEVICE_CPU);
  v1::Plan plan = FitJob(copy, HardwareOf(pool));
  return {copy.spec(), std::move(plan)};
}

}  // namespace

Hardware HardwareOf(const DevicePool& pool) {
  return pool.is_gpu() ? GpuNode(pool.gpu, pool.devices_per_node)
                       : CpuNode(pool.node_memory_bytes, pool.devices_per_node);
}

v1::JobSpec FitAttempt(const v1::ResolvedJob& job, const DevicePool& pool,
                       int workers) {
  return FitTo(job, pool, workers).spec;
}

int LeastWorkers(const v1::JobSpec& spec) {
  return spec.resources().has_min_workers() ? spec.resources().min_workers()
                                            : spec.resources().workers();
}

PoolFit FitPool(const v1::ResolvedJob& job, const DevicePool& pool) {
  int enough = job.spec().resources().workers();
  if (const v1::Plan whole = FitTo(job, pool, enough).plan; !whole.fits())
    return {.revision = pool.revision, .advice = whole.advice()};
  // Fewer workers hold larger shards. Most jobs fit at their minimum, so the
  // search starts there.
  for (int least = LeastWorkers(job.spec()), tried = least; least < enough;
       tried = (least + enough) / 2) {
    if (FitTo(job, pool, tried).plan.fits()) {
      enough = tried;
    } else {
      least = tried + 1;
    }
  }
  return {.revision = pool.revision, .least_workers = enough};
}

absl::StatusOr<v1::JobSpec> FitNewJob(const v1::ResolvedJob& job,
                                      const std::vector<DevicePool>& pools) {
  const v1::ResourcesSpec& resources = job.spec().resources();
  const bool gpu = resources.device() == v1::ResourcesSpec::DEVICE_AUTO
                       ? std::ranges::any_of(pools, &DevicePool::is_gpu)
                       : resources.device() == v1::ResourcesSpec::DEVICE_CUDA;
  std::string advice;
  for (const DevicePool& pool : pools) {
    if (pool.is_gpu() != gpu) continue;
    FittedJob fitted = FitTo(job, pool, resources.workers());
    if (fitted.plan.fits()) return std::move(fitted.spec);
    advice = fitted.plan.advice();
  }
  if (advice.empty()) return job.spec();
  return FailedPrecondition("{}", advice);
}

}  // namespace lockstep
