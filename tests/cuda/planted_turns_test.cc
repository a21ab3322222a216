// Faults in how the fused Hopper backward pass's blocks take turns.
#include "kernels/cuda/attention/kernels.h"
#include "kernels/selftest/scenarios.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/planted_faults.h"

namespace lockstep {
namespace {

struct PlantedFusedEngine final : cuda::AttentionEngine {
  absl::Status Run(const AttentionForward& op,
                   const cuda::Queue& queue) override {
    return cuda::StatusOf(cuda::RunHopper(op, queue), "Attention");
  }
  absl::Status Run(const AttentionBackward& op,
                   const cuda::Queue& queue) override {
    return cuda::StatusOf(cuda::faulty::RunHopperFused(op, queue), "Attention");
  }
};

// Four tiles of keys, and a block for each, which start in a shuffled order.
absl::Status CheckTurnsWith(cuda::Fault fault) {
  cuda::planted = fault;
  const auto gpu = EmulatedGpu();
  gpu->UseAttention(std::make_unique<PlantedFusedEngine>());
  absl::Status status = CheckScenarios(
      {Attention(DType::kBF16, {1, 400, 1, 1, 8, 0, 0})}, {gpu.get()});
  cuda::planted = cuda::Fault::kNone;
  return status;
}

TEST(PlantedTurns, ADeadlockOrAnAdditionOutOfTurnIsCaught) {
  using enum cuda::Fault;
  EXPECT_OK(CheckTurnsWith(kNone));
  for (const auto& [fault, complaint] :
       {std::pair{kTurnsOutOfOrder, "wait for ever for a count"},
        {kFirstPiecesDealt, "wait for ever for a count"},
        {kTurnPassedEarly, "before its bulk store had ended"}}) {
    EXPECT_TRUE(FailsWith(CheckTurnsWith(fault), {"failed on the GPU"}));
    EXPECT_TRUE(Mentions(harness::LastErrorText(), {complaint}));
  }
  EXPECT_TRUE(FailsWith(CheckTurnsWith(kNoWaitForEarlierTile), {"should be"}));
}

}  // namespace
}  // namespace lockstep
