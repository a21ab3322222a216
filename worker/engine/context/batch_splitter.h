#pragma once

#include <memory>
#include <vector>

#include "worker/engine/arena.h"
#include "worker/engine/micro_batch.h"
#include "worker/engine/rank_streams.h"

namespace lockstep {

// Turns the batch that a sequence's workers all read into this one's, which has
// a part of each row. It also brings the device what they need of whole rows,
// each padded to the sum of its parts.
// Ownership: borrows its arguments.
class BatchSplitter {
 public:
  // Null unless the job splits its sequences.
  static absl::StatusOr<std::unique_ptr<BatchSplitter>> Create(
      const Arena& arena, const Workload& work, RankStreams& streams);

  // The result lasts until the next call, before which its work must be done.
  // Its pairs lie among whole_targets().
  const Batch& Split(const Batch& whole);
  const int32_t* whole_targets() const { return staged_whole_targets_; }
  // After Split. `rows` includes any of padding after the batch's own.
  void Upload(int64_t rows, Stream& transfer);

  // Gives a micro-batch its `whole_sequences` and its `padding_marks`.
  void Complete(MicroBatch& batch) const;
  void CompleteIdle(MicroBatch& batch) const;

 private:
  BatchSplitter(const Arena& arena, const Workload& work, int rank,
                Memory staging);

  void SplitCounts();
  void MarkPadding(int64_t tokens);

  const Workload& work_;
  const int rank_;
  const Tensor whole_;
  const Tensor padding_marks_;
  Memory staging_;
  // Its parts.
  SequenceArrays staged_own_;
  int32_t* staged_whole_positions_;
  int32_t* staged_whole_targets_;
  int32_t* staged_marks_;
  Batch own_;
  int64_t length_ = 0;  // Of its rows.
  std::vector<float> sampler_logprobs_;
  std::vector<float> advantages_;
};

}  // namespace lockstep
