#include "server/cluster/job_fit.h"

#include <algorithm>
#include <cmath>

#include "base/units.h"
#include "config/spec_fields.h"
#include "fit/fit.h"
#include "fit/layout_choice.h"
#include "proto/job_models.h"

namespace lockstep {
namespace {

struct FittedJob {
  v1::JobSpec spec;
  v1::Plan plan;
};

FittedJob FitTo(const v1::ResolvedJob& job, const DevicePool& pool, int workers,
                double memory_limit = INFINITY) {
  v1::ResolvedJob copy = SameModelsWith(job, job.spec());
  v1::ResourcesSpec& resources = *copy.mutable_spec()->mutable_resources();
  resources.set_workers(workers);
  resources.set_device(pool.is_gpu() ? v1::ResourcesSpec::DEVICE_CUDA
                                     : v1::ResourcesSpec::DEVICE_CPU);
  Hardware hardware = HardwareOf(pool);
  hardware.memory_bytes = std::min(hardware.memory_bytes, memory_limit);
  v1::Plan plan = FitJob(copy, hardware);
  return {copy.spec(), std::move(plan)};
}

double MemoryLimitOn(const DevicePool& pool,
                     const internal::StoredJob& stored) {
  const auto found = stored.memory_limits().find(pool.gpu.model());
  return found == stored.memory_limits().end() ? INFINITY : found->second;
}

}  // namespace

Hardware HardwareOf(const DevicePool& pool) {
  return pool.is_gpu()
             ? GpuNode(pool.gpu, pool.devices_per_node, pool.node_memory_bytes)
             : CpuNode(pool.node_memory_bytes, pool.devices_per_node);
}

v1::JobSpec FitAttempt(const v1::ResolvedJob& job,
                       const internal::StoredJob& stored,
                       const DevicePool& pool, int workers) {
  return FitTo(job, pool, workers, MemoryLimitOn(pool, stored)).spec;
}

std::optional<std::string> ShrinkLayout(const v1::ResolvedJob& job,
                                        internal::StoredJob& stored,
                                        const DevicePool& pool, int workers) {
  // How much was missing is not known, and each try costs a start.
  constexpr double kShareOfFailedLayout = 0.9;
  if (!pool.is_gpu()) return std::nullopt;
  const double failed = FitTo(job, pool, workers, MemoryLimitOn(pool, stored))
                            .plan.bytes_per_worker();
  const double limit = kShareOfFailedLayout * failed;
  const v1::Plan next = FitTo(job, pool, workers, limit).plan;
  if (next.bytes_per_worker() >= failed ||
      next.offloaded_bytes_per_worker() >
          OffloadRoom(HardwareOf(pool), workers))
    return std::nullopt;
  (*stored.mutable_memory_limits())[pool.gpu.model()] = limit;
  return fmt::format(
      "It ran out of GPU memory with a layout of {} a worker, so it goes on "
      "with one of {}: micro_batch_size {}, sharding {}, recompute {}{}{}{}.",
      FormatBytes(std::llround(failed)),
      FormatBytes(std::llround(next.bytes_per_worker())),
      next.micro_batch_size(), SpellEnum(next.sharding()),
      SpellEnum(next.recompute()),
      next.tile_tokens() > 0
          ? fmt::format(", tile_tokens {}", next.tile_tokens())
          : "",
      next.offloaded_bytes_per_worker() > 0 ? ", offload activations" : "",
      next.context_parallel() > 1
          ? fmt::format(", context_parallel {}", next.context_parallel())
          : "");
}

int LeastWorkers(const v1::JobSpec& spec) {
  return spec.resources().has_min_workers() ? spec.resources().min_workers()
                                            : spec.resources().workers();
}

int WorkerMultiple(const v1::ResolvedJob& job) {
  return std::max(1, job.spec().tuning().context_parallel());
}

PoolFit FitPool(const v1::ResolvedJob& job, const DevicePool& pool) {
  int enough = job.spec().resources().workers();
  if (const v1::Plan whole = FitTo(job, pool, enough).plan; !whole.fits())
    return {.revision = pool.revision, .advice = whole.advice()};
  // Fewer workers hold larger shards. Most jobs fit at their minimum, so the
  // search starts there.
  const int multiple = WorkerMultiple(job);
  for (int least = LeastWorkers(job.spec()), tried = least; least < enough;
       tried = (least + enough) / 2 / multiple * multiple) {
    if (FitTo(job, pool, tried).plan.fits()) {
      enough = tried;
    } else {
      least = tried + multiple;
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
