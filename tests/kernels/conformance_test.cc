// Every op, on every back end and in every precision, against the reference.
#include <algorithm>
#include <cmath>

#include "kernels/cpu/cpu_device.h"
#include "kernels/reference/reference_device.h"
#include "tests/kernels/emulated_bf16.h"
#include "tests/kernels/workbench.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using cpu::InstructionSet;
constexpr DType kWide = DType::kF32;

struct Backend {
  std::string name;
  DType dtype;
  InstructionSet instruction_set;
  bool emulate_bf16 = false;
};

std::vector<Backend> Backends() {
  std::vector<Backend> backends = {
      {"avx512_bf16_BF16", DType::kBF16, InstructionSet::kAvx512Bf16},
      {"emulated_avx512_bf16_BF16", DType::kBF16, cpu::BestInstructionSet(),
       true}};
  for (const InstructionSet set :
       {InstructionSet::kBaseline, InstructionSet::kAvx2,
        InstructionSet::kAvx512}) {
    for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
      backends.push_back(
          {fmt::format("{}_{}", cpu::NameOf(set), NameOf(dtype)), dtype, set});
    }
  }
  return backends;
}

class Conformance : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (GetParam().instruction_set > cpu::BestInstructionSet()) {
      GTEST_SKIP() << "this processor lacks "
                   << cpu::NameOf(GetParam().instruction_set);
    }
  }

  static DType Compute() { return GetParam().dtype; }

  void Check(const std::function<void(Workbench&)>& scenario) {
    SCOPED_TRACE(fmt::format("scenario {}", ++seed_));
    const auto with_threads = [&](int threads) {
      CpuOptions options{.threads = threads,
                         .instruction_set = GetParam().instruction_set};
      if (GetParam().emulate_bf16)
        options.bf16_kernel = EmulatedBf16TileKernel();
      return CreateCpuDevice(options);
    };
    const std::array devices = {CreateReferenceDevice(), with_threads(3),
                                with_threads(1)};
    std::array benches = {Workbench(*devices[0], seed_),
                          Workbench(*devices[1], seed_),
                          Workbench(*devices[2], seed_)};
    for (Workbench& bench : benches) scenario(bench);
    benches[1].ExpectCloseTo(benches[0]);
    benches[1].ExpectSameBitsAs(benches[2]);
  }

 private:
  uint64_t seed_ = 0;
};

INSTANTIATE_TEST_SUITE_P(Cpu, Conformance, testing::ValuesIn(Backends()),
                         [](const auto& test) { return test.param.name; });

Tensor RandomIndexes(Workbench& bench, int64_t count, int64_t low,
                     int64_t high) {
  std::vector<double> values(count);
  for (double& value : values)
    value = static_cast<double>(bench.random().Between(low, high));
  return bench.Values(DType::kI32, 1, values);
}

