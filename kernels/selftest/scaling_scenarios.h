// Scenarios for capped logits, and for a factor that lives on the device.
#pragma once

#include "kernels/selftest/workbench.h"

namespace lockstep {

// CrossEntropy with and without its gradient. The logits range from where the
// cap changes nothing to where it leaves no slope.
Scenario CappedLogits(DType compute, int64_t tokens, int64_t vocab_size);

// With a cap on the student, on the teacher and on both.
Scenario CappedDistillation(DType compute, int64_t tokens, int64_t vocab_size);

// Convert's `factor`: in place in both types, and with a scale and an addend.
Scenario StoredFactor(DType compute, int64_t rows, int64_t cols);

}  // namespace lockstep
