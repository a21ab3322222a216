#pragma once

#include <cstdint>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// What backward computes again, so that forward need not keep it. Each includes
// those before it.
enum class Recompute : uint8_t { kNone, kActivations, kMlp, kBlocks };

// What a worker is asked to compute, apart from the model.
struct Workload {
  DType compute = DType::kF32;
  bool on_gpu = false;
  // Of this worker's part of a sequence, which is usually all of it.
  int64_t sequence_length = 0;
  int64_t micro_batch_size = 0;
  // This worker's most sequences in one step.
  int64_t batch_size = 0;
  Recompute recompute = Recompute::kNone;
  // These two need whole blocks to be recomputed. Blocks' inputs wait on the
  // host, and tokenwise branches take so many tokens at once, or all if 0.
  bool offloads = false;
  int64_t tile_tokens = 0;
  // The blocks' linear layers multiply in 8 bits. The compute type is BF16.
  bool fp8 = false;
  // The residual stream and its gradient are in the compute type, not in FP32.
  bool narrow_residual = false;
  // Whether to use the ops that stand for several.
  bool fuses = false;
  // A sequence is a row for whole preference pairs, twice the job's length.
  bool has_pairs = false;
  bool compact_state = false;
  int workers = 1;
  // So many neighbouring ranks read the same sequences, and each takes a part
  // of every one. `unsplit_length` counts only then.
  int context_parallel = 1;
  int64_t unsplit_length = 0;
  // Each needs the one before it.
  bool shard_optimizer = false;
  bool shard_gradients = false;
  bool shard_weights = false;
  // So many neighbouring ranks share one copy of what is sharded; 1 without.
  int shard_group = 1;
  int64_t bucket_bytes = 0;
  // Whether FP32 gradients are narrowed to BF16 to travel.
  bool narrow_gradients = false;
  // For the keys of the objective, and of the router's balance loss.
  v1::TrainingSpec training;

  // On the reference back end, FP64 stands in for it.
  DType fp32() const {
    return compute == DType::kF64 ? DType::kF64 : DType::kF32;
  }
  // Of gradients and optimizer state. Vectors are too small to be worth
  // compacting.
  DType StateType(bool is_vector) const {
    return compact_state && !is_vector ? compute : fp32();
  }
  bool splits_sequences() const { return context_parallel > 1; }
  int64_t whole_length() const {
    return splits_sequences() ? unsplit_length : sequence_length;
  }
  // A worker's part of a row of so many tokens, with any padding.
  int64_t PartLength(int64_t whole) const;
  // The global batch is divided among so many sets of ranks.
  int data_ranks() const { return workers / context_parallel; }
  int DataRankOf(int rank) const { return rank / context_parallel; }
  int64_t longest_document() const {
    return has_pairs ? whole_length() / 2 : whole_length();
  }
  bool tiles() const { return tile_tokens > 0; }
  // Micro-batches in a step.
  int64_t passes() const { return CeilDiv(batch_size, micro_batch_size); }
  // How many ranks hold the same shard.
  int replicas() const { return workers / shard_group; }
  bool has_shard_groups() const { return shard_group > 1 && replicas() > 1; }
  // The CPU's backward computes the MLP's activations again, over their
  // gradient, which is in its cache. For a GPU that write is one more pass over
  // memory.
  bool keeps_mlp_activations() const {
    return on_gpu && recompute == Recompute::kNone;
  }
};

DType ComputeType(v1::TrainingSpec::Precision precision);

// `spec` must be resolved and fitted.
Workload WorkloadOf(const v1::JobSpec& spec);

}  // namespace lockstep
