// Every buffer that a worker holds on its device, known before it starts.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "plan/bucket_plan.h"

namespace lockstep {

enum class MemoryPart : uint8_t {
  kWeights,
  kGradients,
  kOptimizer,
  kActivations,
  kLogits
};

// Each linear layer scales three tensors to FP8.
enum class Fp8Operand : uint8_t { kInput, kWeight, kOutputGradient };
inline constexpr int kFp8Operands = 3;
inline constexpr int kFloatsInAnFp8Scaling = 4;

constexpr DType Fp8FormatOf(Fp8Operand operand) {
  return operand == Fp8Operand::kOutputGradient ? DType::kE5M2 : DType::kE4M3;
}

inline constexpr int kDoublesInStepTotals = 7;

// A matrix in the worker's arena. The default stands for none.
struct Buffer {
  bool present() const { return offset >= 0; }
  int64_t bytes() const { return rows * stride * SizeOf(dtype); }
  Buffer Row(int64_t row) const {
    return {offset + row * stride * SizeOf(dtype), dtype, 1, cols, stride};
  }

  int64_t offset = -1;  // In bytes.
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;
};

// A rank's shard of a bucket is its 1/shard_group of it.
struct BucketBuffers {
  Bucket bucket;
  Buffer weights;  // Whole; but only the shard, if they are fetched.
  // These cover the shard. Without `master`, the weights serve.
  Buffer master;
  std::vector<Buffer> rule_state;  // As the plan's `rule_state_names`.
  Buffer gradients;                // Whole.
  Buffer gradient_shard;           // Only where gradients are sharded.
  int follows = -1;  // As in RingSlot, if `gradients` lie in the ring.
};

// The worker's arena is cut as this says, so the two cannot drift apart.
// Ownership: borrows the description's parameters.
class MemoryPlan {
 public:
  // The update rule keeps a tensor of each of `state_names` beside the master
  // weights. PlanMemory, in the engine, makes a worker's whole plan.
  MemoryPlan(const ModelDescription& model, const Workload& work,
             std::span<const char* const> state_names);

  // For an objective's own buffers.
  Buffer Add(MemoryPart part, DType dtype, int64_t rows, int64_t cols);

  int64_t bytes() const { return bytes_; }
  int64_t BytesOf(MemoryPart part) const;
  Buffer operator[](BufferId id) const {
    return id.present() ? token_buffers_[id.index] : Buffer();
  }

  ParameterLayout trained;
  ParameterLayout frozen;
  std::span<const char* const> rule_state_names;

  // The arena's start, which spans all weights, gradients and optimizer state.
  Buffer parameters;
  std::vector<BucketBuffers> buckets;
  Buffer narrow_gradients;
  // The start of the frozen layout, as far as it is not fetched.
  Buffer frozen_weights;
  // With sharded weights: each block's shard of the rest, and two rows that
  // each hold a whole block, its frozen bytes first.
  std::vector<Buffer> frozen_shards;
  Buffer fetched_blocks;
  Buffer dequantized;  // One quantized parameter at a time.
  // By LinearLayer::fp8_index: a row for the weight in FP8, and one for its
  // transpose. Unless they are kept for the step, all are the same
  // memory.
  std::vector<Buffer> fp8_weights;
  bool keeps_fp8_weights = false;
  Buffer fp8_scalings;  // A row of Fp8Scaling for each rank.

  // By block, in a pinned allocation on the host. Absent for an input that
  // stays on the device.
  std::vector<Buffer> offloaded_inputs;
  int64_t offloaded_bytes = 0;

  Buffer delta_workspace;  // For linear attention. The engine sizes it.
  Buffer logits;           // For one chunk of the tokens.
  Buffer losses;
  std::vector<Buffer> rope_tables;  // As the model's `ropes`.
  // LongRoPE turns documents of up to so many tokens by other factors, whose
  // rows end each table. It is 0 unless documents can be both short and long.
  int64_t short_rope_positions = 0;
  Buffer rope_rows;  // Then, each token's row of the tables, for the batch.
  // Three rows: tokens, targets and positions.
  Buffer batch;
  Buffer trained_rows;  // The three rows of TrainedRows, for the batch.
  Buffer dropout_keys;  // One for each of the batch's tokens.
  Buffer idle_batch;    // For a rank with no sequence, which must still fetch.
  // Where workers split sequences: two rows for each of MicroBatch's tensors of
  // these names, and the bytes in which they trade tokens for heads. The first
  // ends with a sequence of padding, for an idle pass.
  Buffer whole_sequences;
  Buffer padding_marks;
  Buffer exchange_room;
  // What one collective sums over the ranks: StepTotals, and then the next two.
  Buffer totals;
  Buffer balance_loss;  // Its sum over the documents.
  Buffer expert_loads;  // A row for each layer of experts.
  Buffer documents;     // How many the global batch has.
  // Room for the step's inputs and the optimizer's scalars.
  Buffer step_inputs;
  Buffer update_state;
  // A row for each rank, through which they share small things.
  Buffer exchange;

 private:
  void AddTotals(const RoutingTally& routing);
  void AddTrained(const Workload& work);
  void AddFrozen(const ModelDescription& model, const Workload& work);
  void AddFp8(const ModelDescription& model, const Workload& work);
  void AddRope(const ModelDescription& model, const Workload& work);
  void AddTokenBuffers(const ModelDescription& model, const Workload& work);
  // Each of `groups` lists token buffers that lie in one place.
  void AddSharedBuffers(const std::map<std::string, std::vector<int>>& groups,
                        const ModelDescription& model, const Workload& work);
  void AddOffloadedInputs(const ModelDescription& model);

  int64_t bytes_ = 0;
  std::map<MemoryPart, int64_t> bytes_by_part_;
  std::vector<Buffer> token_buffers_;
};

}  // namespace lockstep
