#include "plan/workload.h"

#include "proto/preference_job.h"

namespace lockstep {
namespace {

// An elastic job may have a number of workers that its groups do not divide.
// They then grow until they do, so that no worker holds more.
int ShardGroupOf(const v1::TuningSpec& tuning, int workers) {
  if (tuning.sharding() <= v1::TuningSpec::SHARDING_NONE) return 1;
  int size = tuning.has_shard_group() ? std::min(tuning.shard_group(), workers)
                                      : workers;
  while (workers % size != 0) ++size;
  return size;
}

Recompute RecomputeOf(const v1::TuningSpec& tuning) {
  switch (tuning.recompute()) {
    case v1::TuningSpec::RECOMPUTE_ACTIVATIONS:
      return Recompute::kActivations;
    case v1::TuningSpec::RECOMPUTE_MLP:
      return Recompute::kMlp;
    case v1::TuningSpec::RECOMPUTE_BLOCKS:
      return Recompute::kBlocks;
    default:
      return Recompute::kNone;
  }
}

}  // namespace

DType ComputeType(v1::TrainingSpec::Precision precision) {
  if (precision == v1::TrainingSpec::PRECISION_FP32) return DType::kF32;
  return precision == v1::TrainingSpec::PRECISION_FP16 ? DType::kF16
                                                       : DType::kBF16;
}

Workload WorkloadOf(const v1::JobSpec& spec) {
  const v1::TuningSpec& tuning = spec.tuning();
  const int workers = spec.resources().workers();
  const int shard_group = ShardGroupOf(tuning, workers);
  const v1::TuningSpec::Sharding sharding =
      shard_group > 1 ? tuning.sharding() : v1::TuningSpec::SHARDING_NONE;
  const DType compute = ComputeType(spec.training().precision());
  const bool on_gpu =
      spec.resources().device() == v1::ResourcesSpec::DEVICE_CUDA;
  const bool narrow_residual =
      tuning.residual_dtype() == v1::TuningSpec::RESIDUAL_DTYPE_AUTO
          ? on_gpu && compute == DType::kBF16
          : tuning.residual_dtype() == v1::TuningSpec::RESIDUAL_DTYPE_BF16;
  const bool has_pairs = HoldsPairs(spec);
  const bool recomputes_blocks = RecomputeOf(tuning) == Recompute::kBlocks;
  return {.compute = compute,
          .on_gpu = on_gpu,
          .sequence_length =
              int64_t{spec.data().sequence_length()} * (has_pairs ? 2 : 1),
          .micro_batch_size = spec.training().micro_batch_size(),
          .batch_size = CeilDiv(spec.training().global_batch_size(), workers),
          .recompute = RecomputeOf(tuning),
          .offloads = recomputes_blocks &&
                      tuning.offload() == v1::TuningSpec::OFFLOAD_ACTIVATIONS,
          .tile_tokens = recomputes_blocks ? tuning.tile_tokens() : 0,
          .fp8 = spec.training().precision() == v1::TrainingSpec::PRECISION_FP8,
          .narrow_residual = narrow_residual,
          .fuses = on_gpu && tuning.fusion() != v1::TuningSpec::FUSION_NEVER,
          .has_pairs = has_pairs,
          .compact_state =
              spec.optimizer().state() == v1::OptimizerSpec::STATE_COMPACT,
          .workers = workers,
          .shard_optimizer = sharding >= v1::TuningSpec::SHARDING_OPTIMIZER,
          .shard_gradients = sharding >= v1::TuningSpec::SHARDING_GRADIENTS,
          .shard_weights = sharding >= v1::TuningSpec::SHARDING_WEIGHTS,
          .shard_group = shard_group,
          .bucket_bytes = static_cast<int64_t>(tuning.bucket_mib() * (1 << 20)),
          .narrow_gradients =
              workers > 1 &&
              tuning.reduce_dtype() == v1::TuningSpec::REDUCE_DTYPE_BF16,
          .training = spec.training()};
}

}  // namespace lockstep
