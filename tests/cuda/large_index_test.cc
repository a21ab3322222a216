// Every kernel on tensors that reach past 2^32 elements. Only their first and
// last blocks run, so the memory between is never touched.
#include <cmath>

#include "kernels/cuda/attention/kernels.h"
#include "tests/cuda/emulated_gpu.h"

namespace lockstep {
namespace {

using testing::DoubleNear;
using testing::Each;

class LargeIndexes : public testing::Test {
 protected:
  static constexpr int64_t kWidth = 1024;
  static constexpr int64_t kRows = (int64_t{1} << 22) + 64;

  LargeIndexes() { harness::RunOnlyEdgeBlocks(2); }

  // Not through the device, which would zero all of it.
  Tensor Huge(DType dtype, double last_row, int64_t rows = kRows,
              int64_t cols = kWidth) {
    void* data = nullptr;
    EXPECT_EQ(cudaMalloc(&data, rows * cols * SizeOf(dtype)), cudaSuccess);
    const Tensor tensor = Tensor::Dense(data, dtype, rows, cols);
    tensors_.Fill(Last(tensor), [&](int64_t /*index*/) { return last_row; });
    return tensor;
  }
  Tensor Small(DType dtype, double value, int64_t rows = 1,
               int64_t cols = kWidth) {
    return tensors_.Fill(tensors_.New(dtype, rows, cols),
                         [&](int64_t /*index*/) { return value; });
  }
  static Tensor Last(const Tensor& t) { return t.Rows({t.rows - 1, t.rows}); }
  static Tensor Flat(const Tensor& t) {
    return Tensor::Dense(t.data, t.dtype, 1, t.size());
  }
  std::vector<double> After(const Op& op, const Tensor& result) {
    tensors_.stream().Run(op);
    return tensors_.Read(Last(result));
  }

