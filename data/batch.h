#pragma once

#include <cstdint>
#include <vector>

namespace lockstep {

// The target of a token that is not trained.
inline constexpr int32_t kNoTarget = -1;

// Three parallel arrays that hold whole sequences, one after another.
struct SequenceArrays {
  // Cuts one block of 3 · `count` values.
  static SequenceArrays Over(int32_t* memory, int64_t count) {
    return {memory, memory + count, memory + 2 * count};
  }

  SequenceArrays From(int64_t token) const {
    return {tokens + token, targets + token, positions + token};
  }

  int32_t* tokens = nullptr;
  int32_t* targets = nullptr;
  // 0 at the start of each sequence and of each document.
  int32_t* positions = nullptr;
};

// One rank's part of a step.
struct Batch {
  SequenceArrays data;
  int64_t sequences = 0;
  // The rest are over all ranks.
  int64_t trained_tokens = 0;
  int64_t global_sequences = 0;
  // Each sequence's share of trained_tokens. Empty if that is not known.
  std::vector<int64_t> trained_by_sequence;
};

}  // namespace lockstep
