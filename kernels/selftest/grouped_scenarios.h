// Scenarios for the ops on experts' groups of rows and stacks of matrices.
#pragma once

#include "kernels/selftest/workbench.h"

namespace lockstep {

struct GroupedShape {
  std::vector<int64_t> group_rows;  // Each expert's.
  int64_t depth;                    // K
  int64_t width;                    // M, or the activation's width.
  int64_t gap_rows = 3;             // Of NaN, after each matrix of a stack.
};

// Both ways round, each plain, and then with a bias or a scale.
Scenario GroupedProducts(DType compute, const GroupedShape& shape);

// Forward, and backward with the activation made again and without. Forward has
// a bias if the activation is clamped, as in gpt-oss.
Scenario GroupedGatedMatMuls(DType compute, Activation activation,
                             const GroupedShape& shape);

// Into FP32 and the compute type, overwriting NaN and accumulating.
Scenario GroupedWeightGradients(DType compute, const GroupedShape& shape);

Scenario SumsOfGroups(DType compute, const std::vector<int64_t>& group_rows,
                      int64_t width);

Scenario StackCopies(DType compute, int64_t count, int64_t rows, int64_t cols);

// From NF4 and from MXFP4. `cols` is a multiple of 64.
Scenario StackExpansions(DType compute, const std::vector<int64_t>& group_rows,
                         int64_t rows, int64_t cols);

}  // namespace lockstep
