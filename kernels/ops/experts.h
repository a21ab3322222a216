// The ops of a mixture of experts. kernels/ops.h has the notation.
//
// Each of N tokens picks k of E experts. The R = N·k picks are sorted into
// rows, so that each expert's are together: a group. Only the device knows
// where the groups end, so no shape depends on the routing. A group may be
// empty.
#pragma once

#include <cstdint>

#include "kernels/ops/layers.h"
#include "kernels/ops/update.h"

namespace lockstep {

inline constexpr int64_t kMaxExperts = 1024;
inline constexpr int64_t kMaxExpertsPerToken = 32;

// probabilities = softmax(logits + bias). A token picks the experts with the
// highest scores, best first, and of equals the lower. Whatever the scores
// hold, NaN too, its picks are k different experts.
struct RouteTokens {
  Tensor logits;           // [N, E] FP32
  Tensor bias;             // [E] compute; optional
  bool normalize = false;  // Divide the picks' weights by their sum.
  Tensor probabilities;    // [N, E] FP32; may be `logits`
  Tensor picks;            // [N, k] I32
  Tensor weights;          // [N, k] FP32: the picks' probabilities
};

struct RouteTokensBackward {
  RouteTokens forward;     // As it ended. Its logits and bias are not read.
  Tensor d_weights;        // [N, k] FP32
  Tensor d_probabilities;  // [N, E] FP32, from the balance loss; optional
  Tensor d_logits;         // [N, E] compute
};

// out = each pick's weight, times its expert's scale.
struct ScalePicks {
  Tensor picks;    // [N, k] I32
  Tensor weights;  // [N, k] FP32
  Tensor scales;   // [E] compute
  Tensor out;      // [N, k] FP32
};

struct ScalePicksBackward {
  ScalePicks forward;  // Its `out` is not read.
  Tensor d_weights;    // [N, k] FP32; it comes as the gradient of `out`
  Tensor d_scales;     // [E] FP32, added to; optional
};

// Orders the picks by expert, and then by token.
struct SortPicks {
  Tensor picks;   // [N, k] I32
  Tensor ends;    // [E] I32: where each expert's rows end; the last at R
  Tensor rows;    // [N, k] I32: each pick's row
  Tensor tokens;  // [R] I32: each row's token, as GatherRows takes them
};

// out = addend + the sum, in the order of its picks, of a token's rows of `in`
// times their weights.
struct CombineExperts {
  Tensor in;       // [R, C] compute
  Tensor rows;     // [N, k] I32
  Tensor weights;  // [N, k] FP32; absent for ones
  Tensor addend;   // [N, C] compute; optional, and may be `out`
  Tensor out;      // [N, C] compute
};

struct CombineExpertsBackward {
  Tensor in;
  Tensor rows;
  Tensor weights;
  Tensor d_out;
  Tensor d_in;       // May be `in`.
  Tensor d_weights;  // [N, k] FP32
};

// The next two leave out padding: a token with no target that is a document of
// its own. Positions count up from 0 in each document, and the first token
// starts one.

// Adds one layer's routing to the sums over all layers.
struct TallyRouting {
  Tensor probabilities;     // [N, E] FP32
  Tensor picks;             // [N, k] I32
  Tensor positions;         // [N] I32
  Tensor targets;           // [N] I32
  Tensor pick_counts;       // [N, E] FP32
  Tensor probability_sums;  // [N, E] FP32
  Tensor loads;             // [E] FP64: this layer's picks of each expert
};

// transformers' load-balancing loss, for each document alone. Over the
// document's T tokens in all L layers, let f be each expert's picks and P the
// sum of its probabilities, both over L·T. The loss is E · dot(f, P), where f
// is a constant.
struct BalanceLoss {
  Tensor positions;
  Tensor targets;
  Tensor pick_counts;
  Tensor probability_sums;
  int64_t layers = 0;
  Tensor losses;  // [N] FP32: at each document's first token, and otherwise 0
  // The rest are optional. This is [N, E] FP32, the same for every layer, and
  // may be `pick_counts`: the gradient of sum(losses) * coefficient *
  // loss_scale / max(documents, 1).
  Tensor d_probabilities;
  float coefficient = 0;
  const double* documents = nullptr;
  const UpdateState* state = nullptr;
};

// A MatMul for each group of rows, with that expert's matrix and bias.
struct GroupedMatMul {
  MatMul ForGroup(int64_t expert, Range rows) const {
    return {.a = a.Rows(rows),
            .b = b[expert],
            .transpose_b = transpose_b,
            .bias = bias.Rows({expert, expert + 1}),
            .out = out.Rows(rows),
            .scale = scale,
            .epilogue = epilogue,
            .aux = aux.Rows(rows),
            .activation = activation};
  }

  Tensor ends;    // [E] I32
  Tensor a;       // [R, K] compute
  TensorStack b;  // E of [K, M] compute, or of [M, K] if transposed
  bool transpose_b = false;
  Tensor bias;  // [E, M] compute; optional
  Tensor out;   // [R, M] compute
  float scale = 1;
  MatMul::Epilogue epilogue = MatMul::Epilogue::kNone;  // Or a gated one.
  Tensor aux;
  Activation activation = Activation::kSwiGlu;
};

// For each group of rows, out = aᵀ·b, or out += aᵀ·b. That is 0 for an empty
// one.
struct GroupedWeightGradient {
  MatMul ForGroup(int64_t expert, Range rows) const {
    return {.a = a.Rows(rows),
            .b = b.Rows(rows),
            .transpose_a = true,
            .out = out[expert],
            .accumulate = accumulate};
  }

  Tensor ends;      // [E] I32
  Tensor a;         // [R, M] compute
  Tensor b;         // [R, K] compute
  TensorStack out;  // E of [M, K] compute or FP32
  bool accumulate = false;
};

// Each expert's row of `out` += the sum of its rows of `in`.
struct GroupedAddRows {
  Tensor ends;  // [E] I32
  Tensor in;    // [R, C] compute
  Tensor out;   // [E, C] FP32
};

struct CopyStack {
  TensorStack in;  // Compute; absent for zeros.
  TensorStack out;
};

// Expands the 4-bit matrices of the experts whose groups are not empty, and
// leaves the others' places as they are.
struct DequantizeStack {
  enum class Format : uint8_t {
    kNf4,    // base/nf4.h; K is a multiple of its block
    kMxfp4,  // base/mxfp4.h; the same
  };

  Format format = Format::kNf4;
  Tensor ends;      // [E] I32
  Tensor packed;    // [E·M, K/2] U8
  Tensor scales;    // [E·M, K/64] FP32 for NF4; [E·M, K/32] U8 for MXFP4
  TensorStack out;  // E of [M, K] compute
};

}  // namespace lockstep
