#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

class CudaDevice;

// One implementation of attention. Backward must follow a forward of the same
// engine, which may lay out `log_sum_exp` in its own way.
class AttentionEngine {
 public:
  virtual ~AttentionEngine() = default;

  virtual absl::Status Run(const AttentionForward& op, const Queue& queue) = 0;
  virtual absl::Status Run(const AttentionBackward& op, const Queue& queue) = 0;

  // Whether it writes the FP8 output of an op that FlashSupports. It is given
  // no other op that has one.
  virtual bool WritesFp8() const { return false; }

  // Says that the shapes that it has run so far were checked, and that no
  // others will be. Call it before a graph captures the engine's work.
  virtual void EndTrial() {}
};

// Our kernels for every GPU, which take every op.
inline constexpr const char* kBuiltinAttention = "builtin";
std::unique_ptr<AttentionEngine> CreateBuiltinAttention();
// The same, except that heads over kMostFlashHeadSize run without Tensor Cores,
// as they do on every candidate.
inline constexpr const char* kPlainAttention = "plain";
std::unique_ptr<AttentionEngine> CreatePlainWideAttention();

// What an engine is told of a job.
struct AttentionNeeds {
  // How many documents of several tokens a typical micro-batch has; 0 if every
  // sequence is one document.
  int64_t packed_documents = 0;
  // The GPU memory that it may take.
  int64_t spare_bytes = 0;
};

// An engine that may be faster than the built-in one.
struct AttentionCandidate {
  std::string name;  // As tuning.attention and output folders spell it.
  // Whether it takes every op with the built-in engine's layouts, so that the
  // conformance suite can run on it.
  bool takes_every_op = false;
  // The error says why this GPU or build cannot have it. The engine borrows the
  // device.
  std::function<absl::StatusOr<std::unique_ptr<AttentionEngine>>(
      CudaDevice&, const AttentionNeeds&)>
      create;
  // A candidate whose kernels it runs too, and so is left out with, if any.
  std::string builds_on;
};

// The same engine, held to 1, 2 and 3 blocks in turn. A self-test has few
// pieces of work, so on a whole GPU no persistent block would take a second.
AttentionCandidate OnFewBlocks(const AttentionCandidate& candidate);

AttentionCandidate HopperAttention();
AttentionCandidate HopperFusedAttention();
AttentionCandidate CudnnAttention();
inline std::vector<AttentionCandidate> AttentionCandidates() {
  return {HopperAttention(), HopperFusedAttention(), CudnnAttention()};
}

// Those that `lockstep selftest` tries, besides the built-in one.
inline std::vector<AttentionCandidate> SelfTestedAttentionCandidates() {
  std::vector<AttentionCandidate> candidates;
  for (const AttentionCandidate& candidate : AttentionCandidates()) {
    if (candidate.takes_every_op)
      candidates.insert(candidates.end(), {candidate, OnFewBlocks(candidate)});
  }
  return candidates;
}

}  // namespace lockstep::cuda
