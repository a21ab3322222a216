#include "data/corpus_encoder.h"

#include <cmath>
#include <deque>
#include <filesystem>
#include <future>

#include "base/units.h"
#include "data/records/record_parser.h"

namespace lockstep {
namespace {

using Kind = EncodedPiece::Kind;

constexpr size_t kTaskBytes = 1 << 19;
// Text is cut between words, so this is in effect the longest word.
constexpr size_t kMaxUncutBytes = 256 << 20;

// A JSON record, or a part of a plain text file.
struct Item {
  RawRecord record;
  size_t file = 0;
  bool first = true;
  bool last = true;
};

struct TaskResult {
  std::vector<MarkedToken> tokens;
  std::vector<EncodedPiece> pieces;
};

// One thread's means of turning items into tokens.
class ItemEncoder {
 public:
  ItemEncoder(const Corpus& corpus, const TextCodec& codec)
      : corpus_(corpus), codec_(codec), encoder_(codec.tokenizer) {}

  absl::StatusOr<TaskResult> EncodeAll(const std::vector<Item>& items) {
    TaskResult result;
    std::vector<size_t> ends;
    for (const Item& item : items) {
      ASSIGN_OR_RETURN(const Kind kind, Encode(item, result.tokens));
      result.pieces.push_back(
          {.kind = kind, .file = item.file, .line = item.record.line});
      ends.push_back(result.tokens.size());
    }
    for (size_t i = 0; i < ends.size(); ++i) {
      const size_t begin = i == 0 ? 0 : ends[i - 1];
      result.pieces[i].tokens =
          std::span(result.tokens).subspan(begin, ends[i] - begin);
    }
    return result;
  }

 private:
  absl::StatusOr<Kind> Encode(const Item& item, std::vector<MarkedToken>& out) {
    const std::string& path = corpus_.paths[item.file];
    const auto finish =
        [&](Kind kind, const absl::Status& status) -> absl::StatusOr<Kind> {
      if (status.ok()) return kind;
      return WithContext(fmt::format("{}:{}", path, item.record.line), status);
    };
    if (item.record.is_plain_text)
      return finish(Kind::kText,
                    AddText(item.record.bytes, item.first, item.last, out));
    ASSIGN_OR_RETURN(const Example example,
                     ParseRecord(item.record, corpus_.options, path));
    if (const auto* document = std::get_if<Document>(&example)) {
      return finish(Kind::kText, AddText(document->text, true, true, out));
    }
    if (const auto* pair = std::get_if<Completion>(&example))
      return finish(Kind::kCompletion, AddCompletion(*pair, out));
    return finish(Kind::kChat, AddChat(std::get<Conversation>(example), out));
  }

  absl::Status AddText(std::string_view text, bool first, bool last,
                       std::vector<MarkedToken>& out) {
    if (first && last && text.empty()) return absl::OkStatus();
    ids_.clear();
    if (first)
      ids_.assign(codec_.tokenizer->prefix().begin(),
                  codec_.tokenizer->prefix().end());
    RETURN_IF_ERROR(encoder_.Encode(text, ids_, {.continues = !first}));
    const size_t begin = out.size();
    for (const int32_t id : ids_) out.push_back(id | kTrained);
    if (last) RETURN_IF_ERROR(AddEndOfText(out));
    if (first) MarkStart(begin, out);
    return absl::OkStatus();
  }

  absl::Status AddCompletion(const Completion& pair,
                             std::vector<MarkedToken>& out) {
    const size_t begin = out.size();
    out.insert(out.end(), codec_.tokenizer->prefix().begin(),
               codec_.tokenizer->prefix().end());
    const std::string text = pair.prompt + pair.completion;
    RETURN_IF_ERROR(
        AddSpans({text, {{std::ssize(pair.prompt), std::ssize(text)}}}, out));
    RETURN_IF_ERROR(AddEndOfText(out));
    MarkStart(begin, out);
    return absl::OkStatus();
  }

  // The template writes BOS itself.
  absl::Status AddChat(const Conversation& conversation,
                       std::vector<MarkedToken>& out) {
    RETURN_IF_ERROR(codec_.chat.status());
    ASSIGN_OR_RETURN(const TrainingText text,
                     codec_.chat->RenderForTraining(conversation));
    const size_t begin = out.size();
    RETURN_IF_ERROR(AddSpans(text, out));
    MarkStart(begin, out);
    return absl::OkStatus();
  }

