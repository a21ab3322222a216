#include "data/first_records.h"

#include "base/buckets.h"
#include "data/source_settings.h"
#include "proto/job_models.h"

namespace lockstep {
namespace {

constexpr int64_t kCheckedTokens = 1 << 16;
constexpr size_t kCheckedBytes = 128 << 10;
constexpr int64_t kMostDownloadedBytes = 32 << 20;

class SourceChecker {
 public:
  explicit SourceChecker(TextSettings text) : text_(std::move(text)) {}

  absl::Status Check(const SourceSettings& source) {
    ASSIGN_OR_RETURN(const bool shards, source.HoldsShards());
    return shards ? CheckShard(source) : CheckText(source);
  }

 private:
  static absl::Status CheckShard(const SourceSettings& source) {
    ASSIGN_OR_RETURN(const TokenShard shard,
                     source.OpenShard(source.files.paths(0)));
    return shard.tokens.CheckIds(
        SharedVocabSizeOf(source.job),
        {0, std::min(kCheckedTokens, shard.tokens.size())});
  }

  absl::Status CheckText(const SourceSettings& source) {
    if (!codec_) {
      ASSIGN_OR_RETURN(codec_, TextCodec::Open(text_));
    }
    Corpus corpus = source.AsCorpus();
    // A reader waits until the whole of its file is downloaded.
    if (const std::string first = corpus.paths.front(); IsBucketPath(first)) {
      if (FileStamp::Of(first).value_or(FileStamp()).size >
          kMostDownloadedBytes)
        return absl::OkStatus();
      corpus.paths = {first};
    }
    corpus.max_bytes = kCheckedBytes;
    return EncodeCorpus(
        corpus, *codec_, /*threads=*/1,
        [](const EncodedPiece&) { return absl::OkStatus(); },
        [](double) { return absl::OkStatus(); });
  }

  TextSettings text_;
  std::optional<TextCodec> codec_;
};

}  // namespace

absl::Status CheckFirstRecords(const v1::ResolvedJob& job,
                               const std::string& model_dir) {
  SourceChecker checker(TextSettingsOf(job, model_dir));
  const auto check = [&](std::string_view key, const auto& sources,
                         const auto& files) {
    for (int i = 0; i < sources.size(); ++i) {
      // Only the workers download a dataset.
      if (files[i].paths().empty()) continue;
      const absl::Status status =
          WithKeptBucketError(checker.Check({job, sources[i], files[i]}));
      // The workers may run as a user who can read more, and wait for a store.
      if (status.ok() || absl::IsPermissionDenied(status) ||
          absl::IsUnavailable(status))
        continue;
      return InvalidArgument("{}[{}]: {}", key, i, MessageOf(status));
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(
      check("data.train", job.spec().data().train(), job.train_files()));
  return check("data.validation", job.spec().data().validation(),
               job.validation_files());
}

}  // namespace lockstep
