// Scenarios for the ops of the gated DeltaNet.
#pragma once

#include "kernels/selftest/workbench.h"

namespace lockstep {

struct DeltaRuleCase {
  int64_t sequences, length, key_heads, value_heads, key_size, value_size;
  std::vector<int64_t> starts;  // Of documents, besides each sequence's first.
  // Each token's log_decay is between this and 0.
  double least_log_decay = -0.05;
};
// Both ways.
Scenario DeltaRule(DType compute, const DeltaRuleCase& shape);

// Documents start at each place within `distance` of the edge of some chunk of
// `edge` tokens.
Scenario DeltaRuleAcrossEdge(DType compute, int64_t edge, int64_t distance);

// One sequence goes forward in pieces of these lengths, through a state.
Scenario DeltaRuleInPieces(DType compute, const DeltaRuleCase& shape,
                           const std::vector<int64_t>& lengths);

struct ConvolutionCase {
  int64_t tokens, width, taps, head_size;
  std::vector<int64_t> starts;
};
// Both ways, trained and frozen, and then forward in pieces, through a tail.
Scenario Convolution(DType compute, const ConvolutionCase& shape);

// Both ways, with the parameters in either type.
Scenario GatesOfDeltaRule(DType compute, int64_t tokens, int64_t heads);

// Both ways and of both kinds, with a gate for each value and for each token.
Scenario GatedValues(DType compute, int64_t tokens, int64_t width);

// The delta rule on the kernels that heads of these sizes take.
Scenario DeltaRuleSelfTest(DType compute, int64_t key_size, int64_t value_size);

// Every op of such a layer.
std::vector<Scenario> DeltaNetSelfTest(DType compute, int64_t key_size,
                                       int64_t value_size, int64_t taps);

// Cases of the conformance suite.
std::vector<Scenario> DeltaRuleWithGroupsAndDocuments(DType compute);
std::vector<Scenario> DeltaRuleFromAState(DType compute);
std::vector<Scenario> DeltaNetConvolutionAndGates(DType compute);

}  // namespace lockstep
