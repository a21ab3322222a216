#include "bench/step/op_cost.h"

#include "kernels/op_check.h"

namespace lockstep {

std::string LabelOf(const Op& op) {
  const auto of_groups = [](const auto& grouped) {
    return "Grouped" + LabelOf(grouped.ForGroup(0, {0, grouped.a.rows}));
  };
  if (const auto* grouped = std::get_if<GroupedMatMul>(&op))
    return of_groups(*grouped);
  if (const auto* gradient = std::get_if<GroupedWeightGradient>(&op))
    return of_groups(*gradient);
  const auto* matmul = std::get_if<MatMul>(&op);
  if (matmul == nullptr) return std::string(NameOf(op));
  return fmt::format("MatMul{} {}{} {} x {} x {}",
                     IsFp8(matmul->a.dtype)  ? " FP8"
                     : matmul->aux.present() ? "+"
                                             : "",
                     matmul->transpose_a ? 'T' : 'N',
                     matmul->transpose_b ? 'T' : 'N', matmul->out.rows,
                     matmul->out.cols, matmul->a.size() / matmul->out.rows);
}

}  // namespace lockstep
