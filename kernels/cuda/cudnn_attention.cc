#include <map>

#include "base/units.h"
#include "kernels/cuda/attention_engine.h"
#include "kernels/cuda/attention_parts.h"
#include "kernels/cuda/cudnn_plan.h"

namespace lockstep::cuda {
namespace {

// It comes out of the plan's allowance for the runtime.
constexpr int64_t kWorkspaceBytes = int64_t{512} << 20;

class CudnnAttention final : public AttentionEngine {
 public:
  CudnnAttention(CudnnHandle handle, Memory workspace)
      : handle_(std::move(handle)), workspace_(std::move(workspace)) {}

  absl::Status Run(const AttentionForward& op, const Queue& queue) override {
    return Execute(op, queue);
  }

  absl::Status Run(const AttentionBackward& op, const Queue& queue) override {
    std::vector<AttentionBackward> parts;
    for (const PartSize size : PartSizesOf(op.forward)) {
      parts = CutIntoParts(op, size);
      ASSIGN_OR_RETURN(const CudnnPlan* plan, PlanFor(parts.front()));
      if (plan->workspace_bytes() <= kWorkspaceBytes) break;
    }
    for (const AttentionBackward& part : parts)
      RETURN_IF_ERROR(Execute(part, queue));
    return absl::OkStatus();
  }

 private:
  static AttentionForward ForwardOf(const AttentionForward& op) { return op; }
  static AttentionForward ForwardOf(const AttentionBackward& op) {
    return op.forward;
  }
  auto Build(const AttentionForward& op) const {
    return CudnnPlan::Forward(op, {handle_.get()});
  }
  auto Build(const AttentionBackward& op) const {
    return CudnnPlan::Backward(op, {handle_.get()});
  }

  template <typename Attention>
  absl::StatusOr<CudnnPlan*> PlanFor(const Attention& op) {
    const AttentionForward forward = ForwardOf(op);
    std::vector<int64_t> key = {static_cast<int64_t>(forward.q.dtype),
                                forward.sequence_length, forward.head_size,
                                forward.window};
    for (const Tensor& t : OperandsOf(op))
      key.insert(key.end(), {t.rows, t.cols, t.stride});
    std::unique_ptr<CudnnPlan>& plan = plans_[key];
    if (plan == nullptr) {
      ASSIGN_OR_RETURN(plan, Build(op));
    }
    return plan.get();
  }

  template <typename Attention>
  absl::Status Execute(const Attention& op, const Queue& queue) {
    ASSIGN_OR_RETURN(CudnnPlan* const plan, PlanFor(op));
    if (plan->workspace_bytes() > kWorkspaceBytes) {
      return FailedPrecondition(
          "cuDNN needs {} of workspace at this sequence length, and has {}",
          FormatBytes(plan->workspace_bytes()), FormatBytes(kWorkspaceBytes));
    }
    return plan->Run(OperandsOf(op), workspace_.get(), queue.stream);
  }

  CudnnHandle handle_;
  Memory workspace_;
  std::map<std::vector<int64_t>, std::unique_ptr<CudnnPlan>> plans_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<AttentionEngine>> CreateCudnnAttention(
    Device& device) {
  RETURN_IF_ERROR(LoadCudnn());
  ASSIGN_OR_RETURN(CudnnHandle handle, CreateCudnnHandle());
  ASSIGN_OR_RETURN(Memory workspace, device.Allocate(kWorkspaceBytes));
  return std::make_unique<CudnnAttention>(std::move(handle),
                                          std::move(workspace));
}

}  // namespace lockstep::cuda
