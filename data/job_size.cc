#include "data/job_size.h"

#include <algorithm>
#include <optional>

#include "base/arithmetic.h"
#include "data/corpus_encoder.h"
#include "proto/job_models.h"

namespace lockstep {
namespace {

// A dataset is small if usual batches would give an epoch fewer steps.
constexpr int64_t kLeastStepsInEpoch = 25;
constexpr int64_t kLeastUsualSequences =
    kLeastStepsInEpoch * kUsualGlobalBatchSize;
// Suits FP8's matmuls and attention's tiles.
constexpr int64_t kChosenLengthMultiple = 64;

class DataMeter {
 public:
  DataMeter(const v1::ResolvedJob& job, const DataOptions& options,
            size_t max_bytes)
      : job_(job),
        options_(options),
        max_bytes_(max_bytes),
        // Half may be held out.
        enough_tokens_(2 * kLeastUsualSequences * RowLengthOf(job.spec())) {}

  absl::Status Add(const SourceSettings& source, bool trains) {
    if (!job_.chooses_length() && (!trains || size_.is_large))
      return absl::OkStatus();
    ASSIGN_OR_RETURN(const bool shards, source.HoldsShards());
    if (!shards) return AddRecords(source, trains);
    return trains ? AddShards(source) : absl::OkStatus();
  }

  const DataSize& size() const { return size_; }

 private:
  absl::Status AddShards(const SourceSettings& source) {
    std::string previous;  // Both halves of a Megatron pair are listed.
    for (const std::string& path : source.files.paths()) {
      if (size_.is_large) break;
      ASSIGN_OR_RETURN(const TokenShard shard, source.OpenShard(path));
      if (std::exchange(previous, shard.tokens.path()) != shard.tokens.path())
        Count(shard.tokens.size(), size_.document_tokens);
    }
    return absl::OkStatus();
  }

  absl::Status AddRecords(const SourceSettings& source, bool trains) {
    if (!codec_) {
      ASSIGN_OR_RETURN(codec_, TextCodec::Open(options_.text));
    }
    Corpus corpus = source.AsCorpus();
    corpus.max_bytes = max_bytes_;
    const std::string name = source.source.path() + source.source.hub();
    bool has_seen_enough = false;
    const absl::Status status = EncodeCorpus(
        corpus, *codec_, options_.threads,
        [&](const EncodedPiece& piece) {
          has_seen_enough = !piece.tokens.empty() && !AddPiece(piece, trains);
          return has_seen_enough ? absl::CancelledError() : absl::OkStatus();
        },
        [&](double fraction) {
          return options_.progress ? options_.progress(name, fraction)
                                   : absl::OkStatus();
        });
    return has_seen_enough ? absl::OkStatus() : status;
  }

  // Returns whether the rest of its source matters. Documents are never cut,
  // and a source of them holds no examples.
  bool AddPiece(const EncodedPiece& piece, bool trains) {
    const int64_t tokens = std::ssize(piece.tokens);
    if (piece.kind == EncodedPiece::Kind::kText) {
      if (trains) Count(tokens, size_.document_tokens);
      return trains && !size_.is_large;
    }
    const auto chosen = static_cast<int64_t>(piece.rejected_begin);
    size_.longest_example =
        std::max({size_.longest_example, chosen, tokens - chosen});
    if (trains) {
      ++size_.examples;
      // A length that is yet to be chosen decides how many tokens are enough.
      if (job_.chooses_length()) {
        size_.example_tokens += tokens;
      } else {
        Count(std::min(tokens, RowLengthOf(job_.spec())), size_.example_tokens);
      }
    }
    return job_.chooses_length() || !size_.is_large;
  }

  void Count(int64_t tokens, int64_t& total) {
    total += tokens;
    size_.is_large = size_.is_large || total > enough_tokens_;
  }

