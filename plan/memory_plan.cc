#include "plan/memory_plan.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "plan/head_split.h"
#include "plan/phase_sharing.h"

namespace lockstep {
namespace {

constexpr int64_t kBufferAlignment = 256;

// The classifier takes as many tokens at once as have this many logits. Each
// chunk reads the whole classifier and its gradient, so fewer would be slower.
constexpr int64_t kLogitsPerChunk = int64_t{1} << 25;
// A GPU needs thousands of tokens for that reading to hide behind the matmuls.
constexpr int64_t kLogitsPerGpuChunk = int64_t{1} << 30;

int64_t ClassifierChunks(int64_t tokens, int64_t vocab, bool on_gpu) {
  const int64_t logits = on_gpu ? kLogitsPerGpuChunk : kLogitsPerChunk;
  const int64_t chunks = CeilDiv(tokens, std::max<int64_t>(1, logits / vocab));
  // A power of two keeps the usual batches in whole Tensor Core tiles.
  return on_gpu ? static_cast<int64_t>(std::bit_ceil<uint64_t>(chunks))
                : chunks;
}

// The first setting under which backward pays the cost.
std::optional<Recompute> LeastRecomputeFor(TokenBuffer::Cost cost,
                                           const Workload& work) {
  switch (cost) {
    case TokenBuffer::Cost::kFusedIntoBackward:
      return work.keeps_mlp_activations() ? Recompute::kActivations
                                          : Recompute::kNone;
    case TokenBuffer::Cost::kElementwise:
      return Recompute::kActivations;
    case TokenBuffer::Cost::kMlpMatMul:
      return Recompute::kMlp;
    case TokenBuffer::Cost::kWholeBlock:
      return Recompute::kBlocks;
    case TokenBuffer::Cost::kCannotRecompute:
      break;
  }
  return std::nullopt;
}

// Whether its block needs a copy of its own.
bool IsKept(const TokenBuffer& buffer, const ModelDescription& model,
            const Workload& work) {
  if (buffer.lifetime != TokenBuffer::Lifetime::kUntilBackward ||
      buffer.block < model.first_backward_block ||
      (work.fp8 && buffer.has_fp8_copy) ||
      (work.tiles() && buffer.of_tokenwise_branch))
    return false;
  const std::optional<Recompute> least = LeastRecomputeFor(buffer.cost, work);
  return !least || work.recompute < *least;
}

// The phases describe a pass in tiles, and no other.
unsigned PhasesOf(BufferId id, const ModelDescription& model,
                  const Workload& work) {
  if (!work.tiles()) return TokenBuffer::kAllPhases;
  if (work.narrow_residual && id.index == model.d_residual.index) return 0;
  const TokenBuffer& buffer = model.inventory.buffers()[id.index];
  return buffer.holds_one_tile()
             ? TokenBuffer::kForward | TokenBuffer::kTileBackward
             : buffer.phases;
}

PhasedBlock ExchangeBlockOf(const ModelDescription& model, const Workload& work,
                            bool has_backward) {
  // The balance loss comes with the head.
  const unsigned phases = TokenBuffer::kForward | TokenBuffer::kMixerBackward |
                          (model.routing.layers > 0 ? TokenBuffer::kHead : 0);
  return {.bytes = ExchangeRoomBytes(model, work, has_backward),
          .phases = work.tiles() ? phases : TokenBuffer::kAllPhases};
}

int64_t ColsOf(const TokenBuffer& buffer, int64_t tokens,
               const Workload& work) {
  constexpr int64_t kMostTokensOfShortOp = 131072;
  const bool gains_from_all = work.on_gpu && tokens <= kMostTokensOfShortOp;
  return buffer.least_cols == 0 || gains_from_all ? buffer.cols
                                                  : buffer.least_cols;
}

DType TypeOf(const TokenBuffer& buffer, const Workload& work) {
  using Type = TokenBuffer::Type;
  if (buffer.type == Type::kFp8) return DType::kU8;
  if (buffer.type == Type::kIndex) return DType::kI32;
  const bool is_wide =
      buffer.type == Type::kFp32 ||
      (buffer.type == Type::kResidual && !work.narrow_residual);
  return is_wide ? work.fp32() : work.compute;
}

}  // namespace

MemoryPlan::MemoryPlan(const ModelDescription& model, const Workload& work,
                       std::span<const char* const> state_names)
    : trained(ParameterLayout::OfTrained(model, work.workers)),
      frozen(ParameterLayout::OfFrozen(model, work.compute, work.shard_group)),
      rule_state_names(state_names) {
  AddTrained(work);
  AddFrozen(model, work);
  if (work.fp8) AddFp8(model, work);
  parameters = {0, DType::kU8, 1, bytes_, bytes_};
  AddTokenBuffers(model, work);

  constexpr MemoryPart kPart = MemoryPart::kActivations;
  const int64_t tokens = work.micro_batch_size * work.sequence_length;
  const int64_t vocab = model.head.weight->padded_rows;
  logits =
      Add(MemoryPart::kLogits, work.compute,
          CeilDiv(tokens, ClassifierChunks(tokens, vocab, work.on_gpu)), vocab);
  losses = Add(kPart, work.fp32(), 1, tokens);
  AddRope(model, work);
  AddTotals(model.routing);
  for (Buffer* scalars : {&step_inputs, &update_state})
    *scalars = Add(kPart, DType::kF64, 1, 16);
  exchange = Add(kPart, DType::kF64, work.workers, 8);
  batch = Add(kPart, DType::kI32, 3, work.batch_size * work.sequence_length);
  trained_rows = Add(kPart, DType::kI32, 3, batch.cols);
  if (model.inventory.dropout() > 0)
    dropout_keys = Add(kPart, DType::kI32, 1, batch.cols);
  if (work.shard_weights)
    idle_batch = Add(kPart, DType::kI32, 3, work.sequence_length);
  if (!work.splits_sequences()) return;
  whole_sequences =
      Add(kPart, DType::kI32, 2,
          (batch.cols + work.sequence_length) * work.context_parallel);
  if (model.routing.layers > 0)
    padding_marks = Add(kPart, DType::kI32, 2, batch.cols);
}

int64_t MemoryPlan::BytesOf(MemoryPart part) const {
  return bytes_by_part_.contains(part) ? bytes_by_part_.at(part) : 0;
}

Buffer MemoryPlan::Add(MemoryPart part, DType dtype, int64_t rows,
                       int64_t cols) {
  if (rows * cols == 0) return {};
  const Buffer buffer{bytes_, dtype, rows, cols, cols};
  const int64_t bytes = RoundUp(rows * cols * SizeOf(dtype), kBufferAlignment);
  bytes_ += bytes;
  bytes_by_part_[part] += bytes;
  return buffer;
}

void MemoryPlan::AddTotals(const RoutingTally& routing) {
  constexpr DType kType = DType::kF64;
  const int64_t loads = routing.layers * routing.experts;
  totals = Add(MemoryPart::kActivations, kType, 1,
               kDoublesInStepTotals + (loads > 0 ? 1 + loads : 0));
  if (loads == 0) return;
  balance_loss = {totals.offset + kDoublesInStepTotals * SizeOf(kType), kType,
                  1, 1, 1};
  expert_loads = {balance_loss.offset + SizeOf(kType), kType, routing.layers,
                  routing.experts, routing.experts};
  documents = Add(MemoryPart::kActivations, kType, 1, 1);
}

void MemoryPlan::AddRope(const ModelDescription& model, const Workload& work) {
  constexpr MemoryPart kPart = MemoryPart::kActivations;
  const int64_t longest = work.longest_document();
  for (const RopeSpec& rope : model.architecture.ropes) {
    const int64_t original = rope.frequencies.original_positions();
    if (!rope.frequencies.short_factors().empty() && longest > original)
      short_rope_positions = original;
  }
  for (const RopeSpec& rope : model.architecture.ropes)
    rope_tables.push_back(
        Add(kPart, work.fp32(), longest + short_rope_positions, rope.rotated));
  if (short_rope_positions > 0)
    rope_rows =
        Add(kPart, DType::kI32, 1, work.batch_size * work.sequence_length);
}

void MemoryPlan::AddTrained(const Workload& work) {
  const std::vector<Bucket> planned = PlanBuckets(trained, work);
  const std::vector<RingSlot> slots =
      work.shard_gradients ? PlanRing(planned) : std::vector<RingSlot>();
  int64_t largest_in_ring = 0;
  for (size_t i = 0; i < slots.size(); ++i)
    largest_in_ring = std::max(largest_in_ring, planned[i].extent.size());
  const Buffer ring =
      Add(MemoryPart::kGradients, work.StateType(/*is_vector=*/false), 2,
          largest_in_ring);
  int64_t largest_narrowed = 0;
  for (const Bucket& bucket : planned) {
    const size_t index = buckets.size();
    const int64_t size = bucket.extent.size();
    const int64_t shard = size / work.shard_group;
    const DType state = work.StateType(bucket.holds_vectors);
    BucketBuffers& buffers =
        buckets.emplace_back(BucketBuffers{.bucket = bucket});
    buffers.weights = Add(MemoryPart::kWeights, work.compute, 1,
                          bucket.fetched_with >= 0 ? shard : size);
    if (state != work.compute)
      buffers.master = Add(MemoryPart::kOptimizer, state, 1, shard);
    while (buffers.rule_state.size() < rule_state_names.size())
      buffers.rule_state.push_back(
          Add(MemoryPart::kOptimizer, state, 1, shard));
    if (index < slots.size()) {
      buffers.gradients = {
          ring.offset + slots[index].first_element * SizeOf(state), state, 1,
          size, size};
      buffers.follows = slots[index].follows;
    } else {
      buffers.gradients = Add(MemoryPart::kGradients, state, 1, size);
    }
    if (work.shard_gradients)
      buffers.gradient_shard = Add(MemoryPart::kGradients, state, 1, shard);
    if (work.narrow_gradients && state != DType::kBF16)
      largest_narrowed = std::max(largest_narrowed, size);
  }
  narrow_gradients =
      Add(MemoryPart::kGradients, DType::kBF16, 1, largest_narrowed);
}

void MemoryPlan::AddFrozen(const ModelDescription& model,
                           const Workload& work) {
  constexpr MemoryPart kPart = MemoryPart::kWeights;
  int64_t resident = frozen.size();
  int64_t largest_block = 0;
  for (int block = 0; work.shard_weights && block < model.block_count();
       ++block) {
    const int64_t bytes = frozen.ExtentOfBlock(block).size();
    frozen_shards.push_back(
        Add(kPart, DType::kU8, 1, bytes / work.shard_group));
    resident -= bytes;
    largest_block =
        std::max(largest_block, bytes + trained.ExtentOfBlock(block).size() *
                                            SizeOf(work.compute));
  }
  frozen_weights = Add(kPart, DType::kU8, 1, resident);
  fetched_blocks = Add(kPart, DType::kU8, 2, largest_block);
  int64_t largest_quantized = 0;
  for (const Parameter* parameter : frozen.parameters()) {
    if (parameter->is_quantized())
      largest_quantized =
          std::max(largest_quantized, StoredElementsOf(*parameter));
  }
  dequantized = Add(kPart, work.compute, 1, largest_quantized);
}

// Keeping the weights in FP8 takes two bytes a parameter. It gains nothing in a
// step of one pass, and a job that is short of memory has better uses for them.
void MemoryPlan::AddFp8(const ModelDescription& model, const Workload& work) {
  keeps_fp8_weights = work.passes() > 1 && work.recompute == Recompute::kNone &&
                      !work.shard_weights && !dequantized.present();
  std::vector<int64_t> sizes;
  for (const LinearLayer* layer : model.Fp8Layers())
    sizes.push_back(layer->weight->size());
  if (keeps_fp8_weights) {
    for (const int64_t size : sizes)
      fp8_weights.push_back(Add(MemoryPart::kWeights, DType::kU8, 2, size));
  } else {
    Buffer shared =
        Add(MemoryPart::kWeights, DType::kU8, 1, std::ranges::max(sizes));
    shared.rows = 2;
    shared.stride = 0;
    fp8_weights.assign(sizes.size(), shared);
  }
  fp8_scalings = Add(MemoryPart::kActivations, DType::kF32, work.workers,
                     std::ssize(sizes) * kFp8Operands * kFloatsInAnFp8Scaling);
}

// The blocks that do not keep a buffer share one, of the largest size.
void MemoryPlan::AddTokenBuffers(const ModelDescription& model,
                                 const Workload& work) {
  const int64_t tokens = work.micro_batch_size * work.sequence_length;
  const int64_t tile =
      work.tiles() ? std::min(tokens, work.tile_tokens) : tokens;
  std::map<std::string, std::vector<int>> sharers_by_name;
  for (const TokenBuffer& wanted : model.inventory.buffers()) {
    const auto index = static_cast<int>(token_buffers_.size());
    const int64_t cols = ColsOf(wanted, tokens, work);
    Buffer& buffer = token_buffers_.emplace_back(
        Buffer{.dtype = TypeOf(wanted, work),
               .rows = wanted.rows.For(wanted.holds_one_tile() ? tile : tokens),
               .cols = cols,
               .stride = StrideOf(cols, wanted.lora_cols)});
    if ((wanted.only_for_backward && buckets.empty()) ||
        (wanted.needs_whole_sequences && work.splits_sequences()) ||
        (wanted.type == TokenBuffer::Type::kFp8 && !work.fp8))
      continue;
    if (work.offloads && wanted.can_offload) {
      sharers_by_name[wanted.block % 2 == 0 ? "even input" : "odd input"]
          .push_back(index);
    } else if (IsKept(wanted, model, work)) {
      buffer.offset =
          Add(MemoryPart::kActivations, DType::kU8, 1, buffer.bytes()).offset;
    } else {
      sharers_by_name[wanted.name].push_back(index);
    }
  }
  AddSharedBuffers(sharers_by_name, model, work);
  if (work.offloads) AddOffloadedInputs(model);
}

void MemoryPlan::AddSharedBuffers(
    const std::map<std::string, std::vector<int>>& groups,
    const ModelDescription& model, const Workload& work) {
  std::vector<PhasedBlock> blocks;
  for (const auto& [name, sharers] : groups) {
    PhasedBlock& block = blocks.emplace_back();
    for (const int i : sharers) {
      block.bytes = std::max(
          block.bytes, RoundUp(token_buffers_[i].bytes(), kBufferAlignment));
      block.phases |= PhasesOf({i}, model, work);
    }
  }
  if (work.splits_sequences())
    blocks.push_back(ExchangeBlockOf(model, work, !buckets.empty()));
  const int64_t start =
      Add(MemoryPart::kActivations, DType::kU8, 1, PlaceByPhases(blocks))
          .offset;
  if (work.splits_sequences()) {
    const PhasedBlock& room = blocks.back();
    exchange_room = {start + room.offset, DType::kU8, 1, room.bytes,
                     room.bytes};
  }
  auto block = blocks.begin();
  for (const auto& [name, sharers] : groups) {
    for (const int i : sharers)
      token_buffers_[i].offset = block->bytes > 0 ? start + block->offset : -1;
    ++block;
  }
}

// The last two blocks' inputs are still on the device when backward needs them.
void MemoryPlan::AddOffloadedInputs(const ModelDescription& model) {
  offloaded_inputs.resize(model.blocks.size());
  for (int i = model.first_backward_block; i + 2 < model.block_count(); ++i) {
    Buffer& on_host = offloaded_inputs[i];
    on_host = (*this)[model.blocks[i].front().residual];
    on_host.offset = offloaded_bytes;
    offloaded_bytes += RoundUp(on_host.bytes(), kBufferAlignment);
  }
}

}  // namespace lockstep
