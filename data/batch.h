#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "base/arithmetic.h"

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

// Each padding token is a document of its own, with no target.
inline void WritePadding(int64_t count, const SequenceArrays& out) {
  std::fill_n(out.tokens, count, 0);
  std::fill_n(out.targets, count, kNoTarget);
  std::fill_n(out.positions, count, 0);
}

// On a GPU each shape of batch has a graph and matmuls of its own. So only a
// batch of so few rows has shorter ones, of one of these lengths: 128, 192,
// 256, 384 and so on, up to the full one.
inline constexpr int64_t kMostShortRows = 2;
inline std::vector<int64_t> GpuRowLengths(int64_t full_length) {
  std::vector<int64_t> lengths;
  for (int64_t power = 128; power < full_length; power *= 2) {
    lengths.push_back(power);
    if (power + power / 2 < full_length) lengths.push_back(power + power / 2);
  }
  lengths.push_back(full_length);
  return lengths;
}

// A prompt with its chosen answer, and right after it with its rejected one.
struct PreferencePair {
  Range chosen;  // Among the rank's tokens.
  Range rejected;
  int64_t index = 0;        // Among all ranks' pairs.
  float reference_gap = 0;  // NaN if it is not known.
};

// By a hash of a pair's tokens: the starting model's log-probability of the
// chosen answer, less that of the rejected one.
using ReferenceGaps = std::unordered_map<uint64_t, float>;

// One of a step's sequences, pairs or rollouts, in a row that it may share.
struct SequencePlace {
  Range tokens;       // Among the rank's.
  int64_t index = 0;  // In the global batch.
};

// One rank's part of a step.
struct Batch {
  // What the loss is a mean over.
  int64_t loss_terms() const {
    return pair_hashes.empty() ? trained_tokens : std::ssize(pair_hashes);
  }
  SequenceArrays data;
  int64_t sequences = 0;  // The rows of `data`.
  // The rest are over all ranks.
  int64_t trained_tokens = 0;
  int64_t global_sequences = 0;  // The dataset's, which may be pairs.
  // Each sequence's share of trained_tokens. Empty if that is not known, or if
  // they share rows.
  std::vector<int64_t> trained_by_sequence;
  // Every rank's preference pairs, and this rank's in the order of their
  // tokens.
  std::vector<uint64_t> pair_hashes;
  std::vector<PreferencePair> pairs;
  int64_t chosen_tokens = 0;  // Of trained_tokens, those in chosen answers.
  int64_t input_tokens = 0;   // Trained or not, without padding.
  // Where the dataset's sequences share rows: the rows' length, and for each
  // rank the trained tokens in each of its rows. Otherwise 0 and empty.
  int64_t row_length = 0;
  std::vector<std::vector<int64_t>> trained_by_row;
  std::vector<SequencePlace> places;  // Then also, of this rank's sequences.
  // For a policy: parallel to data.targets, and 0 where there is no target. A
  // step's rollouts may fill several batches, each of which has the whole
  // step's trained_tokens and input_tokens.
  const float* sampler_logprobs = nullptr;
  const float* advantages = nullptr;
  int64_t step_documents = 0;  // Then, the whole step's rollouts.
};

}  // namespace lockstep