  const v1::ResolvedJob& job_;
  const DataOptions& options_;
  const size_t max_bytes_;
  const int64_t enough_tokens_;
  std::optional<TextCodec> codec_;
  DataSize size_;
};

void ChooseBatch(const DataSize& size, v1::ResolvedJob& job) {
  v1::JobSpec& spec = *job.mutable_spec();
  const auto trained_on = [&](int64_t sequences) {
    return static_cast<int64_t>(static_cast<double>(sequences) *
                                (1 - spec.data().validation_fraction()));
  };
  const int64_t length = spec.data().sequence_length();
  const int64_t of_documents = (size.document_tokens - 1) / length;
  const int64_t packed =
      trained_on(std::min(size.examples, CeilDiv(size.example_tokens, length)) +
                 of_documents);
  // Packed, a few short chats would all be in one step.
  if (job.chooses_packing())
    spec.mutable_data()->set_packing(size.is_large || HoldsPairs(spec) ||
                                     size.document_tokens > 0 ||
                                     packed >= kLeastUsualSequences);
  const int64_t sequences = HoldsPairs(spec) || !spec.data().packing()
                                ? trained_on(size.examples + of_documents)
                                : packed;
  // A job on documents that names its steps has them whatever the batch, and
  // its data need only fill one.
  const bool needs_steps = size.examples > 0 || spec.training().has_epochs();
  const int64_t batch =
      size.is_large ? kUsualGlobalBatchSize
                    : sequences / (needs_steps ? kLeastStepsInEpoch : 1);
  spec.mutable_training()->set_global_batch_size(
      static_cast<int>(std::clamp<int64_t>(batch, 1, kUsualGlobalBatchSize)));
}

}  // namespace

absl::StatusOr<DataSize> MeasureData(const v1::ResolvedJob& job,
                                     const DataOptions& options,
                                     size_t max_bytes) {
  DataMeter meter(job, options, max_bytes);
  const v1::DataSpec& data = job.spec().data();
  for (int i = 0; i < data.train_size(); ++i)
    RETURN_IF_ERROR(
        meter.Add({job, data.train(i), job.train_files(i)}, /*trains=*/true));
  for (int i = 0; i < data.validation_size(); ++i)
    RETURN_IF_ERROR(
        meter.Add({job, data.validation(i), job.validation_files(i)},
                  /*trains=*/false));
  return meter.size();
}

v1::JobSpec ChooseSize(const v1::ResolvedJob& job, const DataSize& size,
                       const FitsInMemory& fits) {
  v1::ResolvedJob sized = SameModelsWith(job, job.spec());
  sized.set_chooses_packing(job.chooses_packing());
  const auto take = [&](int64_t length) -> const v1::ResolvedJob& {
    sized.mutable_spec()->mutable_data()->set_sequence_length(
        static_cast<int>(length));
    if (job.chooses_batch()) ChooseBatch(size, sized);
    return sized;
  };
  if (!job.chooses_length())
    return take(job.spec().data().sequence_length()).spec();

  const int64_t positions = MostPositionsOf(job);
  const int64_t usual = std::min<int64_t>(kUsualSequenceLength, positions);
  if (size.longest_example == 0) return take(usual).spec();
  const int64_t in_a_step = kMaxTokensPerStep /
                            job.spec().training().global_batch_size() /
                            kChosenLengthMultiple * kChosenLengthMultiple;
  const int64_t whole =
      std::min({RoundUp(size.longest_example, kChosenLengthMultiple), positions,
                std::max(usual, in_a_step)});
  if (fits(take(std::max(usual, whole)))) return sized.spec();
  if (whole <= usual) return take(whole).spec();
  // Memory may cut examples, but not below the usual length: a job that does
  // not fit even then is refused.
  int64_t longest = usual;
  int64_t too_long = whole;
  while (too_long - longest > kChosenLengthMultiple) {
    const int64_t middle =
        RoundUp(longest + (too_long - longest - kChosenLengthMultiple) / 2 + 1,
                kChosenLengthMultiple);
    (fits(take(middle)) ? longest : too_long) = middle;
  }
  return take(longest).spec();
}

}  // namespace lockstep
