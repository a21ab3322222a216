// Finding added tokens, such as <|endoftext|>, in text.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

struct AddedToken {
  std::string content;
  int32_t id = 0;
  bool strips_left = false;  // Swallows the whitespace before it.
  bool strips_right = false;
  bool normalized = false;  // Is looked for after the normalizer has run.
};

// Threading: const calls may run at once.
class AddedTokenMatcher {
 public:
  struct Match {
    size_t begin;
    size_t end;
    int32_t id;
  };

  // Looks for `token` under the spelling `text`, which is not empty. Returns
  // false if another token has that spelling.
  bool Add(std::string_view text, const AddedToken& token);

  // The leftmost and then longest match at or after `from`, with the whitespace
  // it swallows. `text` must be valid UTF-8.
  std::optional<Match> Find(std::string_view text, size_t from) const;

  // Whether a token starts at, ends at or spans `offset`, or could if `text`
  // went on.
  bool MayTouch(std::string_view text, size_t offset) const;

  size_t longest_bytes() const { return longest_bytes_; }

 private:
  // A trie whose nodes list their children. Index 0 means none.
  struct Node {
    char byte = 0;
    uint32_t first_child = 0;
    uint32_t next_sibling = 0;
    int32_t id = -1;
    bool strips_left = false;
    bool strips_right = false;
  };
  struct Walk {
    const Node* longest = nullptr;
    size_t end = 0;
    bool ran_out = false;  // The text ended while a token could still match.
  };

  uint32_t Child(uint32_t parent, char byte) const;
  Walk WalkFrom(std::string_view text, size_t start) const;

  std::array<uint32_t, 256> roots_{};
  std::vector<Node> nodes_{1};
  std::string first_bytes_;
  size_t longest_bytes_ = 0;
};

}  // namespace lockstep
