#include "data/corpus_encoder.h"

#include <cmath>
#include <deque>
#include <future>

#include "base/file_stamp.h"
#include "base/units.h"
#include "data/record_encoder.h"

namespace lockstep {
namespace {

constexpr size_t kTaskBytes = 1 << 19;
// Text is cut between words, so this is in effect the longest word.
constexpr size_t kMaxUncutBytes = 256 << 20;
// So that huge records are not encoded on every thread at once.
constexpr size_t kRunningBytesPerThread = 2 << 20;
constexpr size_t kLeastRunningBytes = 32 << 20;

struct TaskResult {
  std::vector<MarkedToken> tokens;
  std::vector<EncodedPiece> pieces;
};

absl::StatusOr<TaskResult> EncodeAll(RecordEncoder& encoder,
                                     const std::vector<CorpusItem>& items) {
  TaskResult result;
  std::vector<size_t> ends;
  for (const CorpusItem& item : items) {
    ASSIGN_OR_RETURN(result.pieces.emplace_back(),
                     encoder.Encode(item, result.tokens));
    ends.push_back(result.tokens.size());
  }
  for (size_t i = 0; i < ends.size(); ++i) {
    const size_t begin = i == 0 ? 0 : ends[i - 1];
    result.pieces[i].tokens =
        std::span(result.tokens).subspan(begin, ends[i] - begin);
  }
  return result;
}

// Gathers items into tasks, keeps one running on each thread, and hands their
// results on in order.
class TaskQueue {
 public:
  using Sink = std::function<absl::Status(const EncodedPiece&)>;

  TaskQueue(const Corpus& corpus, const TextCodec& codec, int threads,
            const Sink& sink)
      : corpus_(corpus), codec_(codec), threads_(threads), sink_(sink) {}

  absl::Status Add(CorpusItem item) {
    bytes_ += item.record.bytes.size() + sizeof(CorpusItem);
    records_ += item.last ? 1 : 0;
    items_.push_back(std::move(item));
    return bytes_ < kTaskBytes ? absl::OkStatus() : Launch();
  }

  // Whether a record of this size is within the corpus's limit.
  bool Admit(size_t bytes) {
    admitted_bytes_ += bytes + sizeof(CorpusItem);
    return !is_full();
  }
  bool is_full() const {
    return admitted_bytes_ > corpus_.max_bytes ||
           records_ >= corpus_.max_records;
  }

  absl::Status Finish() {
    RETURN_IF_ERROR(Launch());
    while (!running_.empty()) RETURN_IF_ERROR(Collect());
    return absl::OkStatus();
  }

 private:
  struct Task {
    size_t bytes;
    std::future<absl::StatusOr<TaskResult>> result;
  };

  absl::Status Launch() {
    // One more than the threads, so that none idles while results are written.
    if (running_.size() > threads_) RETURN_IF_ERROR(Collect());
    const size_t most_bytes =
        std::max(kLeastRunningBytes, threads_ * kRunningBytesPerThread);
    while (!running_.empty() && running_bytes_ + bytes_ > most_bytes)
      RETURN_IF_ERROR(Collect());
    const size_t slot = launched_++ % (threads_ + 1);
    if (slot == encoders_.size()) encoders_.emplace_back(corpus_, codec_);
    auto result = std::async(
        std::launch::async,
        [&encoder = encoders_[slot], items = std::exchange(items_, {})] {
          return EncodeAll(encoder, items);
        });
    running_.push_back({bytes_, std::move(result)});
    running_bytes_ += std::exchange(bytes_, 0);
    return absl::OkStatus();
  }

  absl::Status Collect() {
    const absl::StatusOr<TaskResult> result = running_.front().result.get();
    running_bytes_ -= running_.front().bytes;
    running_.pop_front();
    RETURN_IF_ERROR(result.status());
    for (const EncodedPiece& piece : result->pieces)
      RETURN_IF_ERROR(sink_(piece));
    return absl::OkStatus();
  }

  const Corpus& corpus_;
  const TextCodec& codec_;
  size_t threads_;
  const Sink& sink_;
  std::vector<CorpusItem> items_;
  size_t bytes_ = 0;
  size_t admitted_bytes_ = 0;
  int64_t records_ = 0;
  size_t launched_ = 0;
  std::deque<RecordEncoder> encoders_;
  std::deque<Task> running_;
  size_t running_bytes_ = 0;
};

absl::Status QueueFile(const Corpus& corpus, size_t file,
                       const Tokenizer& tokenizer, TaskQueue& queue,
                       const Progress& progress) {
  ASSIGN_OR_RETURN(RecordReader reader,
                   RecordReader::Open(corpus.paths[file], corpus.options));
  CorpusItem uncut{
      .record = {.is_plain_text = true}, .file = file, .last = false};
  while (!queue.is_full()) {
    ASSIGN_OR_RETURN(std::optional<RawRecord> record, reader.Next());
    if (!record) break;
    if (!queue.Admit(record->bytes.size())) return absl::OkStatus();
    RETURN_IF_ERROR(progress(reader.progress()));
    if (!reader.is_plain_text()) {
      RETURN_IF_ERROR(queue.Add({.record = *std::move(record), .file = file}));
      continue;
    }
    const size_t searched = uncut.record.bytes.size();
    // Growing by copies would hold it twice. What is only reserved is free.
    if (searched > kMaxUncutBytes / 4)
      uncut.record.bytes.reserve(kMaxUncutBytes +
                                 4 * RecordReader::kPieceBytes);
    std::string& text = uncut.record.bytes += record->bytes;
    if (const size_t cut = tokenizer.SafeCut(text, searched); cut > 0) {
      std::string rest = text.substr(cut);
      text.resize(cut);
      RETURN_IF_ERROR(
          queue.Add(std::exchange(uncut, {.record = {.bytes = std::move(rest),
                                                     .line = record->line,
                                                     .is_plain_text = true},
                                          .file = file,
                                          .first = false,
                                          .last = false})));
    } else if (text.size() > kMaxUncutBytes) {
      return InvalidArgument(
          "{}:{}: over {} of text has no place where this tokenizer can cut "
          "it. Split it into "
          "documents.",
          corpus.paths[file], uncut.record.line, FormatBytes(kMaxUncutBytes));
    }
  }
  uncut.last = true;
  return reader.is_plain_text() ? queue.Add(std::move(uncut))
                                : absl::OkStatus();
}

}  // namespace

absl::Status EncodeCorpus(
    const Corpus& corpus, const TextCodec& codec, int threads,
    const std::function<absl::Status(const EncodedPiece&)>& sink,
    const Progress& progress) {
  std::vector<double> bytes_before = {0};
  for (const std::string& path : corpus.paths) {
    // If it is missing, opening it will say so.
    const int64_t bytes = FileStamp::Of(path).value_or(FileStamp()).size;
    bytes_before.push_back(bytes_before.back() + 1 +
                           static_cast<double>(bytes));
  }
  TaskQueue queue(corpus, codec, threads, sink);
  for (size_t file = 0; file < corpus.paths.size() && !queue.is_full();
       ++file) {
    RETURN_IF_ERROR(
        QueueFile(corpus, file, *codec.tokenizer, queue, [&](double fraction) {
          return progress(
              std::lerp(bytes_before[file], bytes_before[file + 1], fraction) /
              bytes_before.back());
        }));
  }
  return queue.Finish();
}

}  // namespace lockstep
