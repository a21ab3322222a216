#include "bench/step/op_cost.h"

#include "kernels/op_check.h"

namespace lockstep {

std::string LabelOf(const Op& op) {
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