  std::unique_ptr<cuda::CudaDevice> gpu_ = EmulatedGpu();
  DeviceTensors tensors_{*gpu_};
};

TEST_F(LargeIndexes, Elementwise) {
  const Tensor wide = Huge(DType::kF32, 3);
  const Tensor half = Huge(DType::kBF16, 0);
  EXPECT_THAT(After(Convert{Flat(wide), Flat(half)}, half), Each(3));
  EXPECT_THAT(After(AddRows{Flat(half), Flat(wide)}, wide), Each(6));
  const Tensor out = Huge(DType::kBF16, 0);
  EXPECT_THAT(After(ActivationForward{Activation::kGeluErf, half, out}, out),
              Each(DoubleNear(3, 0.01)));
  EXPECT_THAT(
      After(ActivationBackward{Activation::kGeluErf, half, out, half}, half),
      Each(DoubleNear(3.036, 0.02)));
  const Tensor table = Small(DType::kF32, 0, 1, 64);
  EXPECT_THAT(After(Rope{out, tensors_.New(DType::kI32, 1, kRows), table}, out),
              Each(0));
}

TEST_F(LargeIndexes, Norm) {
  const Tensor out = Huge(DType::kBF16, 0);
  EXPECT_THAT(After(NormForward{.epsilon = 1e-9,
                                .x = Huge(DType::kF32, 5),
                                .weight = Small(DType::kBF16, 2),
                                .out = out,
                                .stats = Huge(DType::kF32, 0, kRows, 2)},
                    out),
              Each(2));
}

TEST_F(LargeIndexes, EmbeddingTable) {
  const Tensor ids = Small(DType::kI32, kRows - 1, 1, 2);
  const Tensor out = Small(DType::kF32, 0, 2);
  EXPECT_THAT(
      After(EmbeddingForward{ids, ids, Huge(DType::kBF16, 7), {}, out}, out),
      Each(7));
  const Tensor d_table = Huge(DType::kF32, 1);
  EXPECT_THAT(After(EmbeddingBackward{ids, ids, out, d_table, {}}, d_table),
              Each(15));
}

// As Gemma 4's per-layer embeddings are stored, updated and measured.
TEST_F(LargeIndexes, CompactTable) {
  const Tensor ids = Small(DType::kI32, kRows - 1, 1, 2);
  const Tensor d_table = Huge(DType::kBF16, 1);
  EXPECT_THAT(
      After(
          EmbeddingBackward{ids, ids, Small(DType::kBF16, 0.5, 2), d_table, {}},
          d_table),
      Each(2));
  const Tensor table = Huge(DType::kBF16, 5);
  EXPECT_THAT(
      After(AdamW{Flat(d_table), Flat(table), Flat(Huge(DType::kBF16, 0)),
                  Flat(Huge(DType::kBF16, 0)), Flat(table), 0, 0, 0, 0,
                  tensors_.Scalars(StepInputs{.learning_rate = 1}),
                  tensors_.Scalars(UpdateState{.gradient_factor = 1,
                                               .moment1_correction = 1,
                                               .moment2_correction = 1})},
            table),
      Each(4));
  EXPECT_THAT(After(Convert{.in = table,
                            .out = table,
                            .factor = Small(DType::kBF16, 3, 1, 1)},
                    table),
              Each(12));
}

TEST_F(LargeIndexes, GradientNorm) {
  // Blocks take spans of 8,192 in turn, and the eighth has the last.
  harness::RunOnlyEdgeBlocks(8);
  const Tensor total = Small(DType::kF64, 0, 1, 1);
  EXPECT_THAT(After(Sum{Flat(Huge(DType::kBF16, 3)), /*squares=*/true,
                        total.As<double>()},
                    total),
              Each(9 * kWidth));
}

TEST_F(LargeIndexes, Logits) {
  constexpr int64_t kTokens = 32'770;
  constexpr int64_t kVocab = 131'072;
  const Tensor logits = Huge(DType::kBF16, 1, kTokens, kVocab);
  const Tensor losses = tensors_.New(DType::kF32, 1, kTokens);
  const std::vector<double> gradient =
      After(CrossEntropy{logits, kVocab, tensors_.New(DType::kI32, 1, kTokens),
                         losses, tensors_.Scalars(StepInputs{}),
                         tensors_.Scalars(UpdateState{})},
            logits);
  EXPECT_EQ(gradient.front(), -1);
  EXPECT_EQ(gradient.back(), 1.0 / kVocab);
  EXPECT_NEAR(tensors_.Read(losses).back(), std::log(kVocab), 1e-5);
}

// These kernels loop over rows, so a few rows far apart stand for many.
TEST_F(LargeIndexes, RowsFarApart) {
  const auto sparse = [&](DType dtype, double last_row) {
    const Tensor whole = Huge(dtype, last_row);
    return Tensor{whole.data, dtype, 2, 64, (kRows - 1) * kWidth};
  };
  const Tensor half = sparse(DType::kBF16, 3);
  const Tensor sum = Small(DType::kF32, 0, 1, 64);
  EXPECT_THAT(After(AddRows{half, sum}, sum), Each(3));
  const Tensor d_x = sparse(DType::kBF16, 0);
  const Tensor stats = tensors_.Fill(tensors_.New(DType::kF32, 2, 2),
                                     [](int64_t i) { return i % 2; });
  EXPECT_THAT(After(NormBackward{.x = half,
                                 .weight = Small(DType::kBF16, 1, 1, 64),
                                 .stats = stats,
                                 .d_out = half,
                                 .d_x = d_x,
                                 .d_weight = sum},
                    d_x),
              Each(3 - 3 * 9));

  // Each token is a document, so it attends to itself alone.
  using Engine = cuda::AttentionCandidate (*)();
  for (const auto& [head_size, engine] :
       {std::pair<int64_t, Engine>{64, nullptr},
        {2, nullptr},
        {64, cuda::HopperAttention},
        {64, cuda::HopperFusedAttention}}) {
    if (engine != nullptr)
      gpu_->UseAttention(ValueOf(engine().create(*gpu_, {})));
    tensors_.stream().Run(Zero{Last(d_x).Cols({0, 256})});
    const Range head{0, head_size};
    const Tensor in = half.Cols(head);
    const AttentionForward op{in,
                              in,
                              in,
                              Small(DType::kI32, 0, 1, 2),
                              1,
                              head_size,
                              0,
                              d_x.Cols(head),
                              Small(DType::kF32, 0, 2, 1),
                              0.1F};
    EXPECT_THAT(After(op, op.out), Each(3));
    const auto beside = [&](int64_t index) {
      return d_x.Cols(head.Shifted(64 * index));
    };
    EXPECT_THAT(
        After(AttentionBackward{op, in, beside(1), beside(2), beside(3),
                                Small(DType::kF32, 0, 2, 2 * head_size)},
              beside(3)),
        Each(3));
  }
}

// Each token sees itself alone, and so gets its own value.
TEST_F(LargeIndexes, AttentionOverFourMillionTokens) {
  constexpr int64_t kTokens = cuda::kMostFlashTokens;
  constexpr int64_t kSize = 128;
  // All the blocks that list the tiles.
  harness::RunOnlyEdgeBlocks(64);
  const auto head = [&](double last_row) {
    return Huge(DType::kBF16, last_row, kTokens).Cols({0, kSize});
  };
  const Tensor zeros = head(0);
  const AttentionForward op{zeros,
                            zeros,
                            head(3),
                            tensors_.Fill(tensors_.New(DType::kI32, 1, kTokens),
                                          [](int64_t i) { return i; }),
                            kTokens,
                            kSize,
                            /*window=*/1,
                            head(0),
                            Huge(DType::kF32, 0, kTokens, 1),
                            1};
  EXPECT_THAT(After(op, op.out), Each(3));
  const AttentionBackward backward{
      op,      op.v,    head(1),
      head(1), head(1), Huge(DType::kF32, 0, kTokens, kSize + 4)};
  EXPECT_THAT(After(backward, backward.d_v), Each(3));
  EXPECT_THAT(tensors_.Read(Last(backward.d_q)), Each(0));
}

TEST_F(LargeIndexes, Experts) {
  // Only the last of 64 experts has any rows, and just one.
  constexpr int64_t kExperts = 64;
  const Tensor all = Huge(DType::kBF16, 0);
  const TensorStack stack = TensorStack::Of(all, kExperts);
  const Tensor ends =
      tensors_.Fill(tensors_.New(DType::kI32, 1, kExperts),
                    [](int64_t i) { return (i + 1) / kExperts; });
  EXPECT_THAT(
      After(DequantizeStack{DequantizeStack::Format::kMxfp4, ends,
                            Huge(DType::kU8, 0x55, kRows, kWidth / 2),
                            Huge(DType::kU8, 128, kRows, kWidth / 32), stack},
            all),
      Each(6));
  const Tensor in = Huge(DType::kBF16, 0);
  EXPECT_THAT(After(CopyStack{stack, TensorStack::Of(in, kExperts)}, in),
              Each(6));

  const Tensor rows = Huge(DType::kI32, kRows - 1, kRows, 1);
  const Tensor weights = Huge(DType::kF32, 2, kRows, 1);
  // Every block that runs needs a row to go to.
  for (const Range tokens : {Range{0, 16}, Range{kRows - 16, kRows - 1}})
    tensors_.stream().Run(Zero{rows.Rows(tokens)});
  EXPECT_THAT(After(CombineExperts{in, rows, weights, all, all}, all),
              Each(18));
  EXPECT_THAT(After(CombineExpertsBackward{in, rows, weights, all, in,
                                           Huge(DType::kF32, 0, kRows, 1)},
                    in),
              Each(36));

  const Tensor sums = Small(DType::kF32, 0, 2, 64);
  const Tensor last_row_alone = tensors_.Fill(tensors_.New(DType::kI32, 1, 2),
                                              [](int64_t i) { return i + 1; });
  const Tensor far_apart{in.data, in.dtype, 2, 64, (kRows - 1) * kWidth};
  EXPECT_THAT(After(GroupedAddRows{last_row_alone, far_apart, sums}, sums),
              Each(36));
}

TEST_F(LargeIndexes, RoutingAndSinks) {
  const Tensor scores = Huge(DType::kF32, 3);
  EXPECT_THAT(After(RouteTokens{.logits = scores,
                                .probabilities = scores,
                                .picks = Huge(DType::kI32, 0, kRows, 1),
                                .weights = Huge(DType::kF32, 0, kRows, 1)},
                    scores),
              Each(1.0 / kWidth));
  const Tensor out = Huge(DType::kBF16, 6);
  EXPECT_THAT(After(ApplySinks{Small(DType::kBF16, 1, 1, 4), out,
                               Huge(DType::kF32, 1, kRows, 4)},
                    out),
              Each(3));
}

TEST_F(LargeIndexes, Optimizer) {
  const Tensor gradients = Huge(DType::kF32, 2);
  const Tensor master = Huge(DType::kF32, 5);
  const Tensor moment = Huge(DType::kF32, 0);
  EXPECT_THAT(
      After(AdamW{Flat(gradients), Flat(master), Flat(moment),
                  Flat(Huge(DType::kF32, 0)), Flat(master), 0, 0, 0, 0,
                  tensors_.Scalars(StepInputs{.learning_rate = 1}),
                  tensors_.Scalars(UpdateState{.gradient_factor = 1,
                                               .moment1_correction = 1,
                                               .moment2_correction = 1})},
            master),
      Each(4));
}

}  // namespace
}  // namespace lockstep
