#include "worker/engine/context/batch_splitter.h"

#include <algorithm>

#include "worker/engine/context/sequence_part.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<BatchSplitter>> BatchSplitter::Create(
    const Arena& arena, const Workload& work, RankStreams& streams) {
  if (!work.splits_sequences()) return nullptr;
  const MemoryPlan& plan = arena.plan();
  ASSIGN_OR_RETURN(Memory staging,
                   streams.device().AllocateStaging(
                       plan.batch.bytes() + plan.whole_sequences.bytes() +
                       plan.padding_marks.Row(1).bytes()));
  std::unique_ptr<BatchSplitter> splitter(new BatchSplitter(
      arena, work, streams.lane().rank(), std::move(staging)));
  // Batches never reach the last row, so it stays padding.
  const Tensor targets = splitter->whole_.Rows({1, 2});
  std::fill_n(splitter->staged_whole_targets_, targets.cols, kNoTarget);
  streams.compute().Copy(splitter->whole_targets(), targets.data,
                         targets.bytes());
  RETURN_IF_ERROR(streams.Drain());
  return splitter;
}

BatchSplitter::BatchSplitter(const Arena& arena, const Workload& work, int rank,
                             Memory staging)
    : work_(work),
      rank_(rank),
      whole_(arena[arena.plan().whole_sequences]),
      padding_marks_(arena[arena.plan().padding_marks]),
      staging_(std::move(staging)),
      staged_own_(SequenceArrays::Over(
          reinterpret_cast<int32_t*>(staging_.get()), arena.plan().batch.cols)),
      staged_whole_positions_(staged_own_.positions + arena.plan().batch.cols),
      staged_whole_targets_(staged_whole_positions_ + whole_.cols),
      staged_marks_(staged_whole_targets_ + whole_.cols) {}

const Batch& BatchSplitter::Split(const Batch& whole) {
  const SequencePart part = SequencePart::Of(work_, rank_, whole);
  const SequencePart padded{part.whole_length,
                            part.length * work_.context_parallel};
  const int64_t rows = whole.sequences;
  own_ = whole;
  length_ = part.length;
  if (whole.row_length > 0) own_.row_length = length_;
  own_.data = staged_own_;
  part.Take(whole.data.tokens, rows, 0, staged_own_.tokens);
  part.Take(whole.data.targets, rows, kNoTarget, staged_own_.targets);
  part.Take(whole.data.positions, rows, 0, staged_own_.positions);
  padded.Take(whole.data.targets, rows, kNoTarget, staged_whole_targets_);
  padded.Take(whole.data.positions, rows, 0, staged_whole_positions_);
  SplitCounts();
  for (PreferencePair& pair : own_.pairs) {
    const int64_t padding_before = pair.chosen.begin / part.whole_length *
                                   (padded.length - part.whole_length);
    pair.chosen = pair.chosen.Shifted(padding_before);
    pair.rejected = pair.rejected.Shifted(padding_before);
  }
  if (whole.advantages == nullptr) return own_;
  sampler_logprobs_.resize(rows * length_);
  advantages_.resize(rows * length_);
  part.Take(whole.sampler_logprobs, rows, 0.0F, sampler_logprobs_.data());
  part.Take(whole.advantages, rows, 0.0F, advantages_.data());
  own_.sampler_logprobs = sampler_logprobs_.data();
  own_.advantages = advantages_.data();
  return own_;
}

// All ranks must find one shape, so each takes the most that a part can train.
void BatchSplitter::SplitCounts() {
  const auto limit = [&](std::vector<int64_t>& counts) {
    for (int64_t& count : counts) count = std::min(count, length_);
  };
  limit(own_.trained_by_sequence);
  std::ranges::for_each(own_.trained_by_row, limit);
}

void BatchSplitter::Upload(int64_t rows, Stream& transfer) {
  const int64_t whole_length = length_ * work_.context_parallel;
  const Range padding{own_.sequences * whole_length, rows * whole_length};
  std::fill_n(staged_whole_positions_ + padding.begin, padding.size(), 0);
  std::fill_n(staged_whole_targets_ + padding.begin, padding.size(), kNoTarget);
  const int64_t bytes = padding.end * SizeOf(whole_.dtype);
  transfer.Copy(staged_whole_positions_, whole_.At(0), bytes);
  transfer.Copy(staged_whole_targets_, whole_.At(1), bytes);
  if (!padding_marks_.present()) return;
  MarkPadding(rows * length_);
  transfer.Copy(staged_marks_, padding_marks_.At(1),
                bytes / work_.context_parallel);
}

void BatchSplitter::MarkPadding(int64_t tokens) {
  const int workers = work_.context_parallel;
  for (int64_t own = 0; own < tokens; ++own) {
    const int64_t i =
        (own / length_ * workers + rank_ % workers) * length_ + own % length_;
    const bool is_alone =
        staged_whole_positions_[i] == 0 &&
        (i + 1 == tokens * workers || staged_whole_positions_[i + 1] == 0);
    staged_marks_[own] = is_alone ? staged_whole_targets_[i] : 0;
  }
}

void BatchSplitter::Complete(MicroBatch& batch) const {
  const Range own =
      Range{0, batch.tokens.cols}.Shifted(batch.place.first_token);
  batch.whole_sequences = whole_.Cols(
      {own.begin * work_.context_parallel, own.end * work_.context_parallel});
  batch.padding_marks = padding_marks_.Cols(own);
}

void BatchSplitter::CompleteIdle(MicroBatch& batch) const {
  const int64_t first =
      whole_.cols - work_.sequence_length * work_.context_parallel;
  batch.whole_sequences = whole_.Cols(
      Range{0, batch.tokens.cols * work_.context_parallel}.Shifted(first));
}

}  // namespace lockstep
