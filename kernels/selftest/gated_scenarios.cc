#include "kernels/selftest/gated_scenarios.h"

#include <cmath>

#include "kernels/selftest/fp8_scenarios.h"

namespace lockstep {
namespace {

Fp8Scaling* ScalingBy(Workbench& bench, double scale) {
  return bench.Values(DType::kF32, 1, {scale, 0, 0, 0}).As<Fp8Scaling>();
}

}  // namespace

Scenario GatedMatMuls(DType compute, Activation activation,
                      const GatedShape& shape) {
  return [=](Workbench& bench) {
    using Epilogue = MatMul::Epilogue;
    const auto [tokens, width, mlp_width] = shape;
    // A sum that rounds the other way moves its activation by as much.
    bench.AllowNoise(std::max(2 * Epsilon(compute), 1e-5));
    const double spread = SpreadFor(activation);
    const double deviation = spread / std::sqrt(width);
    const Tensor x = bench.Normal(compute, tokens, width);
    bench.Run(
        MatMul{.a = x,
               .b = bench.Normal(compute, 2 * mlp_width, width, deviation),
               .transpose_b = true,
               .out = bench.Output(compute, tokens, 2 * mlp_width),
               .epilogue = Epilogue::kGated,
               .aux = bench.Output(compute, tokens, mlp_width),
               .activation = activation});
    const Tensor down = bench.Normal(compute, width, mlp_width, deviation);
    for (const bool recomputes : {false, true}) {
      bench.Run(MatMul{
          .a = x,
          .b = down,
          .out = recomputes ? bench.Output(compute, tokens, mlp_width)
                            : bench.Workspace(tokens, mlp_width, compute),
          .epilogue = recomputes ? Epilogue::kGatedGradientAndValue
                                 : Epilogue::kGatedGradient,
          .aux = bench.Normal(compute, tokens, 2 * mlp_width, spread),
          .activation = activation});
    }
  };
}

Scenario GatedMatMulsInFp8(const GatedShape& shape) {
  return [=](Workbench& bench) {
    using Epilogue = MatMul::Epilogue;
    constexpr DType kBf16 = DType::kBF16;
    const auto [tokens, width, mlp_width] = shape;
    // That also covers the 14 bits of a fast sum.
    bench.AllowNoise(2 * Epsilon(kBf16));
    const Fp8Scaling* a_scaling = ScalingBy(bench, 0.5);
    const Fp8Scaling* b_scaling = ScalingBy(bench, 0x1p-4);
    const double deviation = 32 / std::sqrt(width);
    bench.Run(MatMul{
        .a = bench.Normal(DType::kE4M3, tokens, width),
        .b = bench.Normal(DType::kE4M3, 2 * mlp_width, width, deviation),
        .transpose_b = true,
        .out = bench.Output(kBf16, tokens, 2 * mlp_width),
        .epilogue = Epilogue::kGated,
        .fp8 = BothLayouts(bench, DType::kE4M3, tokens, mlp_width, 0x1p-4F),
        .a_scaling = a_scaling,
        .b_scaling = b_scaling,
        .fast_accumulation = true});
    bench.Run(MatMul{
        .a = bench.Normal(DType::kE5M2, tokens, width),
        .b = bench.Normal(DType::kE4M3, mlp_width, width, deviation),
        .transpose_b = true,
        .out = bench.Workspace(tokens, mlp_width, kBf16),
        .epilogue = Epilogue::kGatedGradient,
        .aux = bench.Normal(kBf16, tokens, 2 * mlp_width),
        .fp8 = BothLayouts(bench, DType::kE5M2, tokens, 2 * mlp_width, 0x1p-4F),
        .a_scaling = a_scaling,
        .b_scaling = b_scaling});
  };
}

}  // namespace lockstep
