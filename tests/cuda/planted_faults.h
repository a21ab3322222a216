// Faults that a test can switch on in the production code. The build plants
// most in a copy of some kernels, and the rest between us and NVIDIA's
// libraries.
#pragma once

#include <cstdint>

#include "kernels/cuda/matmul/hopper_matmul.h"

namespace lockstep::cuda {

enum class Fault : uint8_t {
  kNone,
  kDroppedBarrier,
  kIndexOffByOne,
  kUnmaskedKey,
  kUnmaskedKeyInBackward,
  kQueriesEndEarly,
  kNoWaitForTile,
  kNoWaitForSlot,
  kSlotReleasedEarly,
  kWrongSwizzle,
  kSumsReadEarly,
  kNoWaitForTurn,
  kTurnsOutOfOrder,
  kFirstPiecesDealt,
  kNoWaitForEarlierTile,  // With the first pieces dealt, so that it matters.
  kTurnPassedEarly,
  kColumnPastTheEdge,
  kLastStepDropped,
  kGroupEndsEarly,
  kGroupEndsLate,
  kEmptyGroupMissed,
  kGapBetweenExpertsRead,
  kStateNotReset,
  kStateResetLate,
  kGradientNotReset,
  kMissingEventWait,
  kWrongLeadingDimension,
  kFrozenScalar,
};

inline Fault planted = Fault::kNone;

inline bool Planted(Fault fault) { return planted == fault; }

// That copy.
namespace faulty {

cudaError_t RunFlash(const AttentionForward& op, const Queue& queue,
                     const int32_t* done_tokens);
cudaError_t RunFlash(const AttentionBackward& op, const Queue& queue,
                     const int32_t* done_tokens);
cudaError_t RunHopper(const AttentionForward& op, const Queue& queue);
cudaError_t RunHopper(const AttentionBackward& op, const Queue& queue);
cudaError_t RunHopperFused(const AttentionBackward& op, const Queue& queue);
cudaError_t RunHopper(const MatMul& op, const Queue& queue);
cudaError_t RunHopper(const GroupedMatMul& op, const Queue& queue);
cudaError_t RunMma(const GroupedMatMul& op, const Queue& queue);
cudaError_t RunMma(const GroupedWeightGradient& op, const Queue& queue);
cudaError_t RunInChunks(const DeltaRuleForward& op, const Queue& queue);
cudaError_t RunInChunks(const DeltaRuleBackward& op, const Queue& queue);
cudaError_t Run(const SortPicks& op, const Queue& queue);
cudaError_t Run(const GroupedAddRows& op, const Queue& queue);
cudaError_t Run(const DequantizeStack& op, const Queue& queue);

}  // namespace faulty

}  // namespace lockstep::cuda
