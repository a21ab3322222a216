#include "data/jinja/python_string.h"

#include <utf8proc.h>

#include <array>
#include <cstring>

#include "base/text.h"

namespace lockstep {
namespace {

bool IsIn(const TakenCharacter& character, StripSet set) {
  return set ? FindText(*set, character.bytes) != std::string_view::npos
             : IsSpace(character.code);
}

}  // namespace

TakenCharacter TakeCharacter(std::string_view& text) {
  utf8proc_int32_t code = static_cast<uint8_t>(text.front());
  utf8proc_ssize_t size = 1;
  if (code >= 0x80) {
    size = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()),
                            std::ssize(text), &code);
    if (size < 0) {
      size = 1;
      code = 0xFFFD;
    }
  }
  const TakenCharacter first = {static_cast<char32_t>(code),
                                text.substr(0, size)};
  text.remove_prefix(size);
  return first;
}

size_t CountCharacters(std::string_view text) {
  size_t count = 0;
  for (; !text.empty(); ++count) TakeCharacter(text);
  return count;
}

bool IsSpace(char32_t code) {
  if (code < 0x80) {
    return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
  }
  const utf8proc_category_t category =
      utf8proc_category(static_cast<int32_t>(code));
  return code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool IsPrintable(char32_t code) {
  const utf8proc_category_t category =
      utf8proc_category(static_cast<int32_t>(code));
  // Separators and control characters come last in the enumeration.
  return code == ' ' ||
         (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

std::string_view StripLeft(std::string_view text, StripSet set) {
  std::string_view rest = text;
  while (!rest.empty() && IsIn(TakeCharacter(rest), set)) text = rest;
  return text;
}

std::string_view StripRight(std::string_view text, StripSet set) {
  while (!text.empty()) {
    size_t start = text.size() - 1;
    while (start > 0 && (text[start] & 0xC0) == 0x80) --start;
    std::string_view last = text.substr(start);
    if (!IsIn(TakeCharacter(last), set) || !last.empty()) break;
    text = text.substr(0, start);
  }
  return text;
}

std::string_view Strip(std::string_view text, StripSet set) {
  return StripRight(StripLeft(text, set), set);
}

size_t FindText(std::string_view text, std::string_view part) {
  if (part.empty()) return 0;
  if (text.empty()) return std::string_view::npos;
  const void* found =
      memmem(text.data(), text.size(), part.data(), part.size());
  return found == nullptr ? std::string_view::npos
                          : static_cast<const char*>(found) - text.data();
}

std::string ChangeCase(std::string_view text, LetterCase letter_case) {
  std::string out;
  bool starts_word = letter_case != LetterCase::kLower;
  while (!text.empty()) {
    const auto code = static_cast<int32_t>(TakeCharacter(text).code);
    const int32_t lower = utf8proc_tolower(code);
    const int32_t upper = utf8proc_toupper(code);
    AppendCharacter(starts_word ? upper : lower, out);
    starts_word = letter_case == LetterCase::kUpper ||
                  (letter_case == LetterCase::kTitle && lower == upper);
  }
  return out;
}

}  // namespace lockstep
