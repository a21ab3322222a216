// The conformance suite, which the tests and `lockstep selftest` both run.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/selftest/workbench.h"

namespace lockstep {

struct ConformanceCase {
  // Such a case is run on each of a device's attention engines.
  bool is_attention() const { return name.starts_with("Attention"); }

  std::string_view name;
  std::vector<Scenario> (*scenarios)(DType compute);
};

// Every op, at sizes on both sides of each back end's tile and vector edges.
std::vector<ConformanceCase> ConformanceSuite();

}  // namespace lockstep
