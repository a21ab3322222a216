// The commonest regular expressions that cut text into words before byte-level
// BPE, as scanners. Unlike a Splitter they take linear time and have no limits.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "data/tokenizer/characters.h"

namespace lockstep {

enum class WordPattern : uint8_t { kNone, kGpt2, kLlama3, kQwen2, kQwen35 };

// The pattern that a Split step spells as `regex`.
std::optional<WordPattern> RecognizePattern(std::string_view regex);

std::string_view RegexOf(WordPattern pattern);

// Whether, in any context, a word ends between these two
// characters, and no word before depends on what comes after.
bool AlwaysEndsWord(WordPattern pattern, Character before, Character after);

// Ownership: borrows `text`, which must be valid UTF-8.
class WordScanner {
 public:
  WordScanner(WordPattern pattern, std::string_view text)
      : pattern_(pattern), text_(text) {}

  // Where the word that starts at `start`, within the text, ends.
  size_t WordEnd(size_t start) const;

 private:
  struct Step {
    int kind;  // kLetter, kNumber, kWhitespace, or one of the two below.
    size_t next;
  };
  static constexpr int kOther = 0;
  static constexpr int kEndOfText = -1;

  Step StepAt(size_t offset) const;
  size_t RunEnd(size_t offset, int kind) const;
  size_t ContractionBytes(size_t start) const;
  size_t WhitespaceEnd(size_t start) const;
  size_t Gpt2WordEnd(size_t start) const;
  size_t Llama3WordEnd(size_t start) const;

  WordPattern pattern_;
  std::string_view text_;
  std::span<const uint8_t> traits_ = CharacterTraits();
};

}  // namespace lockstep
