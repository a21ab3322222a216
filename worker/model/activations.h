// The arena's buffers under the names that the model uses. Each has a row for
// every token of the largest micro-batch; config/memory_plan.cc has the widths.
#pragma once

#include <vector>

#include "kernels/tensor.h"
#include "worker/arena.h"

namespace lockstep {

struct BlockActivations {
  Tensor input;  // The residual stream.
  Tensor attention_input;
  Tensor attention_stats;
  Tensor qkv;
  Tensor normed_qk;  // Only with query and key norms.
  Tensor qk_stats;
  Tensor attended;
  Tensor log_sum_exp;
  Tensor middle;  // The residual stream after attention.
  Tensor mlp_input;
  Tensor mlp_stats;
  Tensor hidden;
  Tensor activated;
};

struct Activations {
  // Blocks share whatever the plan does not give each of them.
  Activations(const Arena& arena, int layers);

  std::vector<BlockActivations> blocks;
  Tensor branch;
  Tensor final_input;
  Tensor final_normed;
  Tensor final_stats;
  Tensor logits;  // For one chunk of the tokens.
  Tensor losses;  // One row.
  Tensor rope_table;

  Tensor d_residual;
  Tensor d_branch;  // d_residual, rounded for the products that read it.
  Tensor d_normed;
  Tensor d_activated;
  Tensor d_attended;
  Tensor d_qkv;
  Tensor attention_workspace;
};

}  // namespace lockstep
