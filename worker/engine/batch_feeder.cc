#include "worker/engine/batch_feeder.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>

#include "worker/engine/layers/rope_table.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<BatchFeeder>> BatchFeeder::Create(
    const Arena& arena, const Workload& work, const Objective& objective,
    RankStreams& streams) {
  std::unique_ptr<BatchFeeder> feeder(
      new BatchFeeder(arena, work, objective, streams));
  RETURN_IF_ERROR(feeder->Prepare(streams));
  return feeder;
}

BatchFeeder::BatchFeeder(const Arena& arena, const Workload& work,
                         const Objective& objective, RankStreams& streams)
    : work_(work),
      rank_(streams.lane().rank()),
      arena_(arena),
      objective_(objective),
      batch_(arena[arena.plan().batch]),
      idle_batch_(arena[arena.plan().idle_batch]),
      trained_rows_(arena[arena.plan().trained_rows]),
      rope_rows_(arena[arena.plan().rope_rows]),
      compute_(streams.compute()),
      transfer_(streams.transfer()),
      uploaded_(streams.device().CreateEvent()) {}

absl::Status BatchFeeder::Prepare(RankStreams& streams) {
  ASSIGN_OR_RETURN(splitter_, BatchSplitter::Create(arena_, work_, streams));
  const Tensor padding = batch_.Cols({0, work_.sequence_length});
  const int64_t own_bytes =
      trained_rows_.bytes() + padding.bytes() + rope_rows_.bytes();
  ASSIGN_OR_RETURN(staging_, streams.device().AllocateStaging(
                                 own_bytes + objective_.StagingBytes()));
  staged_trained_rows_ = reinterpret_cast<int32_t*>(staging_.get());
  staged_padding_ = staged_trained_rows_ + trained_rows_.size();
  staged_rope_rows_ = staged_padding_ + padding.size();
  staged_for_objective_ = staging_.get() + own_bytes;
  if (!idle_batch_.present()) return absl::OkStatus();
  // It has no targets, so it adds nothing to the loss or to any gradient.
  std::vector<int32_t> zeros(idle_batch_.cols);
  std::vector<int32_t> targets(idle_batch_.cols, kNoTarget);
  UploadBatch({zeros.data(), targets.data(), zeros.data()}, idle_batch_,
              compute_);
  return compute_.Synchronize();
}

BatchFeeder::Shape BatchFeeder::Upload(const Batch& whole) {
  const Batch& batch = splitter_ ? splitter_->Split(whole) : whole;
  const Shape shape = ShapeOf(batch);
  const int64_t length = LengthOf(shape);
  const Range live{0, shape.sequences * length};
  transfer_.Begin({.name = "upload batch", .bytes = batch_.Cols(live).bytes()});
  UploadBatch(batch.data, batch_.Cols({0, batch.sequences * length}),
              transfer_);
  if (shape.classified_parts < kParts) {
    const auto found = SequenceArrays::Over(staged_trained_rows_, live.end);
    FindTrainedRows(batch, shape, found);
    UploadBatch(found, trained_rows_.Cols(live), transfer_);
  }
  if (shape.sequences > batch.sequences)
    UploadPadding({batch.sequences, shape.sequences}, length);
  if (splitter_) splitter_->Upload(shape.sequences, transfer_);
  UploadForObjective(batch, shape);
  if (rope_rows_.present()) UploadRopeRows(whole);
  transfer_.Settle();
  transfer_.Record(*uploaded_);
  compute_.Wait(*uploaded_);
  return shape;
}

std::optional<MicroBatch> BatchFeeder::MicroBatchOf(Shape shape,
                                                    int64_t passes_left) const {
  const int64_t length = LengthOf(shape);
  const int64_t needed = CeilDiv(shape.sequences, work_.micro_batch_size);
  const int64_t index = needed - passes_left;
  if (index < 0 && work_.shard_weights) {
    MicroBatch idle = MicroBatch::Over(idle_batch_.Cols({0, length}), length);
    if (splitter_) splitter_->CompleteIdle(idle);
    return idle;
  }
  if (index < 0) return std::nullopt;
  const Range own = EvenPart(shape.sequences, needed, index);
  const Range tokens{own.begin * length, own.end * length};
  MicroBatch micro_batch = MicroBatch::Over(batch_.Cols(tokens), length);
  if (rope_rows_.present()) micro_batch.rope_rows = rope_rows_.Cols(tokens);
  micro_batch.place = {.records = shape.records,
                       .first_token = tokens.begin,
                       .is_last = passes_left == 1};
  if (splitter_) splitter_->Complete(micro_batch);
  if (shape.classified_parts == kParts) return micro_batch;
  // At least one, since the head's gradient must be written. A GPU gets whole
  // vectors of them, or it would load new kernels while collectives run.
  const int64_t count =
      work_.on_gpu
          ? RoundUp(CeilDiv(tokens.size() * shape.classified_parts, kParts), 8)
          : trained_by_micro_batch_[index];
  const Range rows{0, std::clamp<int64_t>(count, 1, tokens.size())};
  const Tensor found = trained_rows_.Cols(tokens);
  micro_batch.trained = {.tokens = found.Rows({0, 1}).Cols(rows),
                         .targets = found.Rows({1, 2}).Cols(rows),
                         .rows = found.Rows({2, 3})};
  return micro_batch;
}

