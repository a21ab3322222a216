// Scenarios for attention over cached keys and values.
#pragma once

#include "kernels/selftest/workbench.h"

namespace lockstep {

struct DecodeCase {
  int64_t queries, keys, heads, key_heads, head_size;
  int64_t window = 0;
  bool log_sum_exp = false;
};

Scenario Decoding(DType compute, const DecodeCase& shape);

}  // namespace lockstep