TEST_P(Conformance, ZeroAndConvertRoundExactly) {
  for (const auto& shape : {std::pair{1, 1}, {1, 70'001}, {67, 1031}}) {
    Check([&](Workbench& bench) {
      const auto [rows, cols] = shape;
      bench.Run(Zero{bench.Normal(Compute(), rows, cols)});
      const Tensor narrow = bench.Output(Compute(), rows, cols);
      bench.Run(Convert{bench.Normal(kWide, rows, cols), narrow});
      // Compared as FP32, so a wrong last bit of the narrow value shows.
      bench.Run(Convert{narrow, bench.Output(kWide, rows, cols)});
    });
  }
}

TEST_P(Conformance, ConvertKeepsTiesOverflowAndNaN) {
  for (const double value :
       {1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11, 65519.0, 65520.0,
        -1e6, 0x3p-25, 3.4e38, double{INFINITY}, double{NAN}}) {
    Check([&](Workbench& bench) {
      const Tensor narrow = bench.Output(Compute(), 1, 19);
      bench.Run(Convert{bench.Normal(kWide, 1, 19, 0, value), narrow});
      bench.Run(Convert{narrow, bench.Output(kWide, 1, 19)});
    });
  }
}

void Multiply(Workbench& bench, DType dtype, std::array<int64_t, 3> shape,
              int variant) {
  const auto [m, n, k] = shape;
  MatMul op{.transpose_a = (variant & 1) != 0,
            .transpose_b = (variant & 2) != 0};
  op.a = op.transpose_a ? bench.Normal(dtype, k, m) : bench.Normal(dtype, m, k);
  op.b = op.transpose_b ? bench.Normal(dtype, n, k) : bench.Normal(dtype, k, n);
  const int64_t ending = bench.random().Between(0, 3);
  op.accumulate = ending == 0;
  if (ending == 1) op.bias = bench.Normal(dtype, 1, n);
  op.out = op.accumulate ? bench.Normal(kWide, m, n)
                         : bench.Output(ending == 2 ? kWide : dtype, m, n);
  bench.AllowNoise(1e-5);
  bench.Run(op);
}

TEST_P(Conformance, MatMulAcrossBlockEdges) {
  using Shape = std::array<int64_t, 3>;
  for (const Shape& shape :
       {Shape{1, 1, 1}, Shape{6, 64, 32}, Shape{1061, 5, 9}, Shape{7, 531, 11},
        Shape{13, 19, 1027}, Shape{50, 17, 513}}) {
    for (int variant = 0; variant < 4; ++variant)
      Check([&](Workbench& bench) {
        Multiply(bench, Compute(), shape, variant);
      });
  }
}

TEST_P(Conformance, MatMulOfRandomShapes) {
  for (int i = 0; i < 48; ++i) {
    Check([&](Workbench& bench) {
      Random& random = bench.random();
      Multiply(
          bench, Compute(),
          {random.Between(1, 30), random.Between(1, 80), random.Between(1, 40)},
          i % 4);
    });
  }
}

TEST_P(Conformance, AddRows) {
  for (const auto& shape : {std::pair{1, 1}, {33, 7}, {5, 391}}) {
    Check([&](Workbench& bench) {
      bench.Run(AddRows{bench.Normal(Compute(), shape.first, shape.second),
                        bench.Normal(kWide, 1, shape.second)});
    });
  }
}

TEST_P(Conformance, EmbeddingWithRepeatedAndPaddingTokens) {
  for (const int64_t width : {1, 37, 300}) {
    for (const bool learned_positions : {false, true}) {
      Check([&](Workbench& bench) {
        const Tensor tokens = RandomIndexes(bench, 131, 0, 10);
        const Tensor positions = RandomIndexes(bench, 131, 0, 6);
        const auto positions_table = [&](DType dtype) {
          return learned_positions ? bench.Normal(dtype, 7, width) : Tensor();
        };
        bench.Run(EmbeddingForward{
            tokens, positions, bench.Normal(Compute(), 11, width),
            positions_table(Compute()), bench.Output(kWide, 131, width)});
        bench.Run(EmbeddingBackward{
            tokens, positions, bench.Normal(kWide, 131, width),
            bench.Normal(kWide, 11, width), positions_table(kWide),
            learned_positions ? -1 : 4});
      });
    }
  }
}

TEST_P(Conformance, NormOfTheResidualStream) {
  for (const auto& shape : {std::pair{1, 3}, {3, 72}, {70, 517}}) {
    for (const NormKind kind : {NormKind::kLayerNorm, NormKind::kRmsNorm}) {
      Check([&](Workbench& bench) {
        const auto [rows, width] = shape;
        const bool layer = kind == NormKind::kLayerNorm;
        const NormForward op{
            .kind = kind,
            .epsilon = 1e-3,
            .x = bench.Normal(kWide, rows, width, 2, 5),
            .addend = bench.Normal(Compute(), rows, width),
            .sum = bench.Output(kWide, rows, width),
            .weight = bench.Normal(Compute(), 1, width),
            .bias = layer ? bench.Normal(Compute(), 1, width) : Tensor(),
            .out = bench.Output(Compute(), rows, width),
            .stats = bench.Output(kWide, rows, 2)};
        bench.Run(op);
        bench.Run(NormBackward{
            .kind = kind,
            .x = op.sum,
            .weight = op.weight,
            .stats = op.stats,
            .d_out = bench.Normal(Compute(), rows, width),
            .d_residual = bench.Normal(kWide, rows, width),
            .d_x = bench.Output(Compute(), rows, width),
            .d_weight = bench.Normal(kWide, 1, width),
            .d_bias = layer ? bench.Normal(kWide, 1, width) : Tensor()});
      });
    }
  }
}

TEST_P(Conformance, NormOfEachHeadWithGradientInPlace) {
  for (const int64_t head_size : {6, 64}) {
    Check([&](Workbench& bench) {
      const int64_t cols = 3 * head_size;
      const NormForward op{.epsilon = 1e-6,
                           .x = bench.Normal(Compute(), 41, cols),
                           .weight = bench.Normal(Compute(), 1, head_size),
                           .out = bench.Output(Compute(), 41, cols),
                           .stats = bench.Output(kWide, 41, 6)};
      const Tensor gradient = bench.Normal(Compute(), 41, cols);
      bench.Run(op);
      bench.Run(NormBackward{.x = op.x,
                             .weight = op.weight,
                             .stats = op.stats,
                             .d_out = gradient,
                             .d_x = gradient,
                             .d_weight = bench.Normal(kWide, 1, head_size)});
    });
  }
}

TEST_P(Conformance, ActivationsFromTinyToSaturated) {
  for (const Activation kind :
       {Activation::kGeluTanh, Activation::kGeluErf, Activation::kSwiGlu}) {
    for (const double deviation : {0.01, 2.0, 50.0}) {
      Check([&](Workbench& bench) {
        const Tensor in = bench.Normal(
            Compute(), 140, kind == Activation::kSwiGlu ? 2 * 251 : 251,
            deviation);
        bench.Run(
            ActivationForward{kind, in, bench.Output(Compute(), 140, 251)});
        bench.Run(ActivationBackward{kind, in,
                                     bench.Normal(Compute(), 140, 251), in});
      });
    }
  }
}

TEST_P(Conformance, RopeBothWays) {
  for (const int64_t head_size : {2, 22, 128}) {
    for (const bool inverse : {false, true}) {
      Check([&](Workbench& bench) {
        bench.Run(Rope{bench.Normal(Compute(), 97, 3 * head_size),
                       RandomIndexes(bench, 97, 0, 8),
                       bench.Normal(kWide, 9, head_size), inverse});
      });
    }
  }
}

struct AttentionCase {
  int64_t sequences, length, heads, key_heads, head_size, window;
  double chance_of_new_document;
  double deviation = 1;
};

void Attend(Workbench& bench, DType dtype, const AttentionCase& shape) {
  const int64_t tokens = shape.sequences * shape.length;
  const int64_t width = shape.heads * shape.head_size;
  const int64_t key_width = shape.key_heads * shape.head_size;
  std::vector<double> positions(tokens);
  for (int64_t i = 0; i < tokens; ++i) {
    const bool starts = i % shape.length == 0 ||
                        bench.random().Uniform() < shape.chance_of_new_document;
    positions[i] = starts ? 0 : positions[i - 1] + 1;
  }
  const AttentionForward op{
      .q = bench.Normal(dtype, tokens, width, shape.deviation),
      .k = bench.Normal(dtype, tokens, key_width),
      .v = bench.Normal(dtype, tokens, key_width),
      .positions = bench.Values(DType::kI32, 1, positions),
      .sequence_length = shape.length,
      .head_size = shape.head_size,
      .window = shape.window,
      .out = bench.Output(dtype, tokens, width),
      .log_sum_exp = bench.Output(kWide, tokens, shape.heads)};
  // Weights may be rounded to the operands' type for their products, and
  // backward reads the rounded output. Larger scores also lose more to FP32.
  bench.AllowNoise((Epsilon(dtype) + 3e-6) * shape.deviation);
  bench.Run(op);
  bench.Run(AttentionBackward{op, bench.Normal(dtype, tokens, width),
                              bench.Output(dtype, tokens, width),
                              bench.Output(dtype, tokens, key_width),
                              bench.Output(dtype, tokens, key_width),
                              bench.Workspace(tokens, 2 * width)});
}

TEST_P(Conformance, AttentionWithGroupsWindowsAndDocuments) {
  for (const AttentionCase& shape : {AttentionCase{20, 2, 1, 1, 1, 0, 0},
                                     {3, 17, 6, 2, 10, 0, 0.2},
                                     {2, 33, 2, 2, 64, 5, 0},
                                     {1, 40, 2, 1, 130, 0, 0},
                                     {1, 97, 1, 1, 7, 2, 0.05}}) {
    Check([&](Workbench& bench) { Attend(bench, Compute(), shape); });
  }
}

TEST_P(Conformance, AttentionOverManyTiles) {
  for (const AttentionCase& shape : {AttentionCase{1, 401, 1, 1, 4, 0, 0, 4},
                                     {1, 391, 2, 1, 3, 200, 0.003}}) {
    Check([&](Workbench& bench) { Attend(bench, Compute(), shape); });
  }
}

TEST_P(Conformance, CrossEntropyWithMaskAndPadding) {
  for (const auto& shape : {std::pair{1, 2}, {200, 101}, {3, 50257}}) {
    for (const bool gradient : {false, true}) {
      Check([&](Workbench& bench) {
        const auto [tokens, vocab] = shape;
        CrossEntropy op{.logits = bench.Normal(Compute(), tokens,
                                               RoundUp(vocab, 64), 4, -100),
                        .vocab_size = vocab,
                        .targets = RandomIndexes(
                            bench, tokens, tokens > 3 ? kIgnoredTarget : 0,
                            std::min(vocab - 1, 4)),
                        .losses = bench.Output(kWide, 1, tokens)};
        if (gradient) {
          op.inputs = bench.Scalars(StepInputs{.trained_tokens = 37});
          op.state = bench.Scalars(UpdateState{.loss_scale = 1024});
        }
        bench.Run(op);
      });
    }
  }
}

TEST_P(Conformance, NaNReachesTheLoss) {
  Check([&](Workbench& bench) {
    bench.Run(CrossEntropy{.logits = bench.Values(Compute(), 1, {1, NAN, 2}),
                           .vocab_size = 3,
                           .targets = bench.Values(DType::kI32, 1, {0}),
                           .losses = bench.Normal(kWide, 1, 1)});
  });
}

TEST_P(Conformance, SumsAddToTheirTotal) {
  for (const int64_t count : {1, 259, 140'001}) {
    Check([&](Workbench& bench) {
      const Tensor in = bench.Normal(kWide, 1, count, 1, 2);
      bench.Run(Sum{in, false, bench.Scalars(5.0)});
      bench.Run(Sum{in, true, bench.Scalars(5.0)});
    });
  }
}

TEST_P(Conformance, UpdatesClipSkipAndRescale) {
  for (const int64_t growth_steps : {0, 2}) {
    Check([&](Workbench& bench) {
      constexpr int64_t kCount = 33'003;
      const Tensor master = bench.Normal(kWide, 1, kCount);
      AdamW op{.master = master,
               .moment1 = bench.Normal(kWide, 1, kCount),
               .moment2 = bench.Normal(kWide, 1, kCount, 0.1, 1),
               .weights = Compute() == kWide
                              ? master
                              : bench.Normal(Compute(), 1, kCount),
               .beta1 = 0.9,
               .beta2 = 0.95,
               .epsilon = 1e-3,
               .weight_decay = 0.1,
               .inputs = bench.Scalars(StepInputs{.learning_rate = 0.05})};
      UpdateState* state = bench.Scalars(UpdateState{.loss_scale = 8});
      op.state = state;
      for (const double squares :
           {4.0, 1e4, double{INFINITY}, 9.0, double{NAN}, 1.0, 400.0, 0.0}) {
        op.gradients = bench.Normal(kWide, 1, kCount, 8);
        bench.Run(PlanUpdate{bench.Scalars(squares),
                             growth_steps == 0 ? 0.0 : 1.0, op.beta1, op.beta2,
                             growth_steps, state});
        bench.Run(op);
      }
    });
  }
}

}  // namespace
}  // namespace lockstep