// Pairs' bounds hold only for the batch's own shape, and with shared rows some
// micro-batches may be all padding.
BatchFeeder::Shape BatchFeeder::SampleOf(Shape shape) const {
  if (shape.row_length > 0) return shape;
  const int64_t passes = std::min<int64_t>(2, work_.passes());
  return {
      .sequences = std::min(shape.sequences, passes * work_.micro_batch_size),
      .passes = passes};
}

std::vector<Range> BatchFeeder::Cut(int64_t sequences) const {
  std::vector<Range> parts(CeilDiv(sequences, work_.micro_batch_size));
  for (int64_t i = 0; i < std::ssize(parts); ++i)
    parts[i] = EvenPart(sequences, std::ssize(parts), i);
  return parts;
}

// Shared rows differ in number by step and by rank, but GPUs must replay a
// graph together. So all take the fullest rank's number, which they would wait
// for anyway, rounded up by less than an eighth.
BatchFeeder::Shape BatchFeeder::ShapeOf(const Batch& batch) const {
  Shape shape{.sequences = batch.sequences,
              .records = objective_.RecordsIn(batch),
              .row_length = batch.row_length};
  if (!batch.trained_by_row.empty()) {
    int64_t rows = 0;
    for (const std::vector<int64_t>& of_rank : batch.trained_by_row)
      rows = std::max(rows, std::ssize(of_rank));
    if (work_.on_gpu) {
      const int64_t multiple =
          std::max<int64_t>(1, std::bit_floor(static_cast<uint64_t>(rows)) / 8);
      shape.sequences = rows =
          std::min(work_.batch_size, RoundUp(rows, multiple));
    }
    shape.passes = CeilDiv(rows, work_.micro_batch_size);
  }
  shape.classified_parts = ClassifiedPartsOf(batch, shape);
  return shape;
}

// As many as the fullest micro-batch of any rank needs.
int BatchFeeder::ClassifiedPartsOf(const Batch& batch, Shape shape) const {
  // A pair's workers share their losses by the places of the tokens.
  if (splitter_ && work_.has_pairs) return kParts;
  int64_t most = 1;
  const auto cover = [&](std::span<const int64_t> trained_by_sequence) {
    for (const Range part : Cut(std::ssize(trained_by_sequence))) {
      const int64_t trained =
          std::reduce(trained_by_sequence.begin() + part.begin,
                      trained_by_sequence.begin() + part.end);
      most = std::max(most,
                      CeilDiv(trained * kParts, part.size() * LengthOf(shape)));
    }
  };
  if (!batch.trained_by_row.empty()) {
    for (std::vector<int64_t> rows : batch.trained_by_row) {
      if (work_.on_gpu) rows.resize(shape.sequences);
      cover(rows);
    }
  } else if (batch.trained_by_sequence.empty()) {
    return kParts;
  } else {
    for (int rank = 0; rank < work_.data_ranks(); ++rank) {
      const Range own =
          EvenPart(batch.global_sequences, work_.data_ranks(), rank);
      cover(
          std::span(batch.trained_by_sequence).subspan(own.begin, own.size()));
    }
  }
  return static_cast<int>(most);
}

void BatchFeeder::UploadPadding(Range rows, int64_t length) {
  const auto padding = SequenceArrays::Over(staged_padding_, length);
  WritePadding(length, padding);
  for (int64_t i = rows.begin; i < rows.end; ++i)
    UploadBatch(padding, batch_.Cols({i * length, (i + 1) * length}),
                transfer_);
}

// Rows of padding keep what an earlier batch left, which is within the table.
void BatchFeeder::UploadRopeRows(const Batch& whole) {
  const SequencePart part = PartOf(whole);
  const Tensor live = rope_rows_.Cols({0, whole.sequences * part.length});
  FindRopeRows(arena_.plan(), whole, part, staged_rope_rows_);
  transfer_.Copy(staged_rope_rows_, live.data, live.bytes());
}

void BatchFeeder::UploadForObjective(const Batch& batch, Shape shape) {
  const int64_t length = LengthOf(shape);
  ClassifierLayout layout{.skips_untrained = shape.classified_parts < kParts,
                          .whole_targets = splitter_
                                               ? splitter_->whole_targets()
                                               : batch.data.targets};
  for (const Range part : Cut(shape.sequences))
    layout.micro_batches.push_back({part.begin * length, part.end * length});
  objective_.Upload(batch, layout, arena_, staged_for_objective_, transfer_);
}

// `out` gets the three arrays of TrainedRows, each micro-batch's where its
// tokens are.
void BatchFeeder::FindTrainedRows(const Batch& batch, Shape shape,
                                  const SequenceArrays& out) {
  trained_by_micro_batch_.clear();
  const int64_t length = LengthOf(shape);
  const int64_t first_padding = batch.sequences * length;
  for (const Range part : Cut(shape.sequences)) {
    const int64_t first = part.begin * length;
    const int64_t count = part.size() * length;
    const int32_t* all_targets = batch.data.targets + first;
    const auto [tokens, targets, rows] = out.From(first);
    std::fill_n(tokens, count, -1);
    std::fill_n(targets, count, kNoTarget);
    int32_t row = 0;
    for (int32_t token = 0; token < count; ++token) {
      const bool is_trained =
          first + token < first_padding && all_targets[token] != kNoTarget;
      rows[token] = is_trained ? row : -1;
      if (rows[token] < 0) continue;
      tokens[row] = token;
      targets[row++] = all_targets[token];
    }
    trained_by_micro_batch_.push_back(row);
  }
}

}  // namespace lockstep
