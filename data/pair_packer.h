#pragma once

#include <span>
#include <vector>

#include "data/batch.h"
#include "data/token_file.h"

namespace lockstep {

// Makes one rank's batch from a step's preference pairs. Each of its own goes
// whole into the first row that has room. Ownership: borrows the gaps.
class PairPacker {
 public:
  PairPacker(int64_t row_length, const ReferenceGaps& gaps)
      : row_length_(row_length), gaps_(gaps) {}

  // `stored` is the pair's own row, with its padding.
  void Add(std::span<const MarkedToken> stored, bool is_own);
  Batch Finish(const SequenceArrays& out);

 private:
  const int64_t row_length_;
  const ReferenceGaps& gaps_;
  std::vector<std::vector<MarkedToken>> rows_;
  Batch batch_;
};

}  // namespace lockstep
