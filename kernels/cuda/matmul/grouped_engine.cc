#include "kernels/cuda/matmul/grouped_engine.h"

#include <array>

#include "kernels/cuda/health.h"
#include "kernels/cuda/matmul/engine.h"
#include "kernels/cuda/matmul/grouped_kernels.h"
#include "kernels/cuda/matmul/hopper_matmul.h"

namespace lockstep::cuda {
namespace {

// These kernels need no more alignment than 16 bytes.
std::string SpellColumns(const Tensor& t) {
  return fmt::format("{}/{}@{}", t.cols, t.stride,
                     std::min(AlignmentOf(t), 16U));
}

std::string SpellRows(const Tensor& t) {
  return t.present() ? fmt::format(" {}[{}]", NameOf(t.dtype), SpellColumns(t))
                     : "";
}

std::string SpellStack(const TensorStack& stack) {
  return fmt::format(" {}x{}[{}/{}x{}]", stack.count, NameOf(stack.first.dtype),
                     stack.first.rows, stack.spacing,
                     SpellColumns(stack.first));
}

std::string SpellKind(const GroupedMatMul& op) {
  return fmt::format("N{}{}{}{}{}{}{}", op.transpose_b ? 'T' : 'N',
                     SpellRows(op.a), SpellStack(op.b), SpellRows(op.out),
                     SpellRows(op.bias), SpellRows(op.aux),
                     EpilogueInWords(op.epilogue, op.activation));
}

std::string SpellKind(const GroupedWeightGradient& op) {
  return "TN" + SpellRows(op.a) + SpellRows(op.b) + SpellStack(op.out);
}

}  // namespace

std::string_view NameOf(GroupedKernel kernel) {
  constexpr std::array kNames = {"plain", "mma", "hopper"};
  return kNames.at(static_cast<size_t>(kernel));
}

std::string GroupedEngine::KindOf(const GroupedOp& op) {
  return std::visit([](const auto& typed) { return SpellKind(typed); }, op);
}

bool GroupedEngine::Supports(GroupedKernel kernel, const GroupedOp& op) {
  if (kernel == GroupedKernel::kHopper) {
    const auto* matmul = std::get_if<GroupedMatMul>(&op);
    return matmul != nullptr && HopperSupports(*matmul);
  }
  return kernel == GroupedKernel::kPlain ||
         std::visit([](const auto& typed) { return MmaSupports(typed); }, op);
}

absl::Status GroupedEngine::RunOn(GroupedKernel kernel, const GroupedOp& op,
                                  const Queue& queue) {
  const auto before_hopper = [&](const auto& typed) {
    return kernel == GroupedKernel::kMma ? RunMma(typed, queue)
                                         : cuda::Run(typed, queue);
  };
  return StatusOf(kernel == GroupedKernel::kHopper
                      ? RunHopper(std::get<GroupedMatMul>(op), queue)
                      : std::visit(before_hopper, op),
                  "A grouped matmul");
}

absl::Status GroupedEngine::Run(const GroupedOp& op, const Queue& queue) {
  if (hook_) RETURN_IF_ERROR(hook_(op));
  const auto chosen = chosen_.find(KindOf(op));
  GroupedKernel kernel = chosen == chosen_.end() ? default_ : chosen->second;
  while (!Supports(kernel, op))
    kernel = static_cast<GroupedKernel>(static_cast<int>(kernel) - 1);
  return RunOn(kernel, op, queue);
}

}  // namespace lockstep::cuda
