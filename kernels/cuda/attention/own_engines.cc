// The engines that run our own kernels.
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/cuda_device.h"

namespace lockstep::cuda {
namespace {

class OwnEngine final : public AttentionEngine {
 public:
  explicit OwnEngine(bool hopper) : hopper_(hopper) {}

  absl::Status Run(const AttentionForward& op, const Queue& queue) override {
    return StatusOf(Dispatch(op, queue), "AttentionForward");
  }

  absl::Status Run(const AttentionBackward& op, const Queue& queue) override {
    return StatusOf(Dispatch(op, queue), "AttentionBackward");
  }

  bool WritesFp8() const override { return hopper_; }

 private:
  template <typename Attention>
  cudaError_t Dispatch(const Attention& op, const Queue& queue) const {
    if (!FlashSupports(op)) return RunPlain(op, queue);
    return hopper_ ? RunHopper(op, queue) : RunFlash(op, queue);
  }

  const bool hopper_;
};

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
  return std::make_unique<OwnEngine>(/*hopper=*/false);
}

AttentionCandidate HopperAttention() {
  return {.name = "hopper",
          .takes_every_op = true,
          .create = [](CudaDevice& device, const AttentionNeeds& /*needs*/)
              -> absl::StatusOr<std::unique_ptr<AttentionEngine>> {
            if (device.architecture() == 90)
              return std::make_unique<OwnEngine>(/*hopper=*/true);
            return FailedPrecondition("it needs sm_90, and this GPU is sm_{}",
                                      device.architecture());
          }};
}

}  // namespace lockstep::cuda
