// Each op on random inputs of a given shape. `compute` is the job's type.
#pragma once

#include "kernels/selftest/workbench.h"

namespace lockstep {

// Zero, and Convert each way. Values are normal about `mean`.
Scenario Conversion(DType compute, int64_t rows, int64_t cols,
                    double deviation = 1, double mean = 0);

struct ProductShape {
  enum class Ending : uint8_t {
    kAccumulate,
    kBias,
    kFp32,
    kCompute,
    kAccumulateInCompute,
    kScaled
  };

  int64_t m, n, k;
  bool transpose_a = false;
  bool transpose_b = false;
  Ending ending = Ending::kCompute;
  double noise = 1e-5;
};
Scenario Product(DType compute, const ProductShape& shape);

// GELU both ways, and a bias's gradient, as epilogues.
Scenario MatMulEpilogues(DType compute, int64_t tokens, int64_t inputs,
                         int64_t outputs, double noise = 0);

// All that adds to or reads a residual stream in the compute type.
Scenario NarrowResidual(DType compute, NormKind kind, int64_t tokens,
                        int64_t width);

// The pairs' loss, and the classifier's gradient under its weights.
Scenario Preferences(DType compute, PreferenceLoss::Kind kind, int64_t pairs,
                     int64_t longest_answer);
// 13 tokens meet every case of the clipping.
Scenario PolicyGradient(DType compute, int64_t tokens, int64_t vocab_size,
                        bool gradient);

Scenario RowGather(DType compute, int64_t rows, int64_t cols);

// The norm of each head and its rotation, in one op each way.
Scenario RotatedHeadNorm(DType compute, int64_t tokens, int64_t head_size);

Scenario RowSum(DType compute, int64_t rows, int64_t cols);

// The ops that compact state runs in the compute type: a shard's addition, the
// embeddings' gradient and the gradient's norm.
Scenario NarrowGradients(DType compute, int64_t tokens, int64_t width);

Scenario Dequantization(DType compute, int64_t rows, int64_t cols);

// Backward for a frozen norm, and for a table of which only some rows train.
Scenario FrozenLayers(DType compute, NormKind kind, int64_t tokens,
                      int64_t width);

// With repeated tokens, and either learned positions or a padding token.
Scenario Embedding(DType compute, int64_t tokens, int64_t width,
                   bool learned_positions);

Scenario ResidualNorm(DType compute, NormKind kind, int64_t tokens,
                      int64_t width);
// Of each head, with the gradient in place.
Scenario HeadNorm(DType compute, int64_t tokens, int64_t head_size);

Scenario Nonlinearity(DType compute, Activation kind, int64_t tokens,
                      int64_t width, double deviation);

Scenario ScaledAddition(DType compute, int64_t rows, int64_t cols);

// An RMS norm whose gain is 1 + its weight.
Scenario OffsetNorm(DType compute, int64_t tokens, int64_t width);

Scenario Rotation(DType compute, int64_t tokens, int64_t head_size,
                  bool inverse, int64_t unrotated = 0);

struct AttentionCase {
  int64_t sequences, length, heads, key_heads, head_size, window;
  double chance_of_new_document;
  double deviation = 1;
  float scale = 0;  // 0 for the usual one.
  bool has_sinks = false;
  int64_t workspace_cols = 0;  // 0 for the full one.
};
Scenario Attention(DType compute, const AttentionCase& shape);

// One head of one sequence. Each query gives most of its weight to the keys on
// both sides of both ends of what it may see, so that one wrong key shows.
struct AttentionEdges {
  int64_t tokens, head_size;
  int64_t window = 0;
  std::vector<int64_t> starts;  // Of the documents after the first.
};
Scenario AttentionAtEdges(DType compute, const AttentionEdges& shape);
// Documents of two tiles and a token, which start and end at each place within
// `distance` of an odd multiple of `edge`.
Scenario DocumentsAcrossEdge(DType compute, int64_t head_size, int64_t edge,
                             int64_t distance = 1);

Scenario Classifier(DType compute, int64_t tokens, int64_t vocab_size,
                    bool gradient);

Scenario Sums(int64_t count);

// Steps that clip, overflow and move the loss scale.
Scenario Updates(DType compute, int64_t count, int64_t growth_steps);

// One step on compact state. Then two whose arithmetic is exact, so that each
// rounding must take the reference's direction.
Scenario CompactUpdates(int64_t count);

// The same, with no tensor aligned.
Scenario Misaligned(Scenario scenario);

}  // namespace lockstep
