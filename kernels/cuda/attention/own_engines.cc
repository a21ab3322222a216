// The engines that run our own kernels.
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/cuda_device.h"

namespace lockstep::cuda {
namespace {

enum class OwnKernels : uint8_t {
  kFlash,
  kFlashAndWide,
  kHopper,
  kHopperFused
};

class OwnEngine final : public AttentionEngine {
 public:
  explicit OwnEngine(OwnKernels kernels) : kernels_(kernels) {}

  absl::Status Run(const AttentionForward& op, const Queue& queue) override {
    return StatusOf(Dispatch(op, queue), "AttentionForward");
  }

  absl::Status Run(const AttentionBackward& op, const Queue& queue) override {
    const bool fuses =
        kernels_ == OwnKernels::kHopperFused && FlashSupports(op);
    return StatusOf(fuses ? RunHopperFused(op, queue) : Dispatch(op, queue),
                    "AttentionBackward");
  }

  bool WritesFp8() const override { return is_hopper(); }

 private:
  bool is_hopper() const { return kernels_ >= OwnKernels::kHopper; }

  template <typename Attention>
  cudaError_t Dispatch(const Attention& op, const Queue& queue) const {
    if (FlashSupports(op))
      return is_hopper() ? RunHopper(op, queue) : RunFlash(op, queue);
    return kernels_ == OwnKernels::kFlashAndWide && SuitsTensorCores(op)
               ? RunWide(op, queue)
               : RunPlain(op, queue);
  }

  const OwnKernels kernels_;
};

AttentionCandidate CandidateForHopper(const std::string& name,
                                      OwnKernels kernels) {
  return {
      .name = name,
      .takes_every_op = true,
      .create = [kernels](CudaDevice& device, const AttentionNeeds& /*needs*/)
          -> absl::StatusOr<std::unique_ptr<AttentionEngine>> {
        if (device.architecture() == 90)
          return std::make_unique<OwnEngine>(kernels);
        return FailedPrecondition("it needs sm_90, and this GPU is sm_{}",
                                  device.architecture());
      }};
}

class FewBlocksEngine final : public AttentionEngine {
 public:
  explicit FewBlocksEngine(std::unique_ptr<AttentionEngine> engine)
      : engine_(std::move(engine)) {}

  absl::Status Run(const AttentionForward& op, const Queue& queue) override {
    return engine_->Run(op, Narrowed(queue));
  }

  absl::Status Run(const AttentionBackward& op, const Queue& queue) override {
    return engine_->Run(op, Narrowed(queue));
  }

  bool WritesFp8() const override { return engine_->WritesFp8(); }

 private:
  // Only the reserved number varies, since it changes no result.
  Queue Narrowed(Queue queue) {
    constexpr int kMostBlocks = 3;
    blocks_ = blocks_ % kMostBlocks + 1;
    queue.multiprocessors = kMostBlocks;
    queue.reserved_multiprocessors = kMostBlocks - blocks_;
    return queue;
  }

  const std::unique_ptr<AttentionEngine> engine_;
  int blocks_ = 0;
};

}  // namespace

AttentionCandidate OnFewBlocks(const AttentionCandidate& candidate) {
  return {.name = candidate.name + " with 1 to 3 blocks",
          .takes_every_op = candidate.takes_every_op,
          .create = [create = candidate.create](CudaDevice& device,
                                                const AttentionNeeds& needs)
              -> absl::StatusOr<std::unique_ptr<AttentionEngine>> {
            ASSIGN_OR_RETURN(auto engine, create(device, needs));
            return std::make_unique<FewBlocksEngine>(std::move(engine));
          }};
}

std::unique_ptr<AttentionEngine> CreateBuiltinAttention() {
  return std::make_unique<OwnEngine>(OwnKernels::kFlashAndWide);
}

std::unique_ptr<AttentionEngine> CreatePlainWideAttention() {
  return std::make_unique<OwnEngine>(OwnKernels::kFlash);
}

AttentionCandidate HopperAttention() {
  return CandidateForHopper("hopper", OwnKernels::kHopper);
}

AttentionCandidate HopperFusedAttention() {
  AttentionCandidate candidate =
      CandidateForHopper("hopper_fused", OwnKernels::kHopperFused);
  candidate.builds_on = HopperAttention().name;
  return candidate;
}

}  // namespace lockstep::cuda
