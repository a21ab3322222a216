// LoRA's matmuls by A, where dropout hides some of x. kernels/ops.h has the
// notation. A masked x is never stored: each op computes the masks as it goes,
// as kernels/dropout_mask.h says.
//
// A layer fuses M modules, each with its own mask and r rows of A. For experts,
// x has R rows in groups as in kernels/ops/experts.h, and each expert has its
// own masks and matrices. Otherwise R = N, and each stack is one matrix.
#pragma once

#include <cstdint>

#include "kernels/tensor.h"

namespace lockstep {

struct DropoutMasks {
  // A module's rows of A, and columns of u.
  Range RanksOf(int64_t module) const {
    return Range{0, rank}.Shifted(module * rank);
  }
  int64_t ranks() const { return modules * rank; }

  Tensor keys;    // [N] I32: random bits for each token
  Tensor tokens;  // [R] I32: each row's token; for experts
  Tensor ends;    // [E] I32; for experts
  uint64_t layer_seed = 0;
  int64_t modules = 1;
  int64_t rank = 0;
  float rate = 0;  // The chance that an element is dropped.
};

// u = scale · (mask ∘ x)·Aᵀ, by module. Columns past the last module's get 0.
struct LoraProjection {
  DropoutMasks masks;
  Tensor x;       // [R, C] compute
  TensorStack a;  // E of [M·r, C] compute
  Tensor u;       // [R, at least M·r] compute
  float scale = 1;
};

// d_a = d_uᵀ·(mask ∘ x), by module, or d_a += that.
struct LoraWeightGradient {
  DropoutMasks masks;
  Tensor x;
  Tensor d_u;       // [R, M·r] compute
  TensorStack d_a;  // E of [M·r, C] compute or FP32
  bool accumulate = false;
};

// d_x += the sum over modules of mask ∘ (d_u·A), rounded once.
struct LoraInputGradient {
  DropoutMasks masks;
  Tensor d_u;
  TensorStack a;
  Tensor d_x;  // [R, C] compute
};

}  // namespace lockstep
