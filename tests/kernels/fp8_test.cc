// FP8 against PyTorch, by tests/golden/fp8.json. The conformance suite holds
// each back end to the same rounding.
#include "base/fp8.h"

#include <array>
#include <cmath>

#include "base/half.h"
#include "base/json.h"
#include "kernels/cpu/cpu_device.h"
#include "tests/support/device_tensors.h"
#include "tests/support/files.h"

namespace lockstep {
namespace {

Json Fp8Golden() {
  return ValueOf(ReadJsonObject(SourcePath("tests/golden/fp8.json")));
}

TEST(Fp8, RoundsEveryBf16ValueAsTorchDoes) {
  const Json golden = Fp8Golden();
  for (const auto& [format, round] :
       {std::pair{"e4m3", &FloatToE4m3}, {"e5m2", &FloatToE5m2}}) {
    std::vector<int> want(1 << 16);
    for (const Json& change : golden[format])
      std::fill(want.begin() + change[0].get<int>(), want.end(), change[1]);
    for (int bits = 0; bits < std::ssize(want); ++bits)
      ASSERT_EQ(round(Bf16ToFloat(bits)), want[bits])
          << format << " of " << std::hex << bits;
  }
}

TEST(Fp8, ALinearLayerWithDelayedScalesFollowsPyTorch) {
  const Json golden = Fp8Golden()["linear"];
  const auto cpu = CreateCpuDevice({.threads = 2});
  DeviceTensors tensors(*cpu);
  const Tensor table =
      tensors.New(DType::kF32, 1, 3 * sizeof(Fp8Scaling) / sizeof(float));
  const std::array formats = {DType::kE4M3, DType::kE4M3, DType::kE5M2};
  for (size_t i = 0; i < formats.size(); ++i)
    table.As<Fp8Scaling>()[i] = Fp8Scaling::For(formats[i], 0);
  for (const Json& step : golden["steps"]) {
    const auto quantized = [&](int which, int64_t cols) {
      const QuantizeFp8 op{
          .in =
              tensors.Fill(tensors.New(DType::kBF16, 16, cols),
                           [&](int64_t i) {
                             return golden["tensors"][which][i].get<double>() *
                                    step["growth"].get<double>();
                           }),
          .out = tensors.New(formats.at(which), 16, cols),
          .transposed = tensors.New(formats.at(which), cols, 16),
          .scaling = table.As<Fp8Scaling>() + which};
      tensors.stream().Run(op);
      return op;
    };
    const QuantizeFp8 x = quantized(0, 32);
    const QuantizeFp8 w = quantized(1, 32);
    const QuantizeFp8 dy = quantized(2, 16);
    const auto expect_product = [&](const char* name, MatMul op) {
      op.transpose_b = true;
      op.out = tensors.New(DType::kF32, op.a.rows, op.b.rows);
      tensors.stream().Run(op);
      const std::vector<double> want = step[name];
      EXPECT_THAT(tensors.Read(op.out),
                  testing::Pointwise(
                      testing::DoubleNear(1e-5 * std::ranges::max(want)), want))
          << name << " at " << step["growth"];
    };
    expect_product("y", {.a = x.out,
                         .b = w.out,
                         .a_scaling = x.scaling,
                         .b_scaling = w.scaling});
    expect_product("dx", {.a = dy.out,
                          .b = w.transposed,
                          .a_scaling = dy.scaling,
                          .b_scaling = w.scaling});
    expect_product("dw", {.a = dy.transposed,
                          .b = x.transposed,
                          .a_scaling = dy.scaling,
                          .b_scaling = x.scaling});
    tensors.stream().Run(
        UpdateFp8Scalings{.all = table, .decay = golden["decay"]});
  }
  EXPECT_OK(tensors.stream().Synchronize());
}

}  // namespace
}  // namespace lockstep
