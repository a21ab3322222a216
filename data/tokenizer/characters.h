// UTF-8, and what the `tokenizers` library believes about each character.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// SentencePiece's stand-in for a space.
inline constexpr std::string_view kSpaceMark = "▁";
inline constexpr char32_t kSpaceMarkCode = U'▁';

enum CharacterTrait : uint8_t {
  kLetter = 1,        // \p{L}
  kNumber = 2,        // \p{N}
  kWhitespace = 4,    // \s
  kDigit = 8,         // What the Digits step isolates: a newer \p{N}.
  kNfcUnstable = 16,  // NFC may replace it, move it or join it to the last.
  kMark = 32,         // \p{M}
};

// The traits of each code point. They come from a table of our own, so ids do
// not depend on which version of Unicode a machine's libraries know.
std::span<const uint8_t> CharacterTraits();

struct Character {
  char32_t code = 0;
  uint32_t size = 0;  // In bytes. 0 if there is no valid character.
};

constexpr bool IsContinuationByte(char byte) { return (byte & 0xC0) == 0x80; }

// `offset` must be within `text`.
inline Character CharacterAt(std::string_view text, size_t offset) {
  const auto lead = static_cast<uint8_t>(text[offset]);
  if (lead < 0x80) return {lead, 1};
  const uint32_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  if (lead < 0xC2 || lead > 0xF4 || size > text.size() - offset) return {};
  char32_t code = lead & (0x7F >> size);
  for (uint32_t i = 1; i < size; ++i) {
    if (!IsContinuationByte(text[offset + i])) return {};
    code = code << 6 | (text[offset + i] & 0x3F);
  }
  const bool overlong = code < (size == 4 ? 0x10000 : size == 3 ? 0x800 : 0);
  const bool surrogate = code >= 0xD800 && code < 0xE000;
  if (overlong || surrogate || code > 0x10FFFF) return {};
  return {code, size};
}

// The character that ends at `offset`, which must be positive.
Character CharacterBefore(std::string_view text, size_t offset);

// The length of the longest prefix that is valid UTF-8.
size_t ValidUtf8Bytes(std::string_view text);

// Byte-level vocabularies spell each byte as one printable character.
std::string SpellBytes(std::string_view bytes);
// The inverse. A token that is not such a spelling stands for itself.
std::string BytesOfSpelling(std::string_view token);

}  // namespace lockstep
