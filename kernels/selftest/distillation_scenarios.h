// Scenarios for distillation's loss.
#pragma once

#include "kernels/selftest/workbench.h"

namespace lockstep {

struct DistillationCase {
  int64_t tokens = 0;
  int64_t vocab_size = 0;
  int64_t teacher_vocab_size = 0;
  float temperature = 1;
  bool reverse = false;
  bool gradient = true;
};

// The two models' logits lie far apart, and some targets are ignored.
Scenario Distillation(DType compute, const DistillationCase& test);

// Both divergences at several temperatures, with either vocabulary the larger.
std::vector<Scenario> DistillationBothWaysAcrossVocabularies(DType compute);

}  // namespace lockstep
