// How every back end cuts the delta rule into passes of a few thousand tokens,
// so that its workspace hardly grows with the batch. A pass is several whole
// sequences, or a span of one.
#pragma once

#include <vector>

#include "kernels/ops/linear_attention.h"

namespace lockstep {

inline constexpr int kDeltaChunk = 64;  // Tokens; each sequence has its own.
inline constexpr int64_t kDeltaPassTokens = 8192;
// What the Tensor Core kernels keep of each chunk and value head in either
// direction: two square BF16 matrices and five vectors, counted in floats.
inline constexpr int64_t kDeltaChunkFloats =
    int64_t{kDeltaChunk} * (kDeltaChunk + 5);

struct DeltaPass {
  enum class Goal : uint8_t { kResults, kFinalState, kGradients };

  int64_t length() const { return tokens.size() / sequences; }
  int64_t chunks() const { return CeilDiv(length(), kDeltaChunk); }

  Goal goal = Goal::kResults;
  Range tokens;
  int64_t sequences = 1;
  // Each is [H·dk, dv], or null for zeros or where it is not wanted. Either
  // pair may be the same memory. `state` is not to be read if the first token
  // starts a document.
  const float* state = nullptr;
  float* final_state = nullptr;
  const float* d_final_state = nullptr;
  float* d_state = nullptr;
  float* scratch = nullptr;  // The rest of the workspace.
};

// In the order in which they must run.
std::vector<DeltaPass> PassesOf(const DeltaRuleForward& op);
std::vector<DeltaPass> PassesOf(const DeltaRuleBackward& op);

}  // namespace lockstep
