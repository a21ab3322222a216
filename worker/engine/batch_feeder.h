#pragma once

#include <compare>
#include <memory>
#include <optional>
#include <vector>

#include "worker/engine/context/batch_splitter.h"
#include "worker/engine/context/sequence_part.h"
#include "worker/engine/objective/objective.h"
#include "worker/engine/rank_streams.h"

namespace lockstep {

// Brings a rank's batch to the device, and cuts it into micro-batches.
// Ownership: borrows its arguments.
class BatchFeeder {
 public:
  // A GPU's classifier runs on a whole number of such parts of each
  // micro-batch, so that a few graphs and matmul shapes serve every batch.
  static constexpr int kParts = 16;

  // All that the work queued for a batch depends on, on a GPU. Where
  // sequences share rows, all ranks there pad their rows to one number.
  struct Shape {
    auto operator<=>(const Shape&) const = default;

    int64_t sequences = 0;
    int classified_parts = kParts;  // The same on every rank.
    int64_t records = 1;  // The objective's. A warm-up takes an empty one.
    // Where sequences share rows, and the same on every rank. Otherwise 0, for
    // the Workload's.
    int64_t row_length = 0;
    int64_t passes = 0;
  };

  static absl::StatusOr<std::unique_ptr<BatchFeeder>> Create(
      const Arena& arena, const Workload& work, const Objective& objective,
      RankStreams& streams);

  // The last batch's work must be done. What is queued from here on waits for
  // the copy. The shape is that of this rank's part of the rows.
  Shape Upload(const Batch& whole);
  SequencePart PartOf(const Batch& whole) const {
    return SequencePart::Of(work_, rank_, whole);
  }

  // None if this rank has too few sequences to need the pass, unless it must
  // join in fetching the weights. The empty passes come first, so that the
  // last, which sends the gradients, has work to hide them.
  std::optional<MicroBatch> MicroBatchOf(Shape shape,
                                         int64_t passes_left) const;

  int64_t PassesOf(Shape shape) const {
    return shape.passes > 0 ? shape.passes : work_.passes();
  }
  int64_t LengthOf(Shape shape) const {
    return shape.row_length > 0 ? shape.row_length : work_.sequence_length;
  }
  // A few of the uploaded batch's micro-batches, which are like the rest.
  Shape SampleOf(Shape shape) const;

 private:
  BatchFeeder(const Arena& arena, const Workload& work,
              const Objective& objective, RankStreams& streams);

  absl::Status Prepare(RankStreams& streams);
  // The sequences of each micro-batch.
  std::vector<Range> Cut(int64_t sequences) const;
  Shape ShapeOf(const Batch& batch) const;
  int ClassifiedPartsOf(const Batch& batch, Shape shape) const;
  void FindTrainedRows(const Batch& batch, Shape shape,
                       const SequenceArrays& out);
  void UploadPadding(Range rows, int64_t length);
  void UploadForObjective(const Batch& batch, Shape shape);
  void UploadRopeRows(const Batch& whole);

  const Workload& work_;
  const int rank_;
  const Arena& arena_;
  const Objective& objective_;
  const Tensor batch_;
  const Tensor idle_batch_;
  const Tensor trained_rows_;
  const Tensor rope_rows_;
  Stream& compute_;
  TimedStream& transfer_;
  std::unique_ptr<BatchSplitter> splitter_;  // Null for whole sequences.
  Memory staging_;
  // Its parts.
  int32_t* staged_trained_rows_ = nullptr;
  int32_t* staged_padding_ = nullptr;
  int32_t* staged_rope_rows_ = nullptr;
  std::byte* staged_for_objective_ = nullptr;
  std::vector<int64_t> trained_by_micro_batch_;
  std::unique_ptr<Event> uploaded_;
};

}  // namespace lockstep
