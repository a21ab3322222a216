// The ops of dense layers. kernels/ops.h has the notation.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/fp8_scaling.h"
#include "kernels/tensor.h"

namespace lockstep {

struct Zero {
  Tensor out;
};

// out = scale · factor · in + addend, between any two types of 16 bits or more,
// rounding to nearest even. `out` may be `in` or `addend`.
struct Convert {
  Tensor in;
  Tensor out;
  Tensor addend;  // Of the type of `out`; optional.
  float scale = 1;
  Tensor factor;  // [1] FP32 or compute; optional
};

// out[i] = in[indexes[i]], or zeros where the index is negative.
struct GatherRows {
  Tensor in;       // [N, C] compute
  Tensor indexes;  // [M] I32
  Tensor out;      // [M, C] compute
};

enum class Activation : uint8_t {
  kGeluTanh,
  kGeluErf,
  kSwiGlu,
  kGeGlu,
  // gpt-oss's (u + 1) · g · sigmoid(kSwiGluAlpha · g), where the gate g is at
  // most kSwiGluLimit, and u within that of 0. A value right at a limit still
  // gets its gradient, as in PyTorch.
  kClampedSwiGlu,
};
inline constexpr float kSwiGluAlpha = 1.702F;
inline constexpr float kSwiGluLimit = 7;

constexpr bool IsGated(Activation kind) { return kind >= Activation::kSwiGlu; }
// GeGLU's gate is GELU by tanh.
constexpr bool HasTanhGelu(Activation kind) {
  return kind == Activation::kGeluTanh || kind == Activation::kGeGlu;
}

// Where an op that makes [N, C] values writes them in FP8, as QuantizeFp8 would
// after rounding them to BF16.
struct Fp8Output {
  bool present() const { return scaling != nullptr; }

  // Either may be absent.
  Tensor out;         // [N, C] E4M3 or E5M2
  Tensor transposed;  // [C, N] the same
  Fp8Scaling* scaling = nullptr;
};

// out = a·b + bias + addend, or out += a·b, or out = scale · a·b. The sums are
// in FP32, and are rounded once.
struct MatMul {
  // More work on the same values. A back end may instead run it as an op of its
  // own (kernels/unfused.h), which rounds once more.
  enum class Epilogue : uint8_t {
    kNone,
    kGelu,          // aux = a·b + bias;  out = gelu(aux), by tanh
    kGeluGradient,  // out = a·b ∘ gelu'(aux)
    kBiasGradient,  // aux [M] FP32 += the sum of the rows of a transposed `a`
    // out = a·b + bias;  aux [M, N/2] = the gated activation of `out`
    kGated,
    // aux [M, 2N], that activation's input, is replaced by its gradient, given
    // a·b as its result's. `out` is only room for a·b, and ends undefined.
    kGatedGradient,
    // The same, but `out` ends as the activation's result.
    kGatedGradientAndValue,
  };

  bool has_epilogue() const { return epilogue != Epilogue::kNone; }
  bool is_gated() const { return epilogue >= Epilogue::kGated; }

  Tensor a;  // [M, K] compute, or [K, M] if transposed
  Tensor b;  // [K, N] compute, or [N, K] if transposed
  bool transpose_a = false;
  bool transpose_b = false;
  Tensor bias;  // [N] compute; optional
  Tensor out;   // [M, N] compute or FP32
  bool accumulate = false;
  float scale = 1;
  Tensor addend;  // Like `out`; optional.
  Epilogue epilogue = Epilogue::kNone;
  Tensor aux;
  Activation activation = Activation::kSwiGlu;  // Of a gated epilogue.
  // With FP8 operands, SwiGLU or its gradient goes here in place of `aux`.
  Fp8Output fp8;
  // With these, `a` and `b` are FP8, `b` in E4M3, and the compute type is BF16.
  // Only `b` is transposed, and all is aligned as for QuantizeFp8.
  const Fp8Scaling* a_scaling = nullptr;
  const Fp8Scaling* b_scaling = nullptr;
  // FP8 Tensor Cores may keep the whole sum, in fewer bits than FP32's.
  bool fast_accumulation = false;
};

// Writes BF16 values, over their scale, in FP8, and raises scaling->seen to
// their largest magnitude. Sizes are multiples of 16, and rows start on 16
// bytes.
struct QuantizeFp8 {
  enum class Source : uint8_t {
    kAsIs,
    kSwiGlu,          // ActivationForward's `out`
    kSwiGluGradient,  // ActivationBackward's `d_in`
  };

