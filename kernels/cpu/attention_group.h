// How the CPU's attention cuts up its work. It takes one tile of scores at a
// time, so memory does not grow with the square of the sequence.
#pragma once

#include <cmath>
#include <optional>

#include "kernels/cpu/context.h"
#include "kernels/ops.h"

namespace lockstep::cpu {

// One key head of one sequence, and the query heads that share it. Queries and
// keys are counted from the sequence's start, and heads within the group.
class AttentionGroup {
 public:
  AttentionGroup(const AttentionForward& op, int64_t index)
      : op_(op),
        first_token_(index / KeyHeads(op) * op.sequence_length),
        key_head_(index % KeyHeads(op)) {}

  static int64_t Count(const AttentionForward& op) {
    return op.q.rows / op.sequence_length * KeyHeads(op);
  }
  static int64_t HeadsInEach(const AttentionForward& op) {
    return op.q.cols / op.k.cols;
  }

  // It never decreases from one query to the next.
  int64_t FirstKey(int64_t query) const {
    const int64_t earlier = op_.positions.As<int32_t>()[first_token_ + query];
    return query -
           (op_.window > 0 ? std::min(earlier, op_.window - 1) : earlier);
  }

  // Its part of a tensor that is laid out as the queries are, or as the keys.
  Tensor OfQueries(const Tensor& all, int64_t head, Range queries) const {
    return Part(all, key_head_ * HeadsInEach(op_) + head, queries);
  }
  Tensor OfKeys(const Tensor& all, Range keys) const {
    return Part(all, key_head_, keys);
  }

  // The same, for every head and token.
  Tensor OfQueries(const Tensor& all) const {
    return all.Rows(Range{0, op_.sequence_length}.Shifted(first_token_))
        .Cols(Block(all.cols, HeadsInEach(op_) * op_.head_size, key_head_));
  }
  Tensor OfKeys(const Tensor& all) const {
    return OfKeys(all, {0, op_.sequence_length});
  }

  float& LogSumExp(int64_t head, int64_t query) const {
    return op_.log_sum_exp.As<float>(
        first_token_ + query)[key_head_ * HeadsInEach(op_) + head];
  }

 private:
  static int64_t KeyHeads(const AttentionForward& op) {
    return op.k.cols / op.head_size;
  }

  Tensor Part(const Tensor& all, int64_t head, Range tokens) const {
    return all.Rows(tokens.Shifted(first_token_))
        .Cols(Block(all.cols, op_.head_size, head));
  }

  const AttentionForward& op_;
  int64_t first_token_;
  int64_t key_head_;
};

// A block of one head's queries.
struct AttentionTask {
  int64_t group;  // Within the wave.
  int64_t head;
  Range queries;
};

// Keys and values are packed once for all the queries that see them, a wave of
// groups at a time, so that they stay in the caches. As far as small groups go
// round, each is a wave for one thread; all threads share the rest.
class AttentionWave {
 public:
  // Calls `function` with each wave.
  static void ForEach(const AttentionForward& op, int64_t block_queries,
                      int64_t cells_per_group, Context& context,
                      absl::FunctionRef<void(const AttentionWave&)> function) {
    constexpr int64_t kCellsPerThread = 1 << 19;
    // A larger group would keep the others waiting for a slowed thread.
    constexpr int64_t kMaxQueriesAlone = 1024;
    const int64_t threads = context.threads();
    const int64_t groups = AttentionGroup::Count(op);
    const int64_t alone =
        op.sequence_length * AttentionGroup::HeadsInEach(op) <= kMaxQueriesAlone
            ? groups - groups % threads
            : 0;
    context.ForEachTask(alone, [&](int64_t group, ThreadScratch& scratch) {
      function({op, block_queries, {group, group + 1}, context, &scratch});
    });
    const int64_t rest = groups - alone;
    const int64_t waves = std::min(
        rest, CeilDiv(rest * cells_per_group, threads * kCellsPerThread));
    for (int64_t wave = 0; wave < waves; ++wave) {
      function({op, block_queries, EvenPart(rest, waves, wave).Shifted(alone),
                context, nullptr});
    }
  }

  // For what the wave's tasks share.
  Cell* Memory(int64_t cells) const {
    return (alone_ != nullptr ? alone_->packed_b : context_.shared())
        .Get<Cell>(cells);
  }

  // They start in order.
  void ForEachTask(
      int64_t count,
      absl::FunctionRef<void(int64_t, ThreadScratch&)> function) const {
    if (alone_ == nullptr)
      return context_.ForEachTask(count, function,
                                  ThreadPool::Order::kFirstToLast);
    for (int64_t i = 0; i < count; ++i) function(i, *alone_);
  }

  // The group that this thread will probably take next. Waiting for a small
  // group's rows would take a good part of its time.
  std::optional<AttentionGroup> WorthFetching() const {
    if (alone_ == nullptr || groups_.end == AttentionGroup::Count(op_)) {
      return std::nullopt;
    }
    return Group(1);
  }

  int64_t groups() const { return groups_.size(); }
  AttentionGroup Group(int64_t index) const {
    return {op_, groups_.begin + index};
  }

  int64_t tasks() const { return groups() * heads_ * blocks_; }
  // The last queries see the most keys, so they come first. The same group's
  // previous task is `groups()` earlier.
  AttentionTask Task(int64_t index) const {
    const int64_t turn = index / groups();
    return {.group = index % groups(),
            .head = turn % heads_,
            .queries = Block(op_.sequence_length, block_queries_,
                             blocks_ - 1 - turn / heads_)};
  }

 private:
  AttentionWave(const AttentionForward& op, int64_t block_queries, Range groups,
                Context& context, ThreadScratch* alone)
      : op_(op),
        context_(context),
        alone_(alone),
        block_queries_(block_queries),
        groups_(groups),
        heads_(AttentionGroup::HeadsInEach(op)),
        blocks_(CeilDiv(op.sequence_length, block_queries)) {}

  const AttentionForward& op_;
  Context& context_;
  ThreadScratch* alone_;  // Of the one thread that runs the wave, if so.
  int64_t block_queries_;
  Range groups_;
  int64_t heads_;
  int64_t blocks_;
};

}  // namespace lockstep::cpu
