// A matmul as its descriptors state it, and cuBLASLt's rules for those.
#pragma once

#include <cublasLt.h>

#include <cstddef>
#include <cstdint>

#include "tests/harness/lt_descriptors.h"

namespace lockstep::harness {

struct LtProblem {
  LtOperation operation;
  LtLayout a, b, c, d;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;

  bool IsFp8() const;
  bool UsesBias() const;
  bool UsesAux() const;
  // The bias and the auxiliary matrix, as matrices in their own right.
  LtLayout BiasLayout() const;
  LtLayout AuxLayout() const;
};

// Copies the descriptors, and refuses whatever no algorithm would accept.
cublasStatus_t ReadProblem(cublasLtMatmulDesc_t operation,
                           cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                           cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                           LtProblem& problem);

size_t ElementBytes(const LtLayout& layout);

// From the first element to the end of the last, over all batches.
size_t ExtentBytes(const LtLayout& layout);

}  // namespace lockstep::harness
