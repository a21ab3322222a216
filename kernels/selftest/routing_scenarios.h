// Scenarios for the ops that take tokens to their experts and back.
#pragma once

#include "kernels/selftest/workbench.h"

namespace lockstep {

struct RoutingShape {
  int64_t tokens, experts, picks;
};

// Both ways, with each option and without.
Scenario Routing(DType compute, const RoutingShape& shape);
// Scores that are equal, infinite or NaN.
Scenario RoutingOfOddScores(DType compute, int64_t experts, int64_t picks);

// Both ways, with the scales' gradient and without.
Scenario PickScaling(DType compute, const RoutingShape& shape);

// Only `used` of the experts are ever picked.
Scenario Sorting(const RoutingShape& shape, int64_t used);

Scenario Combining(DType compute, int64_t tokens, int64_t picks, int64_t width);

// Two layers' tallies, and their loss with and without its gradient. A length
// of 0 stands for a token of padding.
Scenario Balancing(const std::vector<int64_t>& document_lengths,
                   int64_t experts, int64_t picks);

}  // namespace lockstep
