#include "worker/reference_gaps.h"

#include <algorithm>
#include <cmath>

#include "base/stopwatch.h"
#include "output/checkpoint_folders.h"
#include "worker/storage/gap_file.h"

namespace lockstep {
namespace {

class ReferenceScorer {
 public:
  ReferenceScorer(const ReferenceScoring& scoring, Memory staging)
      : scoring_(scoring),
        work_(scoring.trainer.work()),
        gaps_(*scoring.inputs.data.reference_gaps),
        staging_(std::move(staging)) {}

  // Ranks that started from different gaps would score different batches.
  absl::Status Recall() {
    ASSIGN_OR_RETURN(GapFile file, ReadGapFile(scoring_.spec.output_dir()));
    // Where rank 0 takes none, the counts differ, and so no rank takes any.
    if (scoring_.folder == nullptr || IsOurs(file))
      gaps_ = std::move(file.gaps);
    ASSIGN_OR_RETURN(const auto counts,
                     scoring_.trainer.exchange().AllGather(gaps_.size()));
    if (std::ranges::count(counts, gaps_.size()) < work_.workers) gaps_.clear();
    kept_ = gaps_.size();
    return absl::OkStatus();
  }

  absl::Status Cover(const Dataset& dataset, int64_t pairs,
                     std::string_view name) {
    const int64_t batch_size = scoring_.spec.training().global_batch_size();
    const int64_t batches = CeilDiv(pairs, batch_size);
    const auto arrays =
        SequenceArrays::Over(reinterpret_cast<int32_t*>(staging_.get()),
                             scoring_.trainer.batch_tokens());
    for (int64_t i = 0; i < batches; ++i) {
      ASSIGN_OR_RETURN(const Batch batch,
                       dataset.ReadBatch(Block(pairs, batch_size, i),
                                         work_.DataRankOf(scoring_.rank),
                                         work_.data_ranks(), arrays));
      if (std::ranges::all_of(batch.pair_hashes, [&](uint64_t hash) {
            return gaps_.contains(hash);
          }))
        continue;
      RETURN_IF_ERROR(Score(batch));
      if (scoring_.folder == nullptr ||
          since_kept_.Seconds() < kSecondsBetweenSaves)
        continue;
      scoring_.link.Notify(
          fmt::format("Scoring the {} pairs with the starting model: {}%", name,
                      100 * (i + 1) / batches));
      RETURN_IF_ERROR(Keep());
    }
    return absl::OkStatus();
  }

  absl::Status Keep() {
    since_kept_.Lap();
    if (scoring_.folder == nullptr ||
        std::exchange(kept_, gaps_.size()) == gaps_.size())
      return absl::OkStatus();
    RETURN_IF_ERROR(scoring_.folder->CheckCurrent());
    return WriteGapFile(scoring_.spec.output_dir(), scoring_.folder->id(),
                        gaps_);
  }

 private:
  static constexpr double kSecondsBetweenSaves = 30;

  // A file that names no folder is taken only by a job that has trained on it.
  bool IsOurs(const GapFile& file) const {
    return file.folder_id.empty()
               ? ListKeptCheckpoints(scoring_.spec.output_dir()).ok()
               : file.folder_id == scoring_.folder->id();
  }

  absl::Status Score(const Batch& batch) {
    Trainer& trainer = scoring_.trainer;
    if (!std::exchange(loaded_, true)) {
      RETURN_IF_ERROR(trainer.Load(scoring_.inputs.weights.all, {}));
    }
    scoring_.link.BeginBatch();
    ASSIGN_OR_RETURN(const StepTotals result, trainer.Evaluate(batch));
    ASSIGN_OR_RETURN(const std::vector<float> own, trainer.RecordScores(batch));
    RETURN_IF_ERROR(Share(batch, own));
    scoring_.link.Enter(internal::Progress::RESTORING);
    if (result.stop_votes == 0) return absl::OkStatus();
    RETURN_IF_ERROR(Keep());
    return absl::CancelledError(
        "Stopped while scoring the pairs with the starting model.");
  }

  absl::Status Share(const Batch& batch, const std::vector<float>& own) {
    struct Scored {
      int32_t pair = -1;
      float gap = 0;
    };
    using Message =
        std::array<Scored, sizeof(RankExchange::Message) / sizeof(Scored)>;
    constexpr size_t kAtOnce = std::tuple_size_v<Message>;
    const size_t most =
        CeilDiv(std::ssize(batch.pair_hashes), work_.data_ranks());
    for (size_t first = 0; first < most; first += kAtOnce) {
      Message message;
      for (size_t i = first; i < std::min(own.size(), first + kAtOnce); ++i)
        message.at(i - first) = {static_cast<int32_t>(batch.pairs[i].index),
                                 own[i]};
      ASSIGN_OR_RETURN(const std::vector<Message> messages,
                       scoring_.trainer.exchange().AllGather(message));
      for (const Message& theirs : messages) {
        for (const auto [pair, gap] : theirs) {
          if (!std::isfinite(gap))
            return FailedPrecondition(
                "The starting model gives a pair NaN or infinity. Check its "
                "weights, or use bf16.");
          if (pair >= 0) gaps_.try_emplace(batch.pair_hashes[pair], gap);
        }
      }
    }
    return absl::OkStatus();
  }

  const ReferenceScoring& scoring_;
  const Workload& work_;
  ReferenceGaps& gaps_;
  Memory staging_;
  Stopwatch since_kept_;
  size_t kept_ = 0;
  bool loaded_ = false;
};

}  // namespace

absl::Status FindReferenceGaps(const ReferenceScoring& scoring) {
  const JobData& data = scoring.inputs.data;
  ASSIGN_OR_RETURN(Memory staging,
                   scoring.device.AllocateStaging(
                       3 * scoring.trainer.batch_tokens() * sizeof(int32_t)));
  ReferenceScorer scorer(scoring, std::move(staging));
  RETURN_IF_ERROR(scorer.Recall());
  const int64_t taken = scoring.inputs.length.sequences;
  RETURN_IF_ERROR(scorer.Cover(
      *data.train,
      data.train->is_one_pool() ? std::min(taken, data.train->size()) : taken,
      "training"));
  if (data.validation)
    RETURN_IF_ERROR(
        scorer.Cover(*data.validation, data.validation->size(), "validation"));
  return scorer.Keep();
}

}  // namespace lockstep
