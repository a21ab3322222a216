#include <algorithm>
#include <utility>

#include "base/units.h"
#include "data/tokenizer/characters.h"
#include "data/tokenizer/pipeline.h"
#include "data/tokenizer/tokenizer.h"
#include "data/tokenizer/word_cache.h"

namespace lockstep {
namespace {

// Offsets are 32 bits, and normalizing can triple a text.
constexpr int64_t kMaxTextBytes = 1 << 30;

// Merging takes some 40 bytes for each byte, so a longer word goes in windows.
constexpr size_t kWindowBytes = 64 << 10;
// The tokens this near a window's end may change with what follows it.
constexpr size_t kWindowMarginBytes = 4 << 10;

}  // namespace

// Each stage cuts a span into smaller ones and hands them to the next.
class Encoder::Stages {
 public:
  explicit Stages(const Pipeline& pipeline) : pipeline_(pipeline) {}

  absl::Status Run(std::string_view text, std::vector<int32_t>& ids,
                   Options options) {
    ids_ = &ids;
    options_ = options;
    CutAtTokens(
        pipeline_.raw_tokens, {text},
        [&](const TextSpan& span, bool first) { EncodeRawSpan(span, first); });
    return std::exchange(status_, absl::OkStatus());
  }

 private:
  bool tracking() const { return options_.ends != nullptr; }

  // The token ends `end` bytes into `span`.
  void Emit(int32_t id, const TextSpan& span, size_t end) {
    ids_->push_back(id);
    if (tracking()) options_.ends->push_back(span.OriginalEnd(end));
  }

  // Calls `encode` on each stretch between tokens, and tells it whether the
  // stretch starts the span.
  template <typename Encode>
  void CutAtTokens(const AddedTokenMatcher& tokens, const TextSpan& span,
                   Encode encode) {
    const size_t size = span.text.size();
    for (size_t done = 0; done < size;) {
      const auto match = tokens.Find(span.text, done);
      const size_t end = match ? match->begin : size;
      if (end > done) encode(span.Slice(done, end), done == 0);
      if (!match) return;
      Emit(match->id, span, match->end);
      done = match->end;
    }
  }

  void EncodeRawSpan(const TextSpan& raw, bool starts_text) {
    const TextSpan normalized = pipeline_.normalizer.Apply(
        raw, starts_text && options_.continues, tracking(), normalized_);
    CutAtTokens(pipeline_.normalized_tokens, normalized,
                [&](const TextSpan& span, bool first) {
                  if (pipeline_.byte_level) {
                    EncodeByteLevel(span);
                  } else {
                    EncodeCharacters(Metaspace(span, starts_text && first));
                  }
                });
  }

  TextSpan Metaspace(const TextSpan& span, bool starts_text) {
    if (!pipeline_.metaspace) return span;
    const bool wanted = starts_text
                            ? pipeline_.metaspace != PrependScheme::kNever &&
                                  !options_.continues
                            : pipeline_.metaspace == PrependScheme::kAlways;
    const bool present =
        span.text.starts_with(' ') || span.text.starts_with(kSpaceMark);
    return marked_.MarkSpaces(span, wanted && !present, tracking());
  }

  // The reference merges the span as one word. Cutting it where no merge can
  // reach across gives the same ids, in pieces short enough to cache.
  void EncodeCharacters(const TextSpan& span) {
    size_t begin = 0;
    Character before = CharacterAt(span.text, 0);
    for (size_t offset = before.size; offset < span.text.size();) {
      const Character after = CharacterAt(span.text, offset);
      if (!pipeline_.joined_pairs.MayJoin(before.code, after.code)) {
        EncodeWord(span, begin, offset);
        begin = offset;
      }
      before = after;
      offset += after.size;
    }
    EncodeWord(span, begin, span.text.size());
  }

