// Byte-pair encoding of one word.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace lockstep {

struct Merge {
  int32_t left = -1;
  int32_t right = -1;
  int32_t merged = -1;
  uint32_t rank = 0;  // The lowest merges first.
};

// An open-addressed hash table from a pair of ids to its merge.
class MergeTable {
 public:
  explicit MergeTable(size_t capacity = 0);

  // Replaces any merge of the same pair. At most `capacity` calls.
  void Add(const Merge& merge);
  // Null if the pair does not merge.
  const Merge* Find(int32_t left, int32_t right) const;
  bool empty() const { return empty_; }

 private:
  size_t SlotOf(int32_t left, int32_t right) const;

  std::vector<Merge> slots_;
  bool empty_ = true;
};

// The pairs of characters that some merge joins. No token spans any other pair,
// so text can be cut there. Now and then it reports a pair that was not added,
// which only costs a cut.
class JoinedPairs {
 public:
  void Add(char32_t left, char32_t right) { bits_[Bit(left, right)] = true; }
  bool MayJoin(char32_t left, char32_t right) const {
    return bits_[Bit(left, right)];
  }

 private:
  static constexpr int kHashBits = 20;

  static size_t Bit(char32_t left, char32_t right) {
    return (uint64_t{left} << 21 | right) * 0x9E3779B97F4A7C15 >>
           (64 - kHashBits);
  }

  std::vector<bool> bits_ = std::vector<bool>(1 << kHashBits);
};

struct Symbol {
  int32_t id;
  uint32_t end;  // The offset just past it in its word.
};

// Scratch space for merging. Threading: one for each thread.
class WordMerger {
 public:
  // Merges the lowest-ranked pair, the leftmost on a tie, until none is left.
  // Takes O(n log n) time.
  void Apply(const MergeTable& merges, std::vector<Symbol>& symbols);

 private:
  struct Link {
    int32_t previous;
    int32_t next;
    const Merge* merge;  // With the next symbol.
  };

  std::vector<Link> links_;
  std::vector<uint64_t> heap_;  // Rank, then position.
};

}  // namespace lockstep
