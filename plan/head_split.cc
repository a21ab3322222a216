#include "plan/head_split.h"

#include <algorithm>

namespace lockstep {
namespace {

// Of a part's queries. That is far more than a GPU needs to be busy.
constexpr int64_t kMostQueryValues = int64_t{1} << 27;

int64_t WholeTokens(const Workload& work) {
  return work.micro_batch_size * work.sequence_length * work.context_parallel;
}

int64_t WholeBytes(const Workload& work, DType dtype, int64_t cols) {
  return RoundUp(WholeTokens(work) * cols * SizeOf(dtype), kExchangeAlignment);
}

int64_t AttentionRoomBytes(const AttentionSpec& spec, const Workload& work,
                           bool has_backward) {
  const HeadSplit split = HeadSplit::ForAttention(
      spec.heads, spec.key_value_heads, spec.head_size, work);
  const int64_t cols = split.heads_of_part() * spec.head_size;
  const int64_t queries = WholeBytes(work, work.compute, cols);
  const int64_t keys = WholeBytes(work, work.compute,
                                  split.key_heads_of_part() * spec.head_size);
  const int64_t sums = WholeBytes(work, work.fp32(), split.heads_of_part());
  const int64_t operands = 2 * (queries + keys);
  const int64_t staging = std::max(queries, sums);
  const int64_t for_backward =
      operands + WholeBytes(work, work.fp32(), 2 * cols);
  return operands + sums + staging + (has_backward ? for_backward : 0);
}

int64_t DeltaRoomBytes(const GatedDeltaSpec& spec, const Workload& work,
                       bool has_backward) {
  const HeadSplit split = HeadSplit::ForDelta(spec, work);
  const int64_t heads = split.heads_of_part();
  const int64_t keys =
      WholeBytes(work, work.compute, split.key_heads_of_part() * spec.key_size);
  const int64_t values =
      WholeBytes(work, work.compute, heads * spec.value_size);
  const int64_t gates = 2 * WholeBytes(work, work.fp32(), heads);
  // Before the convolutions, after them, and the gates. Gradients double them.
  const int64_t operands = 2 * (2 * keys + values) + gates;
  const int64_t gates_inputs = 2 * WholeBytes(work, work.compute, heads);
  const int64_t staging = std::max(keys, values);
  return (has_backward ? 2 : 1) * operands + gates_inputs + values + staging;
}

// Two tallies, as much for staging, and the losses.
int64_t BalanceRoomBytes(int64_t experts, const Workload& work) {
  const int64_t cols = HeadSplit::ForExperts(experts, work).heads_of_part();
  return 3 * WholeBytes(work, work.fp32(), cols) +
         WholeBytes(work, work.fp32(), 1);
}

}  // namespace

HeadSplit::HeadSplit(int64_t heads, int64_t key_heads, int workers,
                     int64_t most_heads)
    : heads_(heads), group_(heads / key_heads), workers_(workers) {
  const int64_t least_load = CeilDiv(heads, workers);
  for (int64_t size = 2; size <= std::min(most_heads, least_load); ++size) {
    const bool is_aligned =
        heads % size == 0 && (size % group_ == 0 || group_ % size == 0);
    const int64_t load = size * CeilDiv(heads / size, workers);
    if (is_aligned && load <= least_load + least_load / 8) part_ = size;
  }
}

HeadSplit HeadSplit::ForAttention(int64_t heads, int64_t key_heads,
                                  int64_t head_size, const Workload& work) {
  return {heads, key_heads, work.context_parallel,
          work.splits_sequences()
              ? kMostQueryValues / (WholeTokens(work) * head_size)
              : heads};
}

Range HeadSplit::HeadsOf(int64_t round, int worker) const {
  const int64_t first = (round * workers_ + worker) * part_;
  return first < heads_ ? Range{first, first + part_} : Range{};
}

Range HeadSplit::KeyHeadsOf(int64_t round, int worker) const {
  const Range heads = HeadsOf(round, worker);
  return {heads.begin / group_, CeilDiv(heads.end, group_)};
}

int64_t ExchangeRoomBytes(const ModelDescription& model, const Workload& work,
                          bool has_backward) {
  int64_t bytes = 0;
  for (const AttentionSpec& spec : model.architecture.Distinct<AttentionSpec>())
    bytes = std::max(bytes, AttentionRoomBytes(spec, work, has_backward));
  for (const GatedDeltaSpec& spec :
       model.architecture.Distinct<GatedDeltaSpec>())
    bytes = std::max(bytes, DeltaRoomBytes(spec, work, has_backward));
  if (has_backward && model.routing.layers > 0)
    bytes = std::max(bytes, BalanceRoomBytes(model.routing.experts, work));
  return bytes;
}

}  // namespace lockstep
