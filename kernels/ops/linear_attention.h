// The ops of Qwen3.5's gated DeltaNet. kernels/ops.h has the notation.
//
// Positions count up from 0 in each document, and no op looks past a document's
// start. There are K key heads of size dk, and H value heads of size dv.
#pragma once

#include <cstdint>

#include "kernels/tensor.h"

namespace lockstep {

inline constexpr int64_t kMaxConvolutionTaps = 8;
inline constexpr int64_t kMaxDeltaHeadSize = 256;
inline constexpr float kL2NormEpsilon = 1e-6F;

// y[t, c] = silu(the sum over j of weight[c, j] · in[t - (W - 1) + j, c]).
// out = y, or for each head y / sqrt(sum(y²) + kL2NormEpsilon).
struct ConvolutionForward {
  Tensor in;              // [N, C] compute
  Tensor weight;          // [C, W] compute
  Tensor positions;       // [N] I32
  int64_t head_size = 0;  // 0 for no norm.
  Tensor out;             // [N, C] compute
  // For sampling; optional. [W - 1, C] compute: the rows before `in`, which are
  // then replaced by the last rows so far. Without it, a document starts at the
  // first token.
  Tensor tail;
};

struct ConvolutionBackward {
  ConvolutionForward forward;  // With no tail. Its `out` may be absent.
  Tensor d_out;                // Ends undefined.
  Tensor d_in;
  Tensor d_weight;  // [C, W] FP32, added to; optional
};

// log_decay = -exp(a_log) · softplus(a + dt_bias);  beta = sigmoid(b).
struct DeltaGatesForward {
  Tensor a;          // [N, H] compute
  Tensor b;          // [N, H] compute
  Tensor a_log;      // [H] FP32 or compute
  Tensor dt_bias;    // [H] FP32 or compute
  Tensor log_decay;  // [N, H] FP32
  Tensor beta;       // [N, H] FP32
};

struct DeltaGatesBackward {
  DeltaGatesForward forward;  // Its results may be absent.
  Tensor d_log_decay;         // [N, H] FP32
  Tensor d_beta;              // [N, H] FP32
  Tensor d_a;                 // May be `a`.
  Tensor d_b;                 // May be `b`.
  Tensor d_a_log;             // [H] FP32, added to; optional
  Tensor d_dt_bias;           // [H] FP32, added to; optional
};

struct DeltaRuleShape {
  // The FP32 values that each op needs as its workspace, on any back end.
  int64_t ForwardWorkspace() const;
  int64_t BackwardWorkspace() const;

  int64_t tokens = 0;
  int64_t sequence_length = 0;
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
};

// The gated delta rule. Each value head has a state S [dk, dv], which is 0
// before a document's first token. Token after token,
//   S = exp(log_decay) · S;  S += beta · k · (v - Sᵀk)ᵀ;  out = scale · Sᵀq.
// Value head h uses key head h / (H/K). The N tokens are whole sequences, and
// each starts a document, unless there is a `state`.
struct DeltaRuleForward {
  DeltaRuleShape shape() const {
    return {q.rows,    sequence_length, q.cols / key_size,
            beta.cols, key_size,        v.cols / beta.cols};
  }

  Tensor q;          // [N, K·dk] compute
  Tensor k;          // [N, K·dk] compute; no head is longer than 1
  Tensor v;          // [N, H·dv] compute
  Tensor log_decay;  // [N, H] FP32; at most 0
  Tensor beta;       // [N, H] FP32
  Tensor positions;  // [N] I32
  int64_t sequence_length = 0;
  int64_t key_size = 0;
  float scale = 0;
  Tensor out;  // [N, H·dv] compute
  // For sampling one sequence; optional. [H·dk, dv] FP32, with no gaps: the
  // states before the first token, which are replaced by those after the last.
  Tensor state;
  Tensor workspace;  // [>= ForwardWorkspace()] FP32, on a 16-byte boundary
};

// Makes the states again, so the forward op need keep only its inputs.
struct DeltaRuleBackward {
  DeltaRuleForward forward;  // With no state. Its out and workspace are unused.
  Tensor d_out;
  Tensor d_q;
  Tensor d_k;
  Tensor d_v;
  Tensor d_log_decay;  // [N, H] FP32
  Tensor d_beta;       // [N, H] FP32
  Tensor workspace;    // [>= BackwardWorkspace()] FP32, on a 16-byte boundary
};

enum class GateKind : uint8_t { kSigmoid, kSilu };

// out = x ∘ f(gate) + addend.
struct GateForward {
  GateKind kind = GateKind::kSigmoid;
  Tensor x;       // [N, C] compute
  Tensor gate;    // [N, C] compute, or [N, 1] for one gate a token
  Tensor addend;  // [N, C] compute; optional
  Tensor out;     // [N, C] compute; may be `x` or `addend`
};

struct GateBackward {
  GateKind kind = GateKind::kSigmoid;
  Tensor x;
  Tensor gate;
  Tensor d_out;
  Tensor d_x;     // May be `x` or `d_out`.
  Tensor d_gate;  // May be `gate`.
};

}  // namespace lockstep
