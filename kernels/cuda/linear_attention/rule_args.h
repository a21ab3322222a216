#pragma once

#include "kernels/cuda/vectors.h"
#include "kernels/delta_rule_passes.h"

namespace lockstep::cuda {

// One pass of the delta rule. Tokens count from the pass's first.
template <typename T>
struct DeltaRuleArgs {
  // A forward op comes inside a backward one that has nothing else.
  DeltaRuleArgs(const DeltaRuleBackward& op, const DeltaPass& pass) {
    const DeltaRuleForward& in = op.forward;
    const auto values = [&](const Tensor& t) {
      return Matrix<T>::Of(t.Rows(pass.tokens));
    };
    const auto gates = [&](const Tensor& t) {
      return Matrix<float>::Of(t.Rows(pass.tokens));
    };
    q = values(in.q);
    k = values(in.k);
    v = values(in.v);
    out = values(pass.goal == DeltaPass::Goal::kResults ? in.out : Tensor());
    d_out = values(op.d_out);
    d_q = values(op.d_q);
    d_k = values(op.d_k);
    d_v = values(op.d_v);
    log_decay = gates(in.log_decay);
    beta = gates(in.beta);
    d_log_decay = gates(op.d_log_decay);
    d_beta = gates(op.d_beta);
    positions = in.positions.As<int32_t>() + pass.tokens.begin;
    state = pass.state;
    final_state = pass.final_state;
    d_final_state = pass.d_final_state;
    d_state = pass.d_state;
    const DeltaRuleShape shape = in.shape();
    sequences = static_cast<int>(pass.sequences);
    length = static_cast<int>(pass.length());
    chunks = static_cast<int>(pass.chunks());
    heads = static_cast<int>(shape.value_heads);
    group = static_cast<int>(shape.value_heads / shape.key_heads);
    key_size = static_cast<int>(shape.key_size);
    value_size = static_cast<int>(shape.value_size);
    scale = in.scale;
  }

  // Null for zeros.
  __device__ const float* FirstState() const {
    return Load(positions) == 0 ? nullptr : state;
  }

  // Of all sequences and value heads.
  int64_t all_chunks() const { return int64_t{sequences} * chunks * heads; }
  __device__ int64_t ChunkNumber(int sequence, int chunk, int head) const {
    return (int64_t{sequence} * chunks + chunk) * heads + head;
  }

  Matrix<T> q, k, v, out, d_out, d_q, d_k, d_v;
  Matrix<float> log_decay, beta, d_log_decay, d_beta;
  const int32_t* positions;
  const float* state;
  float* final_state;
  const float* d_final_state;
  float* d_state;
  int sequences;
  int length;
  int chunks;  // Of a sequence.
  int heads;   // Value heads.
  int group;   // Value heads for each key head.
  int key_size;
  int value_size;
  float scale;
};

// Hands out consecutive parts of a pass's scratch memory.
template <typename T>
T* TakeScratch(float*& scratch, int64_t count) {
  T* const part = reinterpret_cast<T*>(scratch);
  const int64_t floats = count * sizeof(T) / sizeof(float);
  scratch += floats;
  return part;
}

}  // namespace lockstep::cuda
