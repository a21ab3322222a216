#include "kernels/selftest/fp8_scenarios.h"

#include <cmath>

#include "base/half.h"

namespace lockstep {
namespace {

// Hopper's Tensor Cores keep about 14 bits of an FP8 matmul's partial sums.
constexpr double kFp8SumNoise = 2e-3;

// Fills in the outputs and runs it.
QuantizeFp8 Quantized(Workbench& bench, QuantizeFp8 op, DType format,
                      float scale) {
  op.out = bench.Output(format, op.in.rows, op.cols());
  op.transposed = bench.Output(format, op.cols(), op.in.rows);
  op.scaling =
      bench.Values(DType::kF32, 1, {scale, 0.5, 1, 1}).As<Fp8Scaling>();
  bench.Run(op);
  return op;
}

MatMul Fp8Product(const Tensor& a, const Fp8Scaling* a_scaling, const Tensor& b,
                  const Fp8Scaling* b_scaling, const Tensor& out) {
  return {.a = a,
          .b = b,
          .transpose_b = true,
          .out = out,
          .a_scaling = a_scaling,
          .b_scaling = b_scaling};
}

}  // namespace

Scenario Fp8Linear(int64_t tokens, int64_t inputs, int64_t outputs) {
  return [=](Workbench& bench) {
    constexpr DType kBf16 = DType::kBF16;
    bench.AllowNoise(kFp8SumNoise);
    const auto x = Quantized(bench, {.in = bench.Normal(kBf16, tokens, inputs)},
                             DType::kE4M3, 0x1p-5F);
    const auto w =
        Quantized(bench, {.in = bench.Normal(kBf16, outputs, inputs, 0.1)},
                  DType::kE4M3, 0x1p-9F);
    const auto dy =
        Quantized(bench, {.in = bench.Normal(kBf16, tokens, outputs, 0.3)},
                  DType::kE5M2, 0x1p-11F);
    MatMul forward = Fp8Product(x.out, x.scaling, w.out, w.scaling,
                                bench.Output(kBf16, tokens, outputs));
    bench.Run(forward);
    forward.out = bench.Output(kBf16, tokens, outputs);
    forward.bias = bench.Normal(kBf16, 1, outputs, 0.1);
    forward.addend = bench.Normal(kBf16, tokens, outputs, 0.1);
    bench.Run(forward);
    bench.Run(Fp8Product(dy.out, dy.scaling, w.transposed, w.scaling,
                         bench.Output(kBf16, tokens, inputs)));
    for (const DType gradients : {DType::kF32, kBf16}) {
      MatMul d_weight =
          Fp8Product(dy.transposed, dy.scaling, x.transposed, x.scaling,
                     bench.Normal(gradients, outputs, inputs));
      d_weight.accumulate = true;
      bench.Run(d_weight);
    }
  };
}

Scenario Fp8Rounding() {
  return [](Workbench& bench) {
    std::vector<double> values(1 << 16);
    for (size_t bits = 0; bits < values.size(); ++bits) {
      const float value = Bf16ToFloat(static_cast<uint16_t>(bits));
      values[bits] = std::isnan(value) ? 0 : value;
    }
    const Tensor in = bench.Values(DType::kBF16, 256, values);
    for (const DType format : {DType::kE4M3, DType::kE5M2})
      Quantized(bench, {.in = in}, format, 1);
    bench.AllowNoDifference();
  };
}

Scenario SwiGluInFp8(int64_t tokens, int64_t width) {
  return [=](Workbench& bench) {
    using Source = QuantizeFp8::Source;
    // The largest value is rounded to BF16 first.
    bench.AllowNoise(Epsilon(DType::kBF16));
    const Tensor in = bench.Normal(DType::kBF16, tokens, 2 * width, 2);
    Quantized(bench, {Source::kSwiGlu, in}, DType::kE4M3, 0x1p-3F);
    Quantized(bench,
              {Source::kSwiGluGradient, in,
               bench.Normal(DType::kBF16, tokens, width)},
              DType::kE5M2, 0x1p-8F);
  };
}

Scenario Fp8ScalingUpdates(int64_t count) {
  return [=](Workbench& bench) {
    for (const int64_t skipped : {0, 1}) {
      std::vector<double> fields;
      for (int64_t i = 0; i < 3 * count; ++i) {
        // Some were never seen, and some are exactly at their limit.
        const auto magnitude = [&] {
          return i % count % 5 == 0
                     ? 0
                     : std::ldexp(
                           bench.random().Between(1, 4),
                           static_cast<int>(bench.random().Between(-30, 20)));
        };
        fields.insert(fields.end(), {1, magnitude(), magnitude(),
                                     i % 2 == 0 ? 256.0 : 4096.0});
      }
      bench.Run(
          UpdateFp8Scalings{bench.Values(DType::kF32, 3, fields), 1, 0.75F,
                            bench.Scalars(UpdateState{.skipped = skipped})});
    }
    bench.AllowNoDifference();
  };
}

}  // namespace lockstep
