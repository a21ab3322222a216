// Python's view of UTF-8 text: a sequence of code points. A byte that is not
// UTF-8 counts as one U+FFFD.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

struct TakenCharacter {
  char32_t code = 0;
  std::string_view bytes;
};

// Removes the first character of `text`, which must not be empty.
TakenCharacter TakeCharacter(std::string_view& text);

size_t CountCharacters(std::string_view text);

bool IsSpace(char32_t code);
bool IsPrintable(char32_t code);

// The characters to strip, or nullopt for white space.
using StripSet = std::optional<std::string_view>;
std::string_view StripLeft(std::string_view text, StripSet set = {});
std::string_view StripRight(std::string_view text, StripSet set = {});
std::string_view Strip(std::string_view text, StripSet set = {});

// As string_view::find, but in linear time whatever the text.
size_t FindText(std::string_view text, std::string_view part);

// Maps one character to one, so unlike in Python "ß" does not become "SS".
enum class LetterCase { kLower, kUpper, kCapitalized, kTitle };
std::string ChangeCase(std::string_view text, LetterCase letter_case);

}  // namespace lockstep
