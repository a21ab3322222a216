#include "data/tokenizer/word_pattern.h"

namespace lockstep {
namespace {

constexpr int kKinds = kLetter | kNumber | kWhitespace;

constexpr std::string_view kGpt2Regex =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)"
    R"(|\s+(?!\S)|\s+)";
constexpr std::string_view kLlama3Regex =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Regex =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen35Regex =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
    R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// Qwen3.5's pattern is Qwen2's, with marks taken for letters.
int KindIn(WordPattern pattern, uint8_t traits) {
  return (traits & kMark) != 0 && pattern == WordPattern::kQwen35
             ? kLetter
             : traits & kKinds;
}

bool IsLineBreak(char32_t code) { return code == '\r' || code == '\n'; }

}  // namespace

std::optional<WordPattern> RecognizePattern(std::string_view regex) {
  for (const WordPattern pattern :
       {WordPattern::kGpt2, WordPattern::kLlama3, WordPattern::kQwen2,
        WordPattern::kQwen35}) {
    if (regex == RegexOf(pattern)) return pattern;
  }
  return std::nullopt;
}

std::string_view RegexOf(WordPattern pattern) {
  if (pattern == WordPattern::kGpt2) return kGpt2Regex;
  if (pattern == WordPattern::kQwen35) return kQwen35Regex;
  return pattern == WordPattern::kLlama3 ? kLlama3Regex : kQwen2Regex;
}

bool AlwaysEndsWord(WordPattern pattern, Character before, Character after) {
  const int left = KindIn(pattern, CharacterTraits()[before.code]);
  const int right = KindIn(pattern, CharacterTraits()[after.code]);
  // How whitespace is cut depends on what follows it.
  if (left == kWhitespace || left == right) return false;
  if (left == kLetter || left == kNumber) return true;
  // Punctuation may lead letters, and may take line breaks with it.
  return right != kLetter && !IsLineBreak(after.code);
}

inline WordScanner::Step WordScanner::StepAt(size_t offset) const {
  if (offset == text_.size()) return {kEndOfText, offset};
  const auto [code, size] = CharacterAt(text_, offset);
  return {KindIn(pattern_, traits_[code]), offset + size};
}

inline size_t WordScanner::RunEnd(size_t offset, int kind) const {
  for (Step step = StepAt(offset); step.kind == kind; step = StepAt(offset)) {
    offset = step.next;
  }
  return offset;
}

// 's|'t|'re|'ve|'m|'ll|'d, or 0.
size_t WordScanner::ContractionBytes(size_t start) const {
  const std::string_view rest = text_.substr(start + 1);
  const bool any_case = pattern_ != WordPattern::kGpt2;
  // The long s is the one character beyond ASCII that folds to any of these.
  if (any_case && rest.starts_with("ſ")) return 3;
  const auto letter = [&](size_t i) {
    return i < rest.size() ? rest[i] | (any_case ? 0x20 : 0) : 0;
  };
  switch (letter(0)) {
    case 's':
    case 't':
    case 'm':
    case 'd':
      return 2;
    case 'r':
    case 'v':
      return letter(1) == 'e' ? 3 : 0;
    case 'l':
      return letter(1) == 'l' ? 3 : 0;
    default:
      return 0;
  }
}

// \s+(?!\S)|\s+, after \s*[\r\n]+ in the patterns that have it.
size_t WordScanner::WhitespaceEnd(size_t start) const {
  const size_t end = RunEnd(start, kWhitespace);
  if (pattern_ != WordPattern::kGpt2) {
    for (size_t offset = end; offset > start; --offset) {
      if (IsLineBreak(text_[offset - 1])) return offset;
    }
  }
  if (end == text_.size()) return end;
  const size_t last = end - CharacterBefore(text_, end).size;
  return last > start ? last : end;
}

size_t WordScanner::Gpt2WordEnd(size_t start) const {
  const Step step = StepAt(text_[start] == ' ' ? start + 1 : start);
  if (step.kind == kWhitespace || step.kind == kEndOfText) {
    return WhitespaceEnd(start);
  }
  return RunEnd(step.next, step.kind);
}

size_t WordScanner::Llama3WordEnd(size_t start) const {
  const Step first = StepAt(start);
  if (first.kind == kLetter) return RunEnd(first.next, kLetter);
  const Step second = StepAt(first.next);
  if (first.kind == kNumber) {
    if (pattern_ != WordPattern::kLlama3 || second.kind != kNumber) {
      return first.next;
    }
    const Step third = StepAt(second.next);
    return third.kind == kNumber ? third.next : second.next;
  }
  if (second.kind == kLetter && !IsLineBreak(text_[start])) {
    return RunEnd(second.next, kLetter);
  }
  if (first.kind == kOther || (text_[start] == ' ' && second.kind == kOther)) {
    size_t end = RunEnd(first.next, kOther);
    while (end < text_.size() && IsLineBreak(text_[end])) ++end;
    return end;
  }
  return WhitespaceEnd(start);
}

size_t WordScanner::WordEnd(size_t start) const {
  if (pattern_ == WordPattern::kNone) return text_.size();
  if (text_[start] == '\'') {
    if (const size_t size = ContractionBytes(start)) return start + size;
  }
  return pattern_ == WordPattern::kGpt2 ? Gpt2WordEnd(start)
                                        : Llama3WordEnd(start);
}

}  // namespace lockstep
