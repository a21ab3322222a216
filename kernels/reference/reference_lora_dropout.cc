#include "kernels/host_dropout.h"
#include "kernels/reference/reference_ops.h"

namespace lockstep::reference {
namespace {

// Whether the module that has row `j` of A sees that element of x.
bool SeesElement(const DropoutMasks& masks, int64_t expert, int64_t j,
                 int64_t row, int64_t col) {
  return MaskOf(masks, expert, j / masks.rank, row).Keeps(col);
}

}  // namespace

void Run(const LoraProjection& op) {
  for (int64_t expert = 0; expert < op.a.count; ++expert) {
    const Range rows = GroupRowsOf(op.masks, expert, op.x.rows);
    const Tensor a = op.a[expert];
    ForEachElement(op.u.Rows(rows), [&](int64_t i, int64_t j) {
      const int64_t row = rows.begin + i;
      double sum = 0;
      for (int64_t col = 0; j < a.rows && col < a.cols; ++col) {
        if (SeesElement(op.masks, expert, j, row, col))
          sum += Get(op.x, row, col) * Get(a, j, col);
      }
      Set(op.u, row, j, op.scale * sum);
    });
  }
}

void Run(const LoraWeightGradient& op) {
  for (int64_t expert = 0; expert < op.d_a.count; ++expert) {
    const Range rows = GroupRowsOf(op.masks, expert, op.x.rows);
    const Tensor d_a = op.d_a[expert];
    ForEachElement(d_a, [&](int64_t j, int64_t col) {
      double sum = op.accumulate ? Get(d_a, j, col) : 0;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        if (SeesElement(op.masks, expert, j, row, col))
          sum += Get(op.d_u, row, j) * Get(op.x, row, col);
      }
      Set(d_a, j, col, sum);
    });
  }
}

void Run(const LoraInputGradient& op) {
  for (int64_t expert = 0; expert < op.a.count; ++expert) {
    const Range rows = GroupRowsOf(op.masks, expert, op.d_x.rows);
    const Tensor a = op.a[expert];
    ForEachElement(op.d_x.Rows(rows), [&](int64_t i, int64_t col) {
      const int64_t row = rows.begin + i;
      double sum = 0;
      for (int64_t j = 0; j < a.rows; ++j) {
        if (SeesElement(op.masks, expert, j, row, col))
          sum += Get(op.d_u, row, j) * Get(a, j, col);
      }
      Add(op.d_x, row, col, sum);
    });
  }
}

}  // namespace lockstep::reference