  Source source = Source::kAsIs;
  Tensor in;
  Tensor d_out;  // For the gradient.
  // Either may be absent.
  Tensor out;         // [N, C] E4M3 or E5M2
  Tensor transposed;  // [C, N] the same
  Fp8Scaling* scaling = nullptr;

  int64_t cols() const {
    return source == Source::kSwiGlu ? in.cols / 2 : in.cols;
  }
  DType format() const { return out.present() ? out.dtype : transposed.dtype; }
};

// out += the sum of the rows of `in`.
struct AddRows {
  Tensor in;   // [N, C] compute
  Tensor out;  // [C] FP32; or compute, if N is 1
};

// Expands 4-bit weights; base/nf4.h has the format.
struct DequantizeNf4 {
  Tensor packed;  // [n/2] U8, for the n elements of `out`, row after row
  Tensor scales;  // [n/64] FP32
  Tensor out;     // compute
};

struct EmbeddingForward {
  Tensor tokens;          // [N] I32
  Tensor positions;       // [N] I32
  Tensor token_table;     // [V, C] compute
  Tensor position_table;  // [P, C] compute; optional
  Tensor out;             // [N, C] FP32 or compute
};

// Adds to the tables' gradients, either of which may be absent.
struct EmbeddingBackward {
  Tensor tokens;
  Tensor positions;
  Tensor d_out;                // [N, C] FP32 or compute
  Tensor d_token_table;        // [rows, C] FP32 or compute
  Tensor d_position_table;     // [P, C] FP32 or compute
  int32_t padding_token = -1;  // Its row gets no gradient.
  // The token of d_token_table's first row. Tokens with no row are passed over.
  int32_t first_token = 0;
};

enum class NormKind : uint8_t { kLayerNorm, kRmsNorm };

// sum = x + addend;  out = normalize(sum) * (weight + weight_offset) + bias.
// A row is G groups as wide as `weight`, each normalized alone: one group for
// the residual stream, one a head for queries and keys.
struct NormForward {
  bool is_fused() const { return rope_table.present() || fp8.present(); }

  NormKind kind = NormKind::kRmsNorm;
  double epsilon = 0;
  Tensor x;       // [N, G·W] FP32 or compute
  Tensor addend;  // [N, G·W] compute; optional
  Tensor sum;     // [N, G·W] FP32; present with `addend`; may be `x`
  Tensor weight;  // [W] compute
  Tensor bias;    // [W] compute; optional
  Tensor out;     // [N, G·W] compute
  Tensor stats;   // [N, 2G] FP32: each group's mean and inverse deviation
  // With these, Rope then turns `out`, whose groups are the heads.
  Tensor positions;
  Tensor rope_table;
  float weight_offset = 0;
  Fp8Output fp8;          // Of `out`; optional, and not with Rope.
  bool only_fp8 = false;  // `out` is only room, and ends undefined.
};

// d_x = d_residual + the gradient through the norm;  d_residual = d_x,
// unrounded.
struct NormBackward {
  bool is_fused() const { return rope_table.present() || fp8.present(); }

