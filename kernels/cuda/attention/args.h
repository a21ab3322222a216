// What all our attention kernels are given. They tile the N tokens with no
// regard to sequences, since the positions alone say who sees whom.
#pragma once

#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/launch.h"

namespace lockstep::cuda {

template <typename T>
struct AttentionArgs {
  static AttentionArgs Of(const AttentionForward& op) {
    return {.q = Matrix<T>::Of(op.q),
            .k = Matrix<T>::Of(op.k),
            .v = Matrix<T>::Of(op.v),
            .out = Matrix<T>::Of(op.out),
            .log_sum_exp = Matrix<float>::Of(op.log_sum_exp),
            .positions = op.positions.As<int32_t>(),
            .tokens = static_cast<int>(op.q.rows),
            .head_size = static_cast<int>(op.head_size),
            .group = static_cast<int>(op.q.cols / op.k.cols),
            .reach = ReachOf(op),
            .scale = op.scale};
  }

  // A query past the end sees only itself.
  __device__ int FirstKey(int query) const {
    return query < tokens ? FirstKeyOf(query, Load(positions + query), reach)
                          : query;
  }

  // Whether the tile that starts at `first` was left to another engine.
  __device__ bool IsDone(int first) const {
    return done_tokens != nullptr && first < Load(done_tokens);
  }

  Matrix<T> q, k, v, out;
  Matrix<float> log_sum_exp;
  const int32_t* positions;
  int tokens;
  int head_size;
  int group;  // Query heads for each key head.
  int reach;
  float scale;
  const int32_t* done_tokens;  // See RunFlash.
};

// Except in RunHopperFused, backward is two kernels, so that no sum is shared
// between blocks: one owns queries and finds d_q, and the next owns keys and
// finds d_k and d_v. That takes seven matmuls where atomics would take five.
template <typename T>
struct AttentionGradientArgs : AttentionArgs<T> {
  static AttentionGradientArgs Of(const AttentionBackward& op) {
    return {AttentionArgs<T>::Of(op.forward),
            Matrix<T>::Of(op.d_out),
            Matrix<T>::Of(op.d_q),
            Matrix<T>::Of(op.d_k),
            Matrix<T>::Of(op.d_v),
            op.workspace.data,
            {op.workspace.As<float>(), 2 * op.d_k.cols}};
  }

  Matrix<T> d_out, d_q, d_k, d_v;
  // Where the first kernel leaves each query's log-sum-exp and delta.
  std::byte* stats;
  Matrix<float> key_parts;  // See key_parts.h.
};

}  // namespace lockstep::cuda
