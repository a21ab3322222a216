#include "kernels/cuda/attention_engine.h"
#include "kernels/cuda/health.h"

namespace lockstep::cuda {
namespace {

class BuiltinAttention final : public AttentionEngine {
 public:
  absl::Status Run(const AttentionForward& op, const Queue& queue) override {
    return StatusOf(
        FlashSupports(op) ? RunFlash(op, queue) : RunPlain(op, queue),
        "AttentionForward");
  }

  absl::Status Run(const AttentionBackward& op, const Queue& queue) override {
    return StatusOf(
        FlashSupports(op) ? RunFlash(op, queue) : RunPlain(op, queue),
        "AttentionBackward");
  }
};

}  // namespace

std::unique_ptr<AttentionEngine> CreateBuiltinAttention() {
  return std::make_unique<BuiltinAttention>();
}

}  // namespace lockstep::cuda
