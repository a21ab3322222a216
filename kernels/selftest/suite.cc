#include "kernels/selftest/suite.h"

#include <cmath>

#include "kernels/selftest/decode_scenarios.h"
#include "kernels/selftest/distillation_scenarios.h"
#include "kernels/selftest/dropout_scenarios.h"
#include "kernels/selftest/fp8_scenarios.h"
#include "kernels/selftest/gated_scenarios.h"
#include "kernels/selftest/grouped_scenarios.h"
#include "kernels/selftest/linear_attention_scenarios.h"
#include "kernels/selftest/routing_scenarios.h"
#include "kernels/selftest/scaling_scenarios.h"
#include "kernels/selftest/scenarios.h"
#include "kernels/selftest/sink_scenarios.h"

namespace lockstep {
namespace {

using Scenarios = std::vector<Scenario>;
using Size = std::pair<int64_t, int64_t>;

Scenarios ConversionsRoundExactly(DType compute) {
  Scenarios all = {Misaligned(Conversion(compute, 3, 64))};
  for (const auto& [rows, cols] :
       {Size{1, 1}, {1, 70'001}, {67, 1031}, {9, 264}})
    all.push_back(Conversion(compute, rows, cols));
  return all;
}

Scenarios ConversionsKeepTiesOverflowAndNaN(DType compute) {
  Scenarios all;
  for (const double value :
       {1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11, 65519.0, 65520.0,
        -1e6, 0x3p-25, 3.4e38, double{INFINITY}, double{NAN}}) {
    for (const int64_t cols : {19, 24})
      all.push_back(Conversion(compute, 1, cols, 0, value));
  }
  return all;
}

// Variants 0 to 15 are every pair of transposes with every ending.
Scenario ProductVariant(DType compute, ProductShape shape, int64_t variant) {
  shape.transpose_a = variant % 2 != 0;
  shape.transpose_b = variant / 2 % 2 != 0;
  shape.ending = static_cast<ProductShape::Ending>(variant / 4 % 4);
  return Product(compute, shape);
}

Scenarios ProductsAcrossBlockEdges(DType compute) {
  Scenarios all;
  Random random(1);
  for (const ProductShape& shape : {ProductShape{1, 1, 1},
                                    {6, 64, 32},
                                    {1061, 5, 9},
                                    {7, 531, 11},
                                    {13, 19, 1027},
                                    {50, 17, 513}}) {
    for (int i = 0; i < 4; ++i)
      all.push_back(
          ProductVariant(compute, shape, i + 4 * random.Between(0, 3)));
  }
  for (int i = 0; i < 16; ++i) {
    all.push_back(ProductVariant(compute, {24, 40, 16}, i));
    all.push_back(Misaligned(all.back()));
  }
  using Ending = ProductShape::Ending;
  for (const Ending ending : {Ending::kAccumulateInCompute, Ending::kScaled}) {
    all.push_back(Product(compute, {24, 40, 16, true, false, ending}));
    all.push_back(Product(compute, {13, 19, 1027, false, true, ending}));
  }
  return all;
}

Scenarios ProductsOfRandomShapes(DType compute) {
  Scenarios all(48);
  Random random(2);
  for (int i = 0; i < std::ssize(all); ++i) {
    all[i] = ProductVariant(
        compute,
        {random.Between(1, 30), random.Between(1, 80), random.Between(1, 40)},
        i);
  }
  return all;
}

Scenarios RowSums(DType compute) {
  Scenarios all = {Misaligned(RowSum(compute, 3, 64))};
  for (const auto& [rows, cols] :
       {Size{1, 1}, {1, 1048}, {33, 7}, {5, 391}, {203, 264}, {9000, 3}})
    all.push_back(RowSum(compute, rows, cols));
  return all;
}

Scenarios EpiloguesOfMatMuls(DType compute) {
  return {MatMulEpilogues(compute, 24, 40, 16),
          MatMulEpilogues(compute, 13, 19, 7),
          Misaligned(MatMulEpilogues(compute, 8, 16, 8))};
}

// The Hopper matmul's tiles are 128 on a side, and its ring holds six steps
// of 64.
Scenarios GatedEpilogues(DType compute) {
  return {GatedMatMuls(compute, Activation::kSwiGlu, {1, 8, 8}),
          GatedMatMuls(compute, Activation::kSwiGlu, {129, 72, 136}),
          GatedMatMuls(compute, Activation::kGeGlu, {33, 456, 64}),
          GatedMatMuls(compute, Activation::kGeGlu, {13, 19, 7}),
          GatedMatMuls(compute, Activation::kClampedSwiGlu, {33, 24, 72}),
          Misaligned(GatedMatMuls(compute, Activation::kSwiGlu, {8, 16, 8}))};
}

Scenarios Fp8GatedEpilogues(DType /*compute*/) {
  return {GatedMatMulsInFp8({16, 16, 16}), GatedMatMulsInFp8({144, 144, 144}),
          GatedMatMulsInFp8({32, 912, 48})};
}

Scenarios ResidualStreamInTheComputeType(DType compute) {
  return {NarrowResidual(compute, NormKind::kLayerNorm, 37, 72),
          NarrowResidual(compute, NormKind::kRmsNorm, 3, 8192),
          NarrowResidual(compute, NormKind::kRmsNorm, 20, 517),
          Misaligned(NarrowResidual(compute, NormKind::kLayerNorm, 5, 16))};
}

Scenarios ScalesOffsetsAndPartialRope(DType compute) {
  return {
      ScaledAddition(compute, 5, 72),       ScaledAddition(compute, 3, 19),
      OffsetNorm(compute, 37, 72),          OffsetNorm(compute, 3, 517),
      Rotation(compute, 9, 128, false, 32), Rotation(compute, 9, 20, true, 4),
      Rotation(compute, 5, 7, false, 3)};
}

Scenarios PreferencePairs(DType compute) {
  using enum PreferenceLoss::Kind;
  Scenarios all;
  for (const PreferenceLoss::Kind kind : {kDpo, kOrpo, kSimpo})
    all.insert(all.end(), {Preferences(compute, kind, 7, 5),
                           Preferences(compute, kind, 2, 300)});
  return all;
}

Scenarios PolicyGradients(DType compute) {
  return {PolicyGradient(compute, 13, 61, /*gradient=*/true),
          PolicyGradient(compute, 13, 2500, /*gradient=*/true),
          PolicyGradient(compute, 13, 300, /*gradient=*/false)};
}

Scenarios GatheredRows(DType compute) {
  return {RowGather(compute, 1, 1), RowGather(compute, 33, 264),
          Misaligned(RowGather(compute, 9, 16))};
}

Scenarios HeadNormsWithRope(DType compute) {
  Scenarios all = {Misaligned(RotatedHeadNorm(compute, 3, 16))};
  for (const int64_t head_size : {6, 8, 48, 128, 256, 512})
    all.push_back(RotatedHeadNorm(compute, 21, head_size));
  return all;
}

Scenarios Fp8RoundsEveryValueAndMovesItsScales(DType /*compute*/) {
  return {Fp8Rounding(), Fp8ScalingUpdates(300)};
}

Scenarios Fp8LinearLayersAndSwiGlu(DType /*compute*/) {
  return {Fp8Linear(16, 16, 16), Fp8Linear(144, 80, 48), SwiGluInFp8(16, 16),
          SwiGluInFp8(144, 80)};
}

// A GPU takes 32 rows at a time, and has no room for those of the widest.
Scenarios Fp8FromNorms(DType /*compute*/) {
  return {NormsInFp8(NormKind::kRmsNorm, 16, 16),
          NormsInFp8(NormKind::kRmsNorm, 592, 48),
          NormsInFp8(NormKind::kLayerNorm, 48, 784),
          NormsInFp8(NormKind::kRmsNorm, 16, 4096),
          NormsInFp8(NormKind::kRmsNorm, 16, 8192)};
}

Scenarios GradientsInTheComputeType(DType compute) {
  return {NarrowGradients(compute, 3, 1), NarrowGradients(compute, 131, 37),
          NarrowGradients(compute, 40, 264),
          Misaligned(NarrowGradients(compute, 5, 16))};
}

Scenarios Nf4WithBlocksAcrossRows(DType compute) {
  Scenarios all = {Misaligned(Dequantization(compute, 3, 64))};
  for (const auto& [rows, cols] :
       {Size{1, 1}, {7, 37}, {5, 44}, {33, 128}, {9, 4104}})
    all.push_back(Dequantization(compute, rows, cols));
  return all;
}

Scenarios BackwardThroughFrozenLayers(DType compute) {
  return {FrozenLayers(compute, NormKind::kRmsNorm, 37, 72),
          FrozenLayers(compute, NormKind::kLayerNorm, 20, 517)};
}

Scenarios EmbeddingsWithRepeatedAndPaddingTokens(DType compute) {
  Scenarios all = {Misaligned(Embedding(compute, 5, 16, true)),
                   Embedding(compute, 2100, 8, false)};
  for (const auto& [tokens, width] :
       {Size{131, 1}, {131, 37}, {131, 300}, {20, 1032}}) {
    for (const bool learned_positions : {false, true})
      all.push_back(Embedding(compute, tokens, width, learned_positions));
  }
  return all;
}

Scenarios NormsOfTheResidualStream(DType compute) {
  Scenarios all;
  for (const NormKind kind : {NormKind::kLayerNorm, NormKind::kRmsNorm}) {
    for (const auto& [tokens, width] :
         {Size{1, 3}, {3, 72}, {70, 517}, {37, 768}, {5, 1544}, {2, 8192}})
      all.push_back(ResidualNorm(compute, kind, tokens, width));
    all.push_back(Misaligned(ResidualNorm(compute, kind, 3, 64)));
  }
  return all;
}

Scenarios NormsOfEachHeadWithGradientInPlace(DType compute) {
  return {HeadNorm(compute, 41, 6), HeadNorm(compute, 41, 64),
          HeadNorm(compute, 99, 128), HeadNorm(compute, 5, 512)};
}

Scenarios ActivationsFromTinyToSaturated(DType compute) {
  Scenarios all;
  for (const Activation kind :
       {Activation::kGeluTanh, Activation::kGeluErf, Activation::kSwiGlu,
        Activation::kGeGlu, Activation::kClampedSwiGlu}) {
    for (const double deviation : {0.01, 2.0, 50.0})
      all.push_back(Nonlinearity(compute, kind, 140, 251, deviation));
    all.push_back(Nonlinearity(compute, kind, 11, 264, 2));
    all.push_back(Nonlinearity(compute, kind, 12, 264, 2));
    all.push_back(Misaligned(all.back()));
  }
  return all;
}

Scenarios ClampedSwiGluAtItsLimits(DType compute) {
  return {[=](Workbench& bench) {
    constexpr Activation kKind = Activation::kClampedSwiGlu;
    const std::vector<double> edges = {-7.0625, -7,     0.5, 6.96875,
                                       7,       7.0625, NAN};
    std::vector<double> values;
    for (const double gate : edges) {
      values.insert(values.end(), edges.size(), gate);
      values.insert(values.end(), edges.begin(), edges.end());
    }
    const int64_t count = std::ssize(edges);
    const Tensor in = bench.Values(compute, count, values);
    bench.Run(
        ActivationForward{kKind, in, bench.Output(compute, count, count)});
    // Back ends differ in whether a clamped value's gradient is 0 beside a NaN.
    const Tensor finite = bench.Values(
        compute, 2,
        {7, 7.0625, 7, -7, 7.0625, -7.0625, -8, 7, 1, 7.0625, 7, -7});
    bench.Run(ActivationBackward{kKind, finite, bench.Normal(compute, 2, 3),
                                 bench.Output(compute, 2, 6)});
  }};
}

Scenarios RopeBothWays(DType compute) {
  Scenarios all = {Misaligned(Rotation(compute, 3, 64, false))};
  for (const int64_t head_size : {2, 22, 24, 128}) {
    for (const bool inverse : {false, true})
      all.push_back(Rotation(compute, 97, head_size, inverse));
  }
  return all;
}

Scenarios AttentionOf(DType compute,
                      std::initializer_list<AttentionCase> shapes) {
  Scenarios all;
  for (const AttentionCase& shape : shapes)
    all.push_back(Attention(compute, shape));
  return all;
}

Scenarios AttentionWithGroupsWindowsAndDocuments(DType compute) {
  Scenarios all = AttentionOf(compute, {{20, 2, 1, 1, 1, 0, 0},
                                        {3, 17, 6, 2, 10, 0, 0.2},
                                        {2, 33, 2, 2, 64, 5, 0},
                                        {1, 40, 2, 1, 130, 0, 0},
                                        {1, 18, 1, 1, 256, 0, 0},
                                        {1, 97, 1, 1, 7, 2, 0.05}});
  all.push_back(Misaligned(Attention(compute, {1, 20, 1, 1, 16, 0, 0})));
  return all;
}

Scenarios AttentionOverManyTiles(DType compute) {
  return AttentionOf(
      compute, {{1, 401, 1, 1, 4, 0, 0, 4}, {1, 391, 2, 1, 3, 200, 0.003}});
}

Scenarios AttentionWithAlignedHeads(DType compute) {
  return AttentionOf(compute, {{1, 5, 1, 1, 64, 0, 0},
                               {1, 270, 1, 1, 8, 0, 0, 4},
                               {3, 100, 4, 2, 16, 0, 0.02},
                               {1, 300, 1, 1, 24, 70, 0},
                               {1, 129, 2, 1, 64, 0, 0},
                               {2, 96, 1, 1, 72, 0, 0.01},
                               {1, 161, 2, 1, 128, 100, 0},
                               {2, 75, 2, 1, 256, 0, 0.01, 1, 0.1F},
                               {1, 70, 1, 1, 136, 40, 0}});
}

// A GPU's tiles are powers of two from 16 to 128, and differ by head size.
Scenarios EdgesFor(DType compute, int64_t head_size,
                   std::initializer_list<int64_t> edges) {
  Scenarios all;
  for (const int64_t edge : edges) {
    all.push_back(DocumentsAcrossEdge(compute, head_size, edge));
    // The last token sweeps an edge as the window does.
    for (const int64_t beyond : {-1, 0, 1, 2}) {
      all.push_back(AttentionAtEdges(compute, {.tokens = 3 * edge + beyond,
                                               .head_size = head_size,
                                               .window = edge + beyond}));
    }
  }
  return all;
}

Scenarios AttentionAtTileEdges(DType compute) {
  Scenarios all = EdgesFor(compute, 64, {16, 32, 64, 128});
  all.push_back(
      AttentionAtEdges(compute, {.tokens = 130, .head_size = 64, .window = 2}));
  all.push_back(
      AttentionAtEdges(compute, {.tokens = 258,
                                 .head_size = 64,
                                 .starts = {126, 127, 128, 129, 130, 257}}));
  return all;
}

// The types share their masks, so one is enough where heads are this costly.
Scenarios AttentionAtTileEdgesOfWideHeads(DType compute) {
  if (compute != DType::kBF16)
    return {DocumentsAcrossEdge(compute, 128, 16),
            DocumentsAcrossEdge(compute, 256, 16)};
  Scenarios all = EdgesFor(compute, 128, {16, 32, 64, 128});
  for (Scenario& scenario : EdgesFor(compute, 256, {16, 32, 64}))
    all.push_back(std::move(scenario));
  return all;
}

// Only the built-in engine has kernels of its own for them. Its tiles have 16
// to 64 tokens, and its warps take 128 columns each.
Scenarios HeadsOfUpTo512(DType compute) {
  Scenarios all = {Attention(compute, {2, 19, 2, 1, 512, 0, 0.1, 1, 0.1F}),
                   Attention(compute, {1, 35, 1, 1, 264, 9, 0}),
                   Decoding(compute, {1, 70, 2, 1, 512}),
                   Decoding(compute, {3, 9, 3, 3, 264, 5, true}),
                   Rotation(compute, 5, 512, false)};
  // The types share their masks.
  if (compute == DType::kBF16)
    all.insert(all.end(), {DocumentsAcrossEdge(compute, 264, 16),
                           AttentionAtEdges(compute, {.tokens = 97,
                                                      .head_size = 264,
                                                      .window = 33,
                                                      .starts = {64, 65}})});
  return all;
}

Scenarios AttentionThatWritesFp8(DType /*compute*/) {
  return {AttentionInFp8(16, 2, 8), AttentionInFp8(144, 2, 72),
          AttentionInFp8(48, 3, 128), AttentionInFp8(32, 1, 256),
          AttentionInFp8(32, 4, 12)};
}

// A GPU cuts a query's keys into parts of 32 or more, unless it has thousands
// of heads to fill it.
Scenarios DecodingFromCachedKeys(DType compute) {
  Scenarios all = {Misaligned(Decoding(compute, {2, 40, 2, 1, 16}))};
  for (const DecodeCase& shape : {DecodeCase{1, 1, 1, 1, 1},
                                  {1, 32, 6, 2, 128},
                                  {1, 33, 2, 2, 256},
                                  {1, 4200, 2, 1, 8},
                                  {3, 150, 4, 1, 20, 65},
                                  {70, 75, 2, 1, 72},
                                  {65, 70, 32, 8, 4, 40}})
    all.push_back(Decoding(compute, shape));
  return all;
}

Scenarios AttentionWithSinks(DType compute) {
  return {Attention(compute, {.sequences = 1,
                              .length = 136,
                              .heads = 2,
                              .key_heads = 1,
                              .head_size = 64,
                              .window = 50,
                              .chance_of_new_document = 0.02,
                              .has_sinks = true})};
}

Scenarios SinksJoinTheSoftmax(DType compute) {
  return {Sinks(compute, 1, 1, 1),
          Sinks(compute, 37, 3, 10),
          Sinks(compute, 300, 4, 64),
          Sinks(compute, 5, 2, 264),
          Misaligned(Sinks(compute, 9, 2, 16)),
          Decoding(compute, {1, 1, 1, 1, 1, 0, true}),
          Decoding(compute, {1, 300, 4, 2, 64, 0, true}),
          Decoding(compute, {3, 150, 4, 1, 20, 65, true}),
          Decoding(compute, {65, 70, 32, 8, 4, 40, true})};
}

Scenarios RoutingWithTiesAndNaN(DType compute) {
  Scenarios all = {Misaligned(Routing(compute, {9, 16, 2}))};
  for (const RoutingShape& shape : {RoutingShape{1, 1, 1},
                                    {1, 8, 2},
                                    {37, 5, 5},
                                    {70, 33, 3},
                                    {300, 128, 8},
                                    {3, kMaxExperts, kMaxExpertsPerToken}}) {
    all.push_back(Routing(compute, shape));
  }
  all.push_back(RoutingOfOddScores(compute, 7, 3));
  all.push_back(RoutingOfOddScores(compute, 70, 9));
  return all;
}

// A GPU's warps each count a run of picks, and a block has eight warps.
Scenarios PicksSortByExpertAndToken(DType /*compute*/) {
  return {Sorting({1, 1, 1}, 1),
          Sorting({1, 64, 4}, 64),
          Sorting({333, 7, 1}, 1),
          Sorting({301, 37, 3}, 11),
          Sorting({1100, 128, 8}, 100),
          Sorting({70, kMaxExperts, kMaxExpertsPerToken}, 900)};
}

Scenarios ExpertsCombineBothWays(DType compute) {
  return {Combining(compute, 1, 1, 1),
          Combining(compute, 1, 4, 2056),
          Combining(compute, 37, 3, 19),
          Combining(compute, 70, 8, 136),
          Combining(compute, 2, kMaxExpertsPerToken, 8),
          Misaligned(Combining(compute, 5, 2, 16))};
}

Scenarios BalanceOfEachDocumentWithoutPadding(DType /*compute*/) {
  return {Balancing({1}, 4, 2),
          Balancing({0}, 4, 2),
          Balancing({5, 1, 0, 0, 2, 40, 0}, 7, 3),
          Balancing({63, 1, 64, 129, 0, 254, 1, 700, 0, 3}, 36, 4),
          Balancing({9000}, 8, 1),
          Balancing({3, 0, 70}, kMaxExperts, kMaxExpertsPerToken),
          Misaligned(Balancing({9, 0, 4}, 16, 2))};
}

// Tiles have up to 128 rows. The last has one expert with all the rows.
std::vector<GroupedShape> ShapesOfGroups() {
  return {{{1}, 8, 8},
          {{0, 1, 0, 0, 1, 0}, 40, 24},
          {{0, 127, 0, 2, 128, 129, 0}, 24, 16, 0},
          {{17, 0, 70, 5}, 72, 136},
          {{5, 0, 13, 1}, 19, 7},
          {{0, 0, 300, 0}, 16, 8}};
}

Scenarios GroupedMatMuls(DType compute) {
  Scenarios all = {Misaligned(GroupedProducts(compute, {{3, 0, 9}, 16, 8})),
                   GroupedProducts(compute, {{7, 2}, 456, 8})};
  for (const GroupedShape& shape : ShapesOfGroups())
    all.push_back(GroupedProducts(compute, shape));
  return all;
}

Scenarios GroupedGatedEpilogues(DType compute) {
  constexpr Activation kClamped = Activation::kClampedSwiGlu;
  Scenarios all = {
      Misaligned(GroupedGatedMatMuls(compute, kClamped, {{3, 0, 9}, 16, 8})),
      GroupedGatedMatMuls(compute, Activation::kGeGlu, {{7, 2}, 456, 8})};
  for (const GroupedShape& shape : ShapesOfGroups()) {
    for (const Activation kind : {Activation::kSwiGlu, kClamped})
      all.push_back(GroupedGatedMatMuls(compute, kind, shape));
  }
  return all;
}

Scenarios GroupedGradientsOfWeights(DType compute) {
  Scenarios all = {
      Misaligned(GroupedWeightGradients(compute, {{3, 0, 9}, 16, 8}))};
  for (const GroupedShape& shape : ShapesOfGroups())
    all.push_back(GroupedWeightGradients(compute, shape));
  return all;
}

Scenarios RowSumsOfEachGroup(DType compute) {
  Scenarios all = {Misaligned(SumsOfGroups(compute, {3, 0, 9}, 16)),
                   SumsOfGroups(compute, {2, 0, 1}, 1048)};
  for (const GroupedShape& shape : ShapesOfGroups())
    all.push_back(SumsOfGroups(compute, shape.group_rows, shape.width));
  return all;
}

Scenarios StacksCopyAndExpand(DType compute) {
  return {StackCopies(compute, 1, 1, 1),
          StackCopies(compute, 5, 7, 19),
          StackCopies(compute, 3, 33, 264),
          Misaligned(StackCopies(compute, 2, 3, 16)),
          StackExpansions(compute, {1}, 1, 64),
          StackExpansions(compute, {0, 3, 0, 0, 1, 0}, 7, 192),
          StackExpansions(compute, {2, 0, 1}, 17, 1088),
          Misaligned(StackExpansions(compute, {0, 2}, 3, 64))};
}

// A GPU's tiles have 32 rows and ranks, and its eight warps share out 256
// columns or 128 rows at a time. The last expert has more than its slots.
Scenarios LoraDropoutBothWays(DType compute) {
  return {LoraWithDropout(compute, {{1}, 8, 1, 4}),
          LoraWithDropout(compute, {{33}, 24, 3, 12, 0.05F}),
          LoraWithDropout(compute, {{5}, 520, 2, 4}),
          LoraWithDropout(compute, {{9}, 16, 2, 36, 0.9F}),
          LoraWithDropout(compute, {{7}, 19, 3, 3}),
          LoraWithDropout(compute, {{0, 2, 0, 1, 141}, 8, 2, 4}),
          Misaligned(LoraWithDropout(compute, {{3, 0, 9}, 16, 2, 8}))};
}

Scenarios CrossEntropyWithMaskAndPadding(DType compute) {
  Scenarios all = {Misaligned(Classifier(compute, 7, 61, true)),
                   Classifier(compute, 1, 151'936, true)};
  for (const auto& [tokens, vocab] : {Size{9, 2}, {200, 101}, {3, 50257}}) {
    for (const bool gradient : {false, true})
      all.push_back(Classifier(compute, tokens, vocab, gradient));
  }
  return all;
}

Scenarios LossesOfCappedLogits(DType compute) {
  return {CappedLogits(compute, 5, 2), CappedLogits(compute, 3, 2500),
          Misaligned(CappedLogits(compute, 4, 61)),
          CappedDistillation(compute, 5, 259),
          Misaligned(CappedDistillation(compute, 3, 61))};
}

Scenarios StoredFactorsAndScalesOfPicks(DType compute) {
  return {StoredFactor(compute, 5, 72), StoredFactor(compute, 3, 19),
          PickScaling(compute, {1, 1, 1}), PickScaling(compute, {70, 33, 3}),
          PickScaling(compute, {1100, 4, 2})};
}

Scenarios NaNReachesTheLoss(DType compute) {
  return {[=](Workbench& bench) {
    for (const float cap : {0.0F, 30.0F}) {
      bench.Run(CrossEntropy{.logits = bench.Values(compute, 1, {1, NAN, 2}),
                             .vocab_size = 3,
                             .targets = bench.Values(DType::kI32, 1, {0}),
                             .losses = bench.Normal(DType::kF32, 1, 1),
                             .logit_cap = cap});
    }
  }};
}

Scenarios SumsAddToTheirTotal(DType /*compute*/) {
  return {Sums(1), Sums(259), Sums(140'001), Sums(9000), Misaligned(Sums(64))};
}

Scenarios UpdatesClipSkipAndRescale(DType compute) {
  return {Updates(compute, 33'003, 0), Updates(compute, 33'003, 2),
          Updates(compute, 4104, 2), Misaligned(Updates(compute, 64, 0))};
}

Scenarios CompactUpdatesRoundStochastically(DType /*compute*/) {
  return {CompactUpdates(33'003), CompactUpdates(4104),
          Misaligned(CompactUpdates(64))};
}

}  // namespace

std::vector<ConformanceCase> ConformanceSuite() {
#define CASE(name) (ConformanceCase{#name, name})
  return {CASE(ConversionsRoundExactly),
          CASE(ConversionsKeepTiesOverflowAndNaN),
          CASE(ProductsAcrossBlockEdges),
          CASE(ProductsOfRandomShapes),
          CASE(RowSums),
          CASE(EpiloguesOfMatMuls),
          CASE(GatedEpilogues),
          CASE(Fp8GatedEpilogues),
          CASE(ResidualStreamInTheComputeType),
          CASE(ScalesOffsetsAndPartialRope),
          CASE(GatheredRows),
          CASE(PreferencePairs),
          CASE(PolicyGradients),
          CASE(HeadNormsWithRope),
          CASE(Fp8RoundsEveryValueAndMovesItsScales),
          CASE(Fp8LinearLayersAndSwiGlu),
          CASE(Fp8FromNorms),
          CASE(GradientsInTheComputeType),
          CASE(Nf4WithBlocksAcrossRows),
          CASE(BackwardThroughFrozenLayers),
          CASE(EmbeddingsWithRepeatedAndPaddingTokens),
          CASE(NormsOfTheResidualStream),
          CASE(NormsOfEachHeadWithGradientInPlace),
          CASE(ActivationsFromTinyToSaturated),
          CASE(ClampedSwiGluAtItsLimits),
          CASE(RopeBothWays),
          CASE(AttentionWithGroupsWindowsAndDocuments),
          CASE(AttentionOverManyTiles),
          CASE(AttentionWithAlignedHeads),
          CASE(AttentionAtTileEdges),
          CASE(AttentionAtTileEdgesOfWideHeads),
          CASE(HeadsOfUpTo512),
          CASE(AttentionThatWritesFp8),
          CASE(AttentionWithSinks),
          CASE(DecodingFromCachedKeys),
          CASE(SinksJoinTheSoftmax),
          CASE(DeltaRuleWithGroupsAndDocuments),
          CASE(DeltaRuleFromAState),
          CASE(DeltaNetConvolutionAndGates),
          CASE(RoutingWithTiesAndNaN),
          CASE(PicksSortByExpertAndToken),
          CASE(ExpertsCombineBothWays),
          CASE(BalanceOfEachDocumentWithoutPadding),
          CASE(GroupedMatMuls),
          CASE(GroupedGatedEpilogues),
          CASE(GroupedGradientsOfWeights),
          CASE(RowSumsOfEachGroup),
          CASE(StacksCopyAndExpand),
          CASE(LoraDropoutBothWays),
          CASE(CrossEntropyWithMaskAndPadding),
          CASE(LossesOfCappedLogits),
          CASE(StoredFactorsAndScalesOfPicks),
          CASE(NaNReachesTheLoss),
          CASE(DistillationBothWaysAcrossVocabularies),
          CASE(SumsAddToTheirTotal),
          CASE(UpdatesClipSkipAndRescale),
          CASE(CompactUpdatesRoundStochastically)};
#undef CASE
}

}  // namespace lockstep
