#include "kernels/selftest/grouped_scenarios.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/mxfp4.h"
#include "base/nf4.h"
#include "kernels/selftest/gated_scenarios.h"

namespace lockstep {
namespace {

int64_t TotalRows(const std::vector<int64_t>& group_rows) {
  return std::reduce(group_rows.begin(), group_rows.end());
}

Tensor EndsOf(Workbench& bench, const std::vector<int64_t>& group_rows) {
  std::vector<double> ends(group_rows.size());
  std::partial_sum(group_rows.begin(), group_rows.end(), ends.begin());
  return bench.Values(DType::kI32, 1, ends);
}

struct StackShape {
  int64_t count, rows, cols, gap_rows;
};

// A deviation of NaN makes an output.
TensorStack NormalStack(Workbench& bench, DType dtype, const StackShape& shape,
                        double deviation = 1) {
  const int64_t spacing = shape.rows + shape.gap_rows;
  std::vector<double> values(shape.count * spacing * shape.cols, NAN);
  for (int64_t i = 0; i < std::ssize(values) && !std::isnan(deviation); ++i) {
    if (i / shape.cols % spacing < shape.rows)
      values[i] = deviation * bench.random().Normal();
  }
  const Tensor all = bench.Values(dtype, shape.count * spacing, values);
  return TensorStack::Of(all, shape.count).Rows({0, shape.rows});
}

StackShape StackFor(const GroupedShape& shape, int64_t rows, int64_t cols) {
  return {std::ssize(shape.group_rows), rows, cols, shape.gap_rows};
}

Tensor RandomBytes(Workbench& bench, int64_t rows, int64_t cols, int64_t low,
                   int64_t high) {
  std::vector<double> bytes(rows * cols);
  for (double& byte : bytes)
    byte = static_cast<double>(bench.random().Between(low, high));
  return bench.Values(DType::kU8, rows, bytes);
}

}  // namespace

Scenario GroupedProducts(DType compute, const GroupedShape& shape) {
  return [=](Workbench& bench) {
    const int64_t rows = TotalRows(shape.group_rows);
    bench.AllowNoise(1e-5);
    const Tensor ends = EndsOf(bench, shape.group_rows);
    const Tensor a = bench.Normal(compute, rows, shape.depth);
    for (const bool transposed : {true, false}) {
      GroupedMatMul op{
          .ends = ends,
          .a = a,
          .b = NormalStack(bench, compute,
                           transposed
                               ? StackFor(shape, shape.width, shape.depth)
                               : StackFor(shape, shape.depth, shape.width)),
          .transpose_b = transposed,
          .out = bench.Output(compute, rows, shape.width)};
      bench.Run(op);
      op.out = bench.Output(compute, rows, shape.width);
      if (transposed) {
        op.bias = bench.Normal(compute, ends.cols, shape.width);
      } else {
        op.scale = 0.3F;
      }
      bench.Run(op);
    }
  };
}

Scenario GroupedGatedMatMuls(DType compute, Activation activation,
                             const GroupedShape& shape) {
  return [=](Workbench& bench) {
    using Epilogue = MatMul::Epilogue;
    const int64_t rows = TotalRows(shape.group_rows);
    const int64_t width = shape.width;
    // A sum that rounds the other way moves its activation by as much.
    bench.AllowNoise(std::max(2 * Epsilon(compute), 1e-5));
    const double spread = SpreadFor(activation);
    const double deviation = spread / std::sqrt(shape.depth);
    const Tensor ends = EndsOf(bench, shape.group_rows);
    const Tensor x = bench.Normal(compute, rows, shape.depth);
    bench.Run(GroupedMatMul{
        .ends = ends,
        .a = x,
        .b = NormalStack(bench, compute,
                         StackFor(shape, 2 * width, shape.depth), deviation),
        .transpose_b = true,
        .bias = activation == Activation::kClampedSwiGlu
                    ? bench.Normal(compute, ends.cols, 2 * width)
                    : Tensor(),
        .out = bench.Output(compute, rows, 2 * width),
        .epilogue = Epilogue::kGated,
        .aux = bench.Output(compute, rows, width),
        .activation = activation});
    const TensorStack down = NormalStack(
        bench, compute, StackFor(shape, shape.depth, width), deviation);
    for (const bool recomputes : {false, true}) {
      bench.Run(GroupedMatMul{
          .ends = ends,
          .a = x,
          .b = down,
          .out = recomputes ? bench.Output(compute, rows, width)
                            : bench.Workspace(rows, width, compute),
          .epilogue = recomputes ? Epilogue::kGatedGradientAndValue
                                 : Epilogue::kGatedGradient,
          .aux = bench.Normal(compute, rows, 2 * width, spread),
          .activation = activation});
    }
  };
}

Scenario GroupedWeightGradients(DType compute, const GroupedShape& shape) {
  return [=](Workbench& bench) {
    const int64_t rows = TotalRows(shape.group_rows);
    bench.AllowNoise(1e-5);
    const Tensor ends = EndsOf(bench, shape.group_rows);
    const Tensor a = bench.Normal(compute, rows, shape.width);
    const Tensor b = bench.Normal(compute, rows, shape.depth);
    for (const DType gradients : {DType::kF32, compute}) {
      for (const bool accumulate : {false, true}) {
        const TensorStack out = NormalStack(
            bench, gradients, StackFor(shape, shape.width, shape.depth),
            accumulate ? 1 : NAN);
        bench.Run(GroupedWeightGradient{ends, a, b, out, accumulate});
      }
    }
  };
}

Scenario SumsOfGroups(DType compute, const std::vector<int64_t>& group_rows,
                      int64_t width) {
  return [=](Workbench& bench) {
    bench.Run(GroupedAddRows{
        EndsOf(bench, group_rows),
        bench.Normal(compute, TotalRows(group_rows), width),
        bench.Normal(DType::kF32, std::ssize(group_rows), width)});
  };
}

Scenario StackCopies(DType compute, int64_t count, int64_t rows, int64_t cols) {
  return [=](Workbench& bench) {
    bench.AllowNoDifference();
    bench.Run(
        CopyStack{NormalStack(bench, compute, {count, rows, cols, 0}),
                  NormalStack(bench, compute, {count, rows, cols, 2}, NAN)});
    const TensorStack wide =
        NormalStack(bench, compute, {count, rows + 1, 2 * cols, 1});
    bench.Run(
        CopyStack{.out = wide.Rows({1, rows + 1}).Cols({cols, 2 * cols})});
  };
}

Scenario StackExpansions(DType compute, const std::vector<int64_t>& group_rows,
                         int64_t rows, int64_t cols) {
  return [=](Workbench& bench) {
    using Format = DequantizeStack::Format;
    const Tensor ends = EndsOf(bench, group_rows);
    const StackShape out{ends.cols, rows, cols, 2};
    const int64_t all_rows = ends.cols * rows;
    const Tensor packed = RandomBytes(bench, all_rows, cols / 2, 0, 255);
    bench.Run(DequantizeStack{
        Format::kNf4, ends, packed,
        bench.Normal(DType::kF32, all_rows, cols / kNf4Block, 0.2, 1),
        NormalStack(bench, compute, out)});
    bench.Run(
        DequantizeStack{Format::kMxfp4, ends, packed,
                        RandomBytes(bench, all_rows, cols / kMxfp4Block,
                                    kMxfp4ScaleBias - 9, kMxfp4ScaleBias + 3),
                        NormalStack(bench, compute, out)});
  };
}

}  // namespace lockstep
