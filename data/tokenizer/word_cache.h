// Remembers the tokens of recent short words. Private to this folder.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "data/tokenizer/bpe.h"

namespace lockstep {

// Each word has one place, a cache line, and evicts whatever was there.
// Threading: one for each thread.
class WordCache {
 public:
  static constexpr size_t kMaxWordBytes = 24;
  static constexpr size_t kMaxTokens = 7;

  // Two words of one size are equal exactly when their keys are.
  using Key = std::array<uint64_t, 3>;

  struct alignas(64) Entry {
    Key key;
    std::array<int32_t, kMaxTokens> ids;
    std::array<uint8_t, kMaxTokens> ends;
    uint8_t word_bytes;  // 0 while unused.
    uint8_t count;

    bool Holds(const Key& other, size_t size) const {
      return ((key[0] ^ other[0]) | (key[1] ^ other[1]) | (key[2] ^ other[2]) |
              (word_bytes ^ size)) == 0;
    }
    // Does nothing if there are too many symbols.
    void Store(const Key& other, size_t size, std::span<const Symbol> symbols) {
      if (symbols.size() > kMaxTokens) return;
      key = other;
      word_bytes = size;
      count = symbols.size();
      for (size_t i = 0; i < symbols.size(); ++i) {
        ids[i] = symbols[i].id;
        ends[i] = symbols[i].end;
      }
    }
  };

  // Overlapping loads cover a word of 1 to kMaxWordBytes without a loop, and
  // without reading past it.
  static Key KeyOf(std::string_view word) {
    const size_t size = word.size();
    if (size >= 8) {
      return {Load<uint64_t>(word, 0), Load<uint64_t>(word, (size - 8) / 2),
              Load<uint64_t>(word, size - 8)};
    }
    if (size >= 4) {
      return {Load<uint32_t>(word, 0), 0, Load<uint32_t>(word, size - 4)};
    }
    return {Load<uint8_t>(word, 0), Load<uint8_t>(word, size / 2),
            Load<uint8_t>(word, size - 1)};
  }

  Entry& PlaceOf(const Key& key, size_t size) {
    if (entries_.empty()) entries_.resize(1 << kIndexBits);
    const uint64_t hash = (key[0] + size) * 0x9E3779B97F4A7C15 +
                          key[1] * 0xBF58476D1CE4E5B9 +
                          key[2] * 0x94D049BB133111EB;
    return entries_[hash >> (64 - kIndexBits)];
  }

 private:
  static constexpr int kIndexBits = 15;

  template <typename T>
  static uint64_t Load(std::string_view word, size_t offset) {
    T value;
    std::memcpy(&value, word.data() + offset, sizeof(value));
    return value;
  }

  std::vector<Entry> entries_;
};

}  // namespace lockstep
