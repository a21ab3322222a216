#include "data/tokenizer/added_tokens.h"

#include <algorithm>

#include "data/tokenizer/characters.h"

namespace lockstep {
namespace {

bool IsWhitespace(Character character) {
  return (CharacterTraits()[character.code] & kWhitespace) != 0;
}

}  // namespace

uint32_t AddedTokenMatcher::Child(uint32_t parent, char byte) const {
  if (parent == 0) return roots_[static_cast<uint8_t>(byte)];
  uint32_t child = nodes_[parent].first_child;
  while (child != 0 && nodes_[child].byte != byte) {
    child = nodes_[child].next_sibling;
  }
  return child;
}

bool AddedTokenMatcher::Add(std::string_view text, const AddedToken& token) {
  uint32_t node = 0;
  for (const char byte : text) {
    uint32_t child = Child(node, byte);
    if (child == 0) {
      child = nodes_.size();
      nodes_.push_back({.byte = byte});
      if (node == 0) {
        roots_[static_cast<uint8_t>(byte)] = child;
        first_bytes_ += byte;
      } else {
        nodes_[child].next_sibling = nodes_[node].first_child;
        nodes_[node].first_child = child;
      }
    }
    node = child;
  }
  if (nodes_[node].id >= 0) return false;
  nodes_[node].id = token.id;
  nodes_[node].strips_left = token.strips_left;
  nodes_[node].strips_right = token.strips_right;
  longest_bytes_ = std::max(longest_bytes_, text.size());
  return true;
}

AddedTokenMatcher::Walk AddedTokenMatcher::WalkFrom(std::string_view text,
                                                    size_t start) const {
  Walk walk;
  uint32_t node = 0;
  for (size_t offset = start; offset < text.size(); ++offset) {
    node = Child(node, text[offset]);
    if (node == 0) return walk;
    if (nodes_[node].id >= 0) walk = {&nodes_[node], offset + 1};
  }
  walk.ran_out = true;
  return walk;
}

std::optional<AddedTokenMatcher::Match> AddedTokenMatcher::Find(
    std::string_view text, size_t from) const {
  if (first_bytes_.empty()) return std::nullopt;
  for (size_t begin = from; begin < text.size(); ++begin) {
    if (first_bytes_.size() == 1) {  // The usual case, and memchr is quicker.
      begin = text.find(first_bytes_[0], begin);
      if (begin == std::string_view::npos) break;
    } else if (Child(0, text[begin]) == 0) {
      continue;
    }
    auto [token, end, ran_out] = WalkFrom(text, begin);
    if (token == nullptr) continue;
    while (token->strips_left && begin > from &&
           IsWhitespace(CharacterBefore(text, begin))) {
      begin -= CharacterBefore(text, begin).size;
    }
    while (token->strips_right && end < text.size() &&
           IsWhitespace(CharacterAt(text, end))) {
      end += CharacterAt(text, end).size;
    }
    return Match{begin, end, token->id};
  }
  return std::nullopt;
}

bool AddedTokenMatcher::MayTouch(std::string_view text, size_t offset) const {
  for (size_t start = offset - std::min(offset, longest_bytes_);
       start <= offset; ++start) {
    const Walk walk = WalkFrom(text, start);
    if (walk.ran_out || (walk.longest != nullptr && walk.end >= offset)) {
      return true;
    }
  }
  return false;
}

}  // namespace lockstep