  NormKind kind = NormKind::kRmsNorm;
  Tensor x;  // What was normalized: the forward op's `sum`, or else its `x`.
  Tensor weight;
  Tensor stats;
  Tensor d_out;             // [N, G·W] compute
  Tensor d_residual;        // [N, G·W] FP32; optional
  Tensor d_x;               // [N, G·W] compute; may be `d_out`
  Tensor d_weight;          // [W] FP32, added to; optional
  Tensor d_bias;            // [W] FP32, added to; optional
  bool accumulate = false;  // `d_x` stands in for `d_residual`.
  // With these, the inverse Rope first turns `d_out`, which must be `d_x`.
  Tensor positions;
  Tensor rope_table;
  float weight_offset = 0;
  Fp8Output fp8;          // Of `d_x`; optional, and not with Rope.
  bool only_fp8 = false;  // `d_x` is only room, and ends undefined.
};

struct ActivationForward {
  Activation kind = Activation::kSwiGlu;
  Tensor in;   // [N, F] compute; if it is gated [N, 2F], the gate first
  Tensor out;  // [N, F] compute
};

struct ActivationBackward {
  Activation kind = Activation::kSwiGlu;
  Tensor in;
  Tensor d_out;
  Tensor d_in;  // May be `in`.
  // The forward op's result again, which then need not be kept. Optional, and
  // may be `d_out`.
  Tensor out;
};

// Rotates element j of each head with element j + d/2, in place. The inverse
// rotation is the backward pass.
struct Rope {
  Tensor x;          // [N, heads·d] compute
  Tensor positions;  // [N] I32
  Tensor table;      // [P, d] FP32: d/2 cosines, then d/2 sines
  bool inverse = false;
  int64_t unrotated =
      0;  // So many more elements end each head, and stay as they are.

  int64_t head_size() const { return table.cols + unrotated; }
};

// Causal attention: softmax(scale · q·kᵀ)·v. Query head h uses key and value
// head h / (H/K). The N tokens are whole sequences. Positions count up from 0
// in each document, and each sequence starts one. Token i sees the tokens of
// its document in (i - window, i].
struct AttentionForward {
  Tensor q;          // [N, H·d] compute
  Tensor k;          // [N, K·d] compute
  Tensor v;          // [N, K·d] compute
  Tensor positions;  // [N] I32
  int64_t sequence_length = 0;
  int64_t head_size = 0;
  int64_t window = 0;  // 0 for no limit.
  Tensor out;          // [N, H·d] compute
  Tensor log_sum_exp;  // [N, H] FP32
  float scale = 0;     // Positive.
  Fp8Output fp8;       // Of `out`; optional. Backward ignores it.
};

inline float UsualAttentionScale(int64_t head_size) {
  return 1 / std::sqrt(static_cast<float>(head_size));
}

struct AttentionBackward {
  AttentionForward forward;  // As it ran; all of it is only read.
  Tensor d_out;
  Tensor d_q;
  Tensor d_k;
  Tensor d_v;
  Tensor workspace;  // Dense FP32 [N, 2·H·d], or at the least [N, K·d + 4·H]
};

// The same attention for the last M of one document's T tokens, whose keys and
// values are cached.
struct DecodeAttention {
  // Those that a row of `q` sees.
  Range KeysOf(int64_t query) const {
    const int64_t end = k.rows - q.rows + query + 1;
    return {window > 0 ? std::max<int64_t>(0, end - window) : 0, end};
  }

  Tensor q;  // [M, H·d] compute
  Tensor k;  // [T, K·d] compute
  Tensor v;  // [T, K·d] compute
  int64_t head_size = 0;
  int64_t window = 0;  // 0 for no limit.
  Tensor out;          // [M, H·d] compute
  float scale = 0;     // Positive.
  Tensor log_sum_exp;  // [M, H] FP32; optional
};

// Turns attention's results into those of a softmax that has one more score for
// each head, which has no value. AttentionBackward then needs no change.
struct ApplySinks {
  Tensor sinks;        // [H] compute
  Tensor out;          // [N, H·d] compute; times exp(old - new log_sum_exp)
  Tensor log_sum_exp;  // [N, H] FP32; the sink joins the sum
};

// d_sinks -= the sum over tokens of exp(sink - log_sum_exp) · dot(d_out, out).
struct SinkGradient {
  ApplySinks forward;  // As it ended; all of it is only read.
  Tensor d_out;
  Tensor d_sinks;  // [H] FP32
};

}  // namespace lockstep
