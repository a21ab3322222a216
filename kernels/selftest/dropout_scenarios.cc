#include "kernels/selftest/dropout_scenarios.h"

#include <algorithm>
#include <numeric>

namespace lockstep {
namespace {

Tensor RandomIntegers(Workbench& bench, int64_t count, int64_t low,
                      int64_t high) {
  std::vector<double> values(count);
  for (double& value : values)
    value = static_cast<double>(bench.random().Between(low, high));
  return bench.Values(DType::kI32, 1, values);
}

DropoutMasks RandomMasks(Workbench& bench, const DropoutShape& shape,
                         int64_t rows) {
  const bool has_experts = shape.group_rows.size() > 1;
  const int64_t tokens = has_experts ? CeilDiv(rows, 2) : rows;
  DropoutMasks masks{
      .keys = RandomIntegers(bench, tokens, INT32_MIN, INT32_MAX),
      .layer_seed = bench.random().Bits(),
      .modules = shape.modules,
      .rank = shape.rank,
      .rate = shape.rate};
  if (!has_experts) return masks;
  masks.tokens = RandomIntegers(bench, rows, 0, tokens - 1);
  std::vector<double> ends(shape.group_rows.size());
  std::partial_sum(shape.group_rows.begin(), shape.group_rows.end(),
                   ends.begin());
  masks.ends = bench.Values(DType::kI32, 1, ends);
  return masks;
}

}  // namespace

Scenario LoraWithDropout(DType compute, const DropoutShape& shape) {
  return [=](Workbench& bench) {
    bench.AllowNoise(1e-5);
    const int64_t experts = std::ssize(shape.group_rows);
    const int64_t rows =
        std::reduce(shape.group_rows.begin(), shape.group_rows.end());
    const DropoutMasks masks = RandomMasks(bench, shape, rows);
    const Range ranks{0, masks.ranks()};
    const int64_t padded = RoundUp(ranks.end, 8);
    // As in a layer's weight, other rows lie between the experts'.
    const TensorStack a =
        TensorStack::Of(
            bench.Normal(compute, experts * (ranks.end + 1), shape.width),
            experts)
            .Rows(ranks);
    const Tensor x = bench.Normal(compute, rows, shape.width);
    bench.Run(LoraProjection{masks, x, a, bench.Output(compute, rows, padded),
                             /*scale=*/0.7F});
    const Tensor d_u = bench.Normal(compute, rows, padded).Cols(ranks);
    bench.Run(LoraInputGradient{masks, d_u, a,
                                bench.Normal(compute, rows, shape.width)});
    for (const bool accumulate : {false, true}) {
      for (const DType type : {DType::kF32, compute}) {
        const Tensor d_a =
            accumulate ? bench.Normal(type, experts * ranks.end, shape.width)
                       : bench.Output(type, experts * ranks.end, shape.width);
        bench.Run(LoraWeightGradient{
            masks, x, d_u, TensorStack::Of(d_a, experts), accumulate});
        if (compute == DType::kF32) break;
      }
    }
  };
}

std::vector<Scenario> DropoutSelfTest(DType compute, int64_t rank) {
  // This is past a tile's edge, and aligned alike.
  rank = std::min(rank, 36 + rank % 4);
  return {LoraWithDropout(compute, {{40}, 72, 2, rank}),
          LoraWithDropout(compute, {{3, 0, 9}, 16, 1, rank})};
}

}  // namespace lockstep