  // The text is tokenized whole, as it will be when the model is served. A
  // token is trained if any of its bytes is.
  absl::Status AddSpans(const TrainingText& text,
                        std::vector<MarkedToken>& out) {
    ids_.clear();
    ends_.clear();
    RETURN_IF_ERROR(encoder_.Encode(text.text, ids_, {.ends = &ends_}));
    auto span = text.trained.begin();
    int64_t begin = 0;
    for (size_t i = 0; i < ids_.size(); ++i) {
      // Tokens that share a character all end where it does.
      if (i > 0 && ends_[i] > ends_[i - 1]) begin = ends_[i - 1];
      while (span != text.trained.end() && span->end <= begin) ++span;
      const bool trained = span != text.trained.end() && span->begin < ends_[i];
      out.push_back(ids_[i] | (trained ? kTrained : 0));
    }
    return absl::OkStatus();
  }

  absl::Status AddEndOfText(std::vector<MarkedToken>& out) const {
    const std::optional<int32_t> id = codec_.tokenizer->end_of_text();
    if (!id) {
      return InvalidArgument(
          "the tokenizer has no end-of-text token. Set eos_token in its "
          "tokenizer_config.json.");
    }
    out.push_back(*id | kTrained);
    return absl::OkStatus();
  }

  static void MarkStart(size_t begin, std::vector<MarkedToken>& out) {
    if (begin < out.size())
      out[begin] = (out[begin] & kIdMask) | kStartsDocument;
  }

  const Corpus& corpus_;
  const TextCodec& codec_;
  Encoder encoder_;
  std::vector<int32_t> ids_;
  std::vector<uint32_t> ends_;
};

// Gathers items into tasks, keeps one running on each thread, and hands their
// results on in order.
class TaskQueue {
 public:
  using Sink = std::function<absl::Status(const EncodedPiece&)>;

  TaskQueue(const Corpus& corpus, const TextCodec& codec, int threads,
            const Sink& sink)
      : corpus_(corpus), codec_(codec), threads_(threads), sink_(sink) {}

  absl::Status Add(Item item) {
    bytes_ += item.record.bytes.size() + sizeof(Item);
    items_.push_back(std::move(item));
    return bytes_ < kTaskBytes ? absl::OkStatus() : Launch();
  }

  absl::Status Finish() {
    RETURN_IF_ERROR(Launch());
    while (!running_.empty()) RETURN_IF_ERROR(Collect());
    return absl::OkStatus();
  }

 private:
  absl::Status Launch() {
    // One more than the threads, so that none idles while results are written.
    if (running_.size() > threads_) RETURN_IF_ERROR(Collect());
    const size_t slot = launched_++ % (threads_ + 1);
    if (slot == encoders_.size()) encoders_.emplace_back(corpus_, codec_);
    running_.push_back(std::async(
        std::launch::async,
        [&encoder = encoders_[slot], items = std::exchange(items_, {})] {
          return encoder.EncodeAll(items);
        }));
    bytes_ = 0;
    return absl::OkStatus();
  }

  absl::Status Collect() {
    const absl::StatusOr<TaskResult> result = running_.front().get();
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
  std::vector<Item> items_;
  size_t bytes_ = 0;
  size_t launched_ = 0;
  std::deque<ItemEncoder> encoders_;
  std::deque<std::future<absl::StatusOr<TaskResult>>> running_;
};

absl::Status QueueFile(const Corpus& corpus, size_t file,
                       const Tokenizer& tokenizer, TaskQueue& queue,
                       const Progress& progress) {
  ASSIGN_OR_RETURN(RecordReader reader,
                   RecordReader::Open(corpus.paths[file], corpus.options));
  Item uncut{.record = {.is_plain_text = true}, .file = file, .last = false};
  while (true) {
    ASSIGN_OR_RETURN(std::optional<RawRecord> record, reader.Next());
    if (!record) break;
    RETURN_IF_ERROR(progress(reader.progress()));
    if (!reader.is_plain_text()) {
      RETURN_IF_ERROR(queue.Add({.record = *std::move(record), .file = file}));
      continue;
    }
    std::string& text = uncut.record.bytes += record->bytes;
    if (const size_t cut = tokenizer.SafeCut(text); cut > 0) {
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
          "{}:{}: over {} of text has no break between words. Split it into "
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
    std::error_code unreadable;  // Opening the file will say why.
    const uintmax_t bytes = std::filesystem::file_size(path, unreadable);
    bytes_before.push_back(bytes_before.back() + 1 +
                           (unreadable ? 0 : static_cast<double>(bytes)));
  }
  TaskQueue queue(corpus, codec, threads, sink);
  for (size_t file = 0; file < corpus.paths.size(); ++file) {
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
