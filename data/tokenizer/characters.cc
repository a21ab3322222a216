#include "data/tokenizer/characters.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "base/text.h"

namespace lockstep {
namespace {

constexpr uint32_t kCharacterRuns[] = {
#include "data/tokenizer/character_runs.inc"
};

struct ByteAlphabet {
  std::array<char32_t, 256> symbol_of_byte{};
  std::array<int16_t, 256 + 68> byte_of_symbol{};  // -1 if there is none.
};

constexpr ByteAlphabet kAlphabet = [] {
  ByteAlphabet alphabet;
  alphabet.byte_of_symbol.fill(-1);
  char32_t spare = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable =
        (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const char32_t symbol = printable ? byte : spare++;
    alphabet.symbol_of_byte[byte] = symbol;
    alphabet.byte_of_symbol[symbol] = static_cast<int16_t>(byte);
  }
  return alphabet;
}();

}  // namespace

std::span<const uint8_t> CharacterTraits() {
  static const std::vector<uint8_t> kTraits = [] {
    std::vector<uint8_t> traits;
    traits.reserve(0x110000);
    uint8_t current = 0;
    for (const uint32_t run : kCharacterRuns) {
      traits.resize(run >> 8, current);
      current = run & 0xFF;
    }
    traits.resize(0x110000, current);
    return traits;
  }();
  return kTraits;
}

Character CharacterBefore(std::string_view text, size_t offset) {
  size_t start = offset - 1;
  while (start > 0 && offset - start < 4 && IsContinuationByte(text[start])) {
    --start;
  }
  const Character character = CharacterAt(text, start);
  return start + character.size == offset ? character : Character{};
}

size_t ValidUtf8Bytes(std::string_view text) {
  size_t offset = 0;
  while (offset < text.size()) {
    if (uint64_t eight = 0; text.size() - offset >= sizeof(eight)) {
      std::memcpy(&eight, &text[offset], sizeof(eight));
      if ((eight & 0x8080808080808080) == 0) {
        offset += sizeof(eight);
        continue;
      }
    }
    const uint32_t size = CharacterAt(text, offset).size;
    if (size == 0) break;
    offset += size;
  }
  return offset;
}

std::string SpellBytes(std::string_view bytes) {
  std::string token;
  for (const char byte : bytes) {
    AppendCharacter(kAlphabet.symbol_of_byte[static_cast<uint8_t>(byte)],
                    token);
  }
  return token;
}

std::string BytesOfSpelling(std::string_view token) {
  std::string bytes;
  for (size_t offset = 0; offset < token.size();) {
    const auto [code, size] = CharacterAt(token, offset);
    if (code >= kAlphabet.byte_of_symbol.size() ||
        kAlphabet.byte_of_symbol[code] < 0) {
      return std::string(token);
    }
    bytes += static_cast<char>(kAlphabet.byte_of_symbol[code]);
    offset += size;
  }
  return bytes;
}

}  // namespace lockstep
