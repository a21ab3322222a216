// A tokenizer.json, checked and in the form that encoding needs. Private to
// this folder.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "data/tokenizer/added_tokens.h"
#include "data/tokenizer/bpe.h"
#include "data/tokenizer/normalizer.h"
#include "data/tokenizer/splitter.h"
#include "data/tokenizer/word_pattern.h"

namespace lockstep {

class TokenIds {
 public:
  void Reserve(size_t count) { ids_.reserve(count); }
  void Add(const std::string& token, int32_t id) { ids_.emplace(token, id); }
  std::optional<int32_t> Find(std::string_view token) const {
    const auto found = ids_.find(token);
    if (found == ids_.end()) return std::nullopt;
    return found->second;
  }
  size_t size() const { return ids_.size(); }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  std::unordered_map<std::string, int32_t, Hash, std::equal_to<>> ids_;
};

// Which stretches between added tokens get a leading "▁" from Metaspace.
enum class PrependScheme : uint8_t { kNever, kFirst, kAlways };

// The members are in the order in which text meets them.
struct Pipeline {
  AddedTokenMatcher raw_tokens;
  Normalizer normalizer;
  AddedTokenMatcher normalized_tokens;

  // BPE starts from bytes, or else from characters with bytes to fall back on.
  bool byte_level = false;
  // These four are byte-level only. The first and the third are fast paths for
  // what splitters could do. The last cut the bytes' printable spellings.
  bool isolates_digits = false;
  std::vector<Splitter> splitters;
  WordPattern pattern = WordPattern::kNone;
  std::vector<Splitter> spelling_splitters;
  std::optional<PrependScheme> metaspace;  // Never byte-level.

  TokenIds vocab;
  std::array<int32_t, 256> byte_ids{};  // -1 for a byte that is dropped.
  bool prefers_whole_words = false;     // "ignore_merges". Byte-level only.
  MergeTable merges;
  JoinedPairs joined_pairs;  // Never byte-level.

  std::vector<int32_t> prefix;

  std::vector<std::string> decoded;  // The bytes of each id.
  bool decoder_strips_space = false;

  TokenIds added_ids;
  std::vector<bool> is_added;
  // For SafeCut: the normalized tokens without a prepended "▁", and whether any
  // token swallows whitespace.
  AddedTokenMatcher bare_normalized_tokens;
  bool strips_whitespace = false;

  std::string bos_token;
  std::string eos_token;
  std::string fingerprint;

  bool HasSplitters() const {
    return !splitters.empty() || !spelling_splitters.empty();
  }

  // Each byte is a token, so where words end does not matter.
  bool MapsBytesToIds() const {
    return byte_level && merges.empty() && !prefers_whole_words &&
           !HasSplitters();
  }
};

}  // namespace lockstep
