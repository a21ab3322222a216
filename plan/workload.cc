#include "plan/workload.h"

#include "base/fp8.h"
#include "proto/preference_job.h"

namespace lockstep {
namespace {

// An elastic job may have a number of workers that its groups do not divide.
// They then grow until they do, so that no worker holds more.
int GroupSize(int wanted, int workers) {
  int size = std::min(wanted, workers);
  while (workers % size != 0) ++size;
  return size;
}

int ShardGroupOf(const v1::TuningSpec& tuning, int workers) {
  if (tuning.sharding() <= v1::TuningSpec::SHARDING_NONE) return 1;
  return tuning.has_shard_group() ? GroupSize(tuning.shard_group(), workers)
                                  : workers;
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

int64_t Workload::PartLength(int64_t whole) const {
  if (!splits_sequences()) return whole;
  // A teacher has no FP8, but must have its student's parts.
  const bool trains_in_fp8 =
      training.precision() == v1::TrainingSpec::PRECISION_FP8;
  // Whole vectors, or some number of rows could make a GPU load new kernels
  // while collectives run.
  const int64_t multiple = on_gpu ? 8 : 1;
  return RoundUp(CeilDiv(whole, context_parallel),
                 trains_in_fp8 ? kFp8Multiple : multiple);
}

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
  const int context_parallel =
      tuning.context_parallel() > 1
          ? GroupSize(tuning.context_parallel(), workers)
          : 1;
  Workload work{
      .compute = compute,
      .on_gpu = on_gpu,
      .micro_batch_size = spec.training().micro_batch_size(),
      .batch_size = CeilDiv(spec.training().global_batch_size(),
                            workers / context_parallel),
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
      .context_parallel = context_parallel,
      .unsplit_length =
          int64_t{spec.data().sequence_length()} * (has_pairs ? 2 : 1),
      .shard_optimizer = sharding >= v1::TuningSpec::SHARDING_OPTIMIZER,
      .shard_gradients = sharding >= v1::TuningSpec::SHARDING_GRADIENTS,
      .shard_weights = sharding >= v1::TuningSpec::SHARDING_WEIGHTS,
      .shard_group = shard_group,
      .bucket_bytes = static_cast<int64_t>(tuning.bucket_mib() * (1 << 20)),
      .narrow_gradients = workers > 1 && tuning.reduce_dtype() ==
                                             v1::TuningSpec::REDUCE_DTYPE_BF16,
      .training = spec.training()};
  work.sequence_length = work.PartLength(work.unsplit_length);
  return work;
}

}  // namespace lockstep