  void EncodeByteLevel(const TextSpan& span) {
    if (pipeline_.MapsBytesToIds()) return EncodeBytes(span);
    size_t begin = 0;
    if (pipeline_.isolates_digits) {
      const std::span<const uint8_t> traits = CharacterTraits();
      for (size_t offset = 0; offset < span.text.size();) {
        const auto [code, size] = CharacterAt(span.text, offset);
        if ((traits[code] & kDigit) != 0) {
          EncodeWords(span.Slice(begin, offset));
          begin = offset + size;
          EncodeWord(span, offset, begin);
        }
        offset += size;
      }
    }
    EncodeWords(span.Slice(begin, span.text.size()));
  }

  void EncodeBytes(const TextSpan& span) {
    const size_t first = ids_->size();
    ids_->resize(first + span.text.size());
    int32_t* out = ids_->data() + first;
    for (const char byte : span.text) {
      const int32_t id = ByteId(byte);
      if (id >= 0) *out++ = id;
    }
    ids_->resize(out - ids_->data());
    for (size_t i = 0; tracking() && i < span.text.size(); ++i) {
      if (ByteId(span.text[i]) < 0) continue;
      options_.ends->push_back(span.OriginalEnd(i + 1));
    }
  }

  std::vector<Range> Split(const std::vector<Splitter>& splitters,
                           std::string_view text) {
    std::vector<Range> pieces = {{0, std::ssize(text)}};
    for (const Splitter& splitter : splitters)
      status_.Update(splitter.Split(text, pieces));
    return pieces;
  }

  void EncodeWords(const TextSpan& span) {
    if (pipeline_.splitters.empty()) return ScanWords(span);
    for (const Range piece : Split(pipeline_.splitters, span.text))
      ScanWords(span.Slice(piece.begin, piece.end));
  }

  void ScanWords(const TextSpan& span) {
    const WordScanner scanner(pipeline_.pattern, span.text);
    const bool splits_spellings = !pipeline_.spelling_splitters.empty();
    for (size_t begin = 0; begin < span.text.size();) {
      const size_t end = scanner.WordEnd(begin);
      splits_spellings ? EncodeSpelled(span.Slice(begin, end))
                       : EncodeWord(span, begin, end);
      begin = end;
    }
  }

  // Each character of the spelling stands for one byte.
  void EncodeSpelled(const TextSpan& word) {
    const std::string spelling = SpellBytes(word.text);
    int64_t offset = 0;
    size_t byte = 0;
    const auto byte_at = [&](int64_t wanted) {
      for (; offset < wanted; ++byte)
        offset += CharacterAt(spelling, offset).size;
      return byte;
    };
    for (const Range piece : Split(pipeline_.spelling_splitters, spelling)) {
      const size_t begin = byte_at(piece.begin);
      EncodeWord(word, begin, byte_at(piece.end));
    }
  }

  void EncodeWord(const TextSpan& span, size_t begin, size_t end) {
    const std::string_view word(span.text.data() + begin, end - begin);
    if (word.size() > WordCache::kMaxWordBytes) {
      if (word.size() > kWindowBytes && EncodeInWindows(span.Slice(begin, end)))
        return;
      MergeWord(word);
    } else {
      const WordCache::Key key = WordCache::KeyOf(word);
      WordCache::Entry& entry = cache_.PlaceOf(key, word.size());
      if (entry.Holds(key, word.size())) {
        for (int i = 0; i < entry.count; ++i) {
          Emit(entry.ids[i], span, begin + entry.ends[i]);
        }
        return;
      }
      MergeWord(word);
      entry.Store(key, word.size(), symbols_);
    }
    for (const Symbol& symbol : symbols_) {
      Emit(symbol.id, span, begin + symbol.end);
    }
  }

