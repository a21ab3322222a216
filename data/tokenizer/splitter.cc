#include "data/tokenizer/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <utility>

#include "data/tokenizer/characters.h"

namespace lockstep {
namespace {

std::string Pcre2Message(int error) {
  std::array<PCRE2_UCHAR, 128> text{};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// Joins a piece's matches, and the gaps between them, as a behavior says.
class PieceJoiner {
 public:
  PieceJoiner(SplitBehavior behavior, std::vector<Range>& out)
      : behavior_(behavior), out_(out) {}

  void Add(Range part, bool is_match) {
    const bool joins =
        !is_first_ &&
        ((behavior_ == SplitBehavior::kContiguous && is_match == was_match_) ||
         (behavior_ == SplitBehavior::kMergedWithPrevious && is_match &&
          !was_match_) ||
         (behavior_ == SplitBehavior::kMergedWithNext && !is_match &&
          was_match_));
    is_first_ = false;
    was_match_ = is_match;
    if (joins) {
      out_.back().end = part.end;
    } else if (!is_match || behavior_ != SplitBehavior::kRemoved) {
      out_.push_back(part);
    }
  }

 private:
  SplitBehavior behavior_;
  std::vector<Range>& out_;
  bool is_first_ = true;
  bool was_match_ = false;
};

}  // namespace

absl::StatusOr<Splitter> Splitter::Create(const std::string& pattern,
                                          SplitBehavior behavior, bool invert) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  Splitter splitter;
  splitter.code_ = {
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()),
                    pattern.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE,
                    &error, &offset, nullptr),
      pcre2_code_free};
  if (splitter.code_ == nullptr)
    return InvalidArgument("a pattern that PCRE2 refuses ({})",
                           Pcre2Message(error));
  // Where the system forbids it, the pattern is interpreted.
  pcre2_jit_compile(splitter.code_.get(), PCRE2_JIT_COMPLETE);
  splitter.behavior_ = behavior;
  splitter.invert_ = invert;
  splitter.description_ =
      fmt::format("{} {} {};", static_cast<int>(behavior), invert, pattern);
  return splitter;
}

absl::Status Splitter::Split(std::string_view text,
                             std::vector<Range>& pieces) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)>
      found(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(found.get());
  for (const Range piece : std::exchange(pieces, {})) {
    const std::string_view subject = text.substr(piece.begin, piece.size());
    PieceJoiner joiner(behavior_, pieces);
    int64_t done = 0;
    for (int64_t from = 0; from < piece.size();) {
      const int result = pcre2_match(
          code_.get(), reinterpret_cast<PCRE2_SPTR>(subject.data()),
          subject.size(), from, PCRE2_NO_UTF_CHECK, found.get(), nullptr);
      if (result == PCRE2_ERROR_NOMATCH) break;
      if (result < 0)
        return InvalidArgument(
            "The tokenizer's pattern gave up on this text: {}. Break up its "
            "longest runs.",
            Pcre2Message(result));
      const Range match{static_cast<int64_t>(bounds[0]),
                        static_cast<int64_t>(bounds[1])};
      from = match.end;
      if (match.size() == 0 && from < piece.size())
        from += CharacterAt(subject, from).size;
      if (match.size() == 0 && match.end == done && done > 0) continue;
      if (match.begin > done)
        joiner.Add(Range{done, match.begin}.Shifted(piece.begin), invert_);
      joiner.Add(match.Shifted(piece.begin), !invert_);
      done = match.end;
    }
    if (done < piece.size())
      joiner.Add({piece.begin + done, piece.end}, invert_);
  }
  std::erase_if(pieces, [](Range piece) { return piece.size() == 0; });
  return absl::OkStatus();
}

}  // namespace lockstep
