#pragma once

#include "model/layers/linear.h"
#include "model/layers/norm.h"

namespace lockstep {

struct AttentionLayer {
  std::vector<const LinearLayer*> linear_layers() const { return {&qkv, &out}; }

  AttentionSpec spec;
  LinearLayer qkv;
  NormLayer q_norm;
  NormLayer k_norm;
  const Parameter* sinks = nullptr;
  LinearLayer out;
  // The columns of `projected` that hold any gates, queries, keys and values.
  // The last two may be the same, and a borrower's are empty.
  Range gate, q, k, v;

  BufferId input;
  BufferId projected;
  BufferId normed_qk;  // Only with their norms. It has no gates' columns.
  BufferId attended;
  BufferId gated;  // What `out` reads: without gates, that same buffer.
  BufferId log_sum_exp;
  BufferId d_attended;
  BufferId d_projected;
  BufferId workspace;

  // Only with a norm on values.
  BufferId normed_v;
  BufferId v_stats;
  BufferId zero_weight;
  // Shared keys and then values, and the sum of their borrowers' gradients.
  BufferId lent;
  BufferId d_lent;
  // The gradient of those keys and values that `d_projected` has no place for.
  BufferId d_unprojected;
};

AttentionLayer Declare(const AttentionSpec& spec, Declarer& declarer);

}  // namespace lockstep