  // BPE gives a run of tokens if and only if it gives each neighbouring pair of
  // them for that pair's own text. So windows that pass this check where they
  // meet have the ids of the whole word. If one fails, nothing is emitted.
  bool EncodeInWindows(const TextSpan& word) {
    const std::string_view text = word.text;
    const size_t ids_before = ids_->size();
    const size_t ends_before = tracking() ? options_.ends->size() : 0;
    const auto is_between_characters = [&](size_t at) {
      return at == text.size() || pipeline_.byte_level ||
             !IsContinuationByte(text[at]);
    };
    size_t last_token = 0;  // Where the last one that was emitted starts.
    for (size_t done = 0; done < text.size();) {
      size_t end = std::min(text.size(), done + kWindowBytes);
      while (!is_between_characters(end)) --end;
      MergeSymbols(text.substr(done, end - done));
      std::vector<Symbol> kept = std::move(symbols_);
      const auto is_cut = [&](const Symbol& symbol) {
        return is_between_characters(done + symbol.end);
      };
      while (end < text.size() && !kept.empty() &&
             (done + kept.back().end + kWindowMarginBytes > end ||
              !is_cut(kept.back()))) {
        kept.pop_back();
      }
      const auto first = std::ranges::find_if(kept, is_cut);
      if (first == kept.end() ||
          !StaysApart(text.substr(last_token, done + first->end - last_token),
                      done - last_token)) {
        ids_->resize(ids_before);
        if (tracking()) options_.ends->resize(ends_before);
        return false;
      }
      size_t cut = done;
      for (const Symbol& symbol : kept) {
        Emit(symbol.id, word, done + symbol.end);
        if (is_cut(symbol)) last_token = std::exchange(cut, done + symbol.end);
      }
      done = end == text.size() ? end : cut;
    }
    return true;
  }

  // Whether merging `text` leaves no token that spans the offset `cut`.
  bool StaysApart(std::string_view text, size_t cut) {
    MergeSymbols(text);
    return cut == 0 || std::ranges::count(symbols_, cut, &Symbol::end) > 0;
  }

  // Leaves the word's tokens in `symbols_`.
  void MergeWord(std::string_view word) {
    if (pipeline_.prefers_whole_words) {
      if (const auto id = pipeline_.vocab.Find(SpellBytes(word))) {
        symbols_ = {{*id, static_cast<uint32_t>(word.size())}};
        return;
      }
    }
    MergeSymbols(word);
  }

  void MergeSymbols(std::string_view word) {
    symbols_.clear();
    for (uint32_t offset = 0; offset < word.size();) {
      if (!pipeline_.byte_level && !IsContinuationByte(word[offset])) {
        const uint32_t size = CharacterAt(word, offset).size;
        if (const auto id = pipeline_.vocab.Find(word.substr(offset, size))) {
          offset += size;
          symbols_.push_back({*id, offset});
          continue;
        }
      }
      const int32_t id = ByteId(word[offset++]);
      if (id >= 0) symbols_.push_back({id, offset});
    }
    merger_.Apply(pipeline_.merges, symbols_);
  }

  int32_t ByteId(char byte) const {
    return pipeline_.byte_ids[static_cast<uint8_t>(byte)];
  }

  const Pipeline& pipeline_;
  std::vector<int32_t>* ids_ = nullptr;
  Options options_;
  absl::Status status_;
  Rewriter normalized_;
  Rewriter marked_;
  WordCache cache_;
  WordMerger merger_;
  std::vector<Symbol> symbols_;
};

Encoder::Encoder(std::shared_ptr<const Tokenizer> tokenizer)
    : tokenizer_(std::move(tokenizer)),
      stages_(std::make_unique<Stages>(*tokenizer_->pipeline_)) {}

Encoder::Encoder(Encoder&&) noexcept = default;
Encoder& Encoder::operator=(Encoder&&) noexcept = default;
Encoder::~Encoder() = default;

absl::Status Encoder::Encode(std::string_view text, std::vector<int32_t>& ids,
                             Options options) {
  if (std::ssize(text) > kMaxTextBytes) {
    return InvalidArgument(
        "A text of {} is over the limit of {} for one piece. Split it into "
        "shorter documents.",
        FormatBytes(std::ssize(text)), FormatBytes(kMaxTextBytes));
  }
  if (const size_t valid = ValidUtf8Bytes(text); valid < text.size()) {
    return InvalidArgument(
        "The text is not UTF-8 at byte {}. Convert it to UTF-8.", valid);
  }
  return stages_->Run(text, ids, options);
}

}  // namespace lockstep
