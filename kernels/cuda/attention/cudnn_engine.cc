#include "kernels/cuda/attention/cudnn_engine.h"

#include <bit>
#include <map>

#include "base/units.h"
#include "kernels/cuda/attention/cudnn_parts.h"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/health.h"

namespace lockstep::cuda {
namespace {

static_assert(sizeof(DocumentTable) <= kScratchBytes);

// Empty slots cost time and workspace, so there are only half as many again as
// a typical micro-batch fills.
int SlotsFor(int64_t documents) {
  return static_cast<int>(std::min<int64_t>(
      RoundUp(documents + documents / 2, 8), DocumentTable::kMostSlots));
}

class CudnnEngine final : public AttentionEngine {
 public:
  CudnnEngine(std::unique_ptr<CudnnPlanner> planner, Device& device,
              const AttentionNeeds& needs)
      : planner_(std::move(planner)),
        device_(device),
        slots_(SlotsFor(needs.packed_documents)),
        spare_bytes_(needs.spare_bytes) {}

  absl::Status Run(const AttentionForward& op, const Queue& queue) override {
    return slots_ > 0 ? RunPacked(op, queue) : Execute(op, nullptr, queue);
  }

  absl::Status Run(const AttentionBackward& op, const Queue& queue) override {
    if (slots_ > 0) return RunPacked(op, queue);
    // A fixed size, so that free memory does not decide how sums are cut.
    constexpr int64_t kPartWorkspaceBytes = int64_t{512} << 20;
    std::vector<AttentionBackward> parts;
    for (const PartSize size : PartSizesOf(op.forward)) {
      parts = CutIntoParts(op, size);
      ASSIGN_OR_RETURN(const CudnnPlan* plan, PlanFor(parts.front()));
      if (plan->workspace_bytes() <= kPartWorkspaceBytes) break;
    }
    for (const AttentionBackward& part : parts)
      RETURN_IF_ERROR(Execute(part, nullptr, queue));
    return absl::OkStatus();
  }

 private:
  static AttentionForward ForwardOf(const AttentionForward& op) { return op; }
  static AttentionForward ForwardOf(const AttentionBackward& op) {
    return op.forward;
  }

  // Our flash kernels take whatever documents found no slot, and otherwise end
  // at once.
  template <typename Attention>
  absl::Status RunPacked(const Attention& op, const Queue& queue) {
    if (!FlashSupports(op))
      return FailedPrecondition("packed documents need aligned 16-bit heads");
    std::array<int64_t, DocumentTable::kMostMatrices> strides{};
    std::ranges::transform(OperandsOf(op), strides.begin(), &Tensor::stride);
    auto* table = reinterpret_cast<DocumentTable*>(queue.scratch);
    RETURN_IF_ERROR(StatusOf(FillDocumentTable(ForwardOf(op).positions, slots_,
                                               strides, table, queue),
                             "Listing documents"));
    RETURN_IF_ERROR(Execute(op, table, queue));
    RETURN_IF_ERROR(StatusOf(RunLoneTokens(op, queue), "Attention"));
    return StatusOf(RunFlash(op, queue, &table->done_tokens), "Attention");
  }

  template <typename Attention>
  absl::StatusOr<CudnnPlan*> PlanFor(const Attention& op) {
    const AttentionForward forward = ForwardOf(op);
    std::vector<int64_t> key = {static_cast<int64_t>(forward.q.dtype),
                                forward.sequence_length, forward.head_size,
                                forward.window,
                                std::bit_cast<int32_t>(forward.scale)};
    for (const Tensor& t : OperandsOf(op))
      key.insert(key.end(), {t.rows, t.cols, t.stride});
    std::unique_ptr<CudnnPlan>& plan = plans_[key];
    if (plan == nullptr) {
      ASSIGN_OR_RETURN(plan, planner_->Plan(op, slots_));
    }
    return plan.get();
  }

  template <typename Attention>
  absl::Status Execute(const Attention& op, DocumentTable* table,
                       const Queue& queue) {
    ASSIGN_OR_RETURN(CudnnPlan* const plan, PlanFor(op));
    RETURN_IF_ERROR(GrowWorkspace(plan->workspace_bytes()));
    return plan->Run(OperandsOf(op), table, workspaces_.back().get(),
                     queue.stream);
  }

  // The trial's shape is the job's largest, so this is rare after it.
  absl::Status GrowWorkspace(int64_t bytes) {
    if (bytes <= workspace_bytes_) return absl::OkStatus();
    if (bytes > spare_bytes_) {
      return FailedPrecondition(
          "cuDNN needs {} of workspace, and the job leaves {}",
          FormatBytes(bytes), FormatBytes(spare_bytes_));
    }
    ASSIGN_OR_RETURN(Memory memory, device_.Allocate(bytes));
    workspaces_.push_back(std::move(memory));
    workspace_bytes_ = bytes;
    spare_bytes_ -= bytes;
    return absl::OkStatus();
  }

  const std::unique_ptr<CudnnPlanner> planner_;
  Device& device_;
  const int slots_;  // 0 for dense plans.
  int64_t spare_bytes_;
  // The last is the largest. A graph may still use an earlier one.
  std::vector<Memory> workspaces_;
  int64_t workspace_bytes_ = -1;
  std::map<std::vector<int64_t>, std::unique_ptr<CudnnPlan>> plans_;
};

}  // namespace

std::unique_ptr<AttentionEngine> CreateCudnnEngine(
    std::unique_ptr<CudnnPlanner> planner, Device& device,
    const AttentionNeeds& needs) {
  return std::make_unique<CudnnEngine>(std::move(planner), device, needs);
}

}  // namespace lockstep::cuda
