// What each kernel moves, as the emulator counts it, at GPT-2's widths in BF16.
#include "tests/cuda/emulated_gpu.h"

namespace lockstep {
namespace {

class KernelTraffic : public testing::Test {
 protected:
  static constexpr int64_t kTokens = 64;
  static constexpr int64_t kWidth = 768;
  static constexpr int64_t kElements = kTokens * kWidth;

  Tensor Half(int64_t rows = kTokens, int64_t cols = kWidth) {
    return tensors_.New(DType::kBF16, rows, cols);
  }
  Tensor Wide(int64_t rows = kTokens, int64_t cols = kWidth) {
    return tensors_.New(DType::kF32, rows, cols);
  }
  Tensor Counting(int64_t count, int64_t period) {
    return tensors_.Fill(tensors_.New(DType::kI32, 1, count),
                         [&](int64_t i) { return i % period; });
  }

  harness::Traffic Count(const Op& op) {
    harness::StartCountingTraffic();
    tensors_.stream().Run(op);
    EXPECT_OK(tensors_.stream().Synchronize());
    return harness::StopCountingTraffic();
  }

  // Whole sectors are counted, so a wasted part of one counts against it too.
  // `slack` is for statistics, scalars and partial sums.
  void ExpectMoves(const Op& op, int64_t loaded, int64_t stored,
                   double slack = 0.02) {
    const harness::Traffic traffic = Count(op);
    for (const auto& [accesses, want] :
         {std::pair{traffic.loads, loaded}, {traffic.stores, stored}}) {
      EXPECT_GE(accesses.distinct_bytes, want);
      EXPECT_LE(32 * accesses.sectors, want + slack * (loaded + stored));
    }
  }

  std::unique_ptr<cuda::CudaDevice> gpu_ = EmulatedGpu();
  DeviceTensors tensors_{*gpu_};
};

// A norm's weight, and Rope's table, are read for each row, but from the cache.

TEST_F(KernelTraffic, Norm) {
  const NormForward op{.epsilon = 1,
                       .x = Wide(),
                       .addend = Half(),
                       .sum = Wide(),
                       .weight = Half(1),
                       .out = Half(),
                       .stats = Wide(kTokens, 2)};
  ExpectMoves(op, (4 + 2 + 2) * kElements, (4 + 2) * kElements);
  // The teams' partial sums are a fixed cost, which many rows would hide.
  constexpr int64_t kRows = 32 * kTokens;
  ExpectMoves(NormBackward{.x = Wide(kRows),
                           .weight = op.weight,
                           .stats = Wide(kRows, 2),
                           .d_out = Half(kRows),
                           .d_residual = Wide(kRows),
                           .d_x = Half(kRows),
                           .d_weight = Wide(1)},
              (4 + 2 + 4 + 2) * kRows * kWidth, (4 + 2) * kRows * kWidth);
}

TEST_F(KernelTraffic, NormReadsItsGainsOnceForFourRowsOf16Bits) {
  ExpectMoves(NormForward{.epsilon = 1,
                          .x = Half(),
                          .weight = Half(1),
                          .out = Half(),
                          .stats = Wide(kTokens, 2)},
              2 * kElements + 2 * kElements / 4, 2 * kElements);
}

// Each resident block leaves a row of partial sums.
TEST_F(KernelTraffic, NormBackwardFillsOnlyTheMultiprocessorsThatItIsLeft) {
  const NormBackward op{.x = Half(),
                        .weight = Half(1),
                        .stats = Wide(kTokens, 2),
                        .d_out = Half(),
                        .d_x = Half(),
                        .d_weight = Wide(1)};
  const auto blocks = [&] {
    return (Count(op).stores.bytes - op.d_x.bytes()) / op.d_weight.bytes() - 1;
  };
  const int64_t on_all_four = blocks();
  gpu_->SetCollectiveMultiprocessors(1);
  tensors_.stream().ExpectCollectives(true);
  EXPECT_EQ(blocks(), on_all_four / 4 * 3);
}

TEST_F(KernelTraffic, NormsWriteWholeSectorsOfFp8AndReadNothingBack) {
  const auto in = [&](DType format) {
    return Fp8Output{tensors_.New(format, kTokens, kWidth),
                     tensors_.New(format, kWidth, kTokens),
                     tensors_.Scalars(Fp8Scaling())};
  };
  const NormForward op{.epsilon = 1,
                       .x = Half(),
                       .weight = Half(1),
                       .out = Half(),
                       .stats = Wide(kTokens, 2),
                       .fp8 = in(DType::kE4M3),
                       .only_fp8 = true};
  ExpectMoves(op, 2 * kElements + 2 * kElements / 4, 2 * kElements,
              /*slack=*/0.03);
  ExpectMoves(NormBackward{.x = op.x,
                           .weight = op.weight,
                           .stats = op.stats,
                           .d_out = Half(),
                           .d_x = Half(),
                           .accumulate = true,
                           .fp8 = in(DType::kE5M2)},
              (2 + 2 + 2 + 2) * kElements, (2 + 2) * kElements);
}

TEST_F(KernelTraffic, Fp8WritesWholeSectorsOfBothCopies) {
  constexpr int64_t kSide = 128;
  const auto fp8_values = [&] {
    return tensors_.New(DType::kE4M3, kSide, kSide);
  };
  ExpectMoves(QuantizeFp8{.in = Half(kSide, kSide),
                          .out = fp8_values(),
                          .transposed = fp8_values(),
                          .scaling = tensors_.Scalars(Fp8Scaling())},
              2 * kSide * kSide, 2 * kSide * kSide);
}

TEST_F(KernelTraffic, Activations) {
  const Tensor hidden = Half(kTokens, 2 * kWidth);
  ExpectMoves(ActivationForward{Activation::kSwiGlu, hidden, Half()},
              4 * kElements, 2 * kElements, 0);
  ExpectMoves(ActivationBackward{Activation::kSwiGlu, hidden, Half(), hidden},
              6 * kElements, 4 * kElements, 0);
  ExpectMoves(ActivationForward{Activation::kGeluTanh, Half(), Half()},
              2 * kElements, 2 * kElements, 0);
}

TEST_F(KernelTraffic, Rope) {
  ExpectMoves(Rope{Half(), Counting(kTokens, kTokens), Wide(kTokens, 64)},
              2 * kElements, 2 * kElements, /*slack=*/0.4);
}

TEST_F(KernelTraffic, Embedding) {
  const Tensor ids = Counting(kTokens, kTokens);
  ExpectMoves(EmbeddingForward{ids, ids, Half(), Half(), Wide()}, 4 * kElements,
              4 * kElements, /*slack=*/0.07);
  ExpectMoves(EmbeddingBackward{ids, ids, Wide(), Wide(), {}}, 8 * kElements,
              4 * kElements);
}

TEST_F(KernelTraffic, ClassifierReadsItsLogitsOnce) {
  constexpr int64_t kPadded = 50304;
  ExpectMoves(CrossEntropy{Half(2, kPadded), 50257, Counting(2, 2), Wide(1, 2),
                           tensors_.Scalars(StepInputs{}),
                           tensors_.Scalars(UpdateState{})},
              2 * 2 * kPadded, 2 * 2 * kPadded);
}

TEST_F(KernelTraffic, SumsAndOptimizer) {
  const auto flat = [&] { return Wide(1, kElements); };
  ExpectMoves(AddRows{Half(), Wide(1)}, 2 * kElements, 0, /*slack=*/0.04);
  ExpectMoves(Convert{flat(), Half(1, kElements)}, 4 * kElements, 2 * kElements,
              0);
  ExpectMoves(Sum{flat(), true, tensors_.Scalars(0.0)}, 4 * kElements, 0);
  ExpectMoves(
      AdamW{flat(), flat(), flat(), flat(), Half(1, kElements), 0.9, 0.9, 1, 0,
            tensors_.Scalars(StepInputs{}), tensors_.Scalars(UpdateState{})},
      16 * kElements, 14 * kElements);
}

TEST_F(KernelTraffic, Sinks) {
  const ApplySinks op{Half(1, 12), Half(), Wide(kTokens, 12)};
  // A warp's four heads use only part of a sector of each statistic.
  ExpectMoves(op, 2 * kElements, 2 * kElements, /*slack=*/0.07);
  ExpectMoves(SinkGradient{op, Half(), Wide(1, 12)}, 4 * kElements, 0,
              /*slack=*/0.06);
}

class ExpertTraffic : public KernelTraffic {
 protected:
  static constexpr int64_t kPicks = 8;
  static constexpr int64_t kExperts = 128;
  static constexpr int64_t kScores = kTokens * kExperts;

  Tensor Scores() { return Wide(kTokens, kExperts); }
  Tensor Indexes(int64_t period) {
    return Tensor::Dense(Counting(kTokens * kPicks, period).data, DType::kI32,
                         kTokens, kPicks);
  }
};

TEST_F(ExpertTraffic, Routing) {
  const RouteTokens op{.logits = Scores(),
                       .probabilities = Scores(),
                       .picks = Indexes(1),
                       .weights = Wide(kTokens, kPicks)};
  constexpr int64_t kOfPicks = 4 * kTokens * kPicks;
  ExpectMoves(op, 4 * kScores, 4 * kScores + 2 * kOfPicks, 0);
  ExpectMoves(RouteTokensBackward{op, op.weights, {}, Half(kTokens, kExperts)},
              4 * kScores + 3 * kOfPicks, 2 * kScores, 0);
}

TEST_F(ExpertTraffic, BalanceLossReadsOneLongDocumentOnce) {
  constexpr int64_t kLength = 1024;
  const Tensor positions = Counting(kLength, kLength);
  ExpectMoves(BalanceLoss{positions, positions, Wide(kLength, kExperts),
                          Wide(kLength, kExperts), 1, Wide(1, kLength)},
              8 * kLength * kExperts, 0, /*slack=*/0.06);
}

// Backward, a token's gradient is read for each pick, but from the cache.
TEST_F(ExpertTraffic, Combining) {
  const Tensor in = Half(kTokens * kPicks);
  const Tensor rows = Indexes(in.rows);
  const Tensor weights = Wide(kTokens, kPicks);
  ExpectMoves(CombineExperts{in, rows, weights, {}, Half()}, in.bytes(),
              2 * kElements, /*slack=*/0.12);
  ExpectMoves(CombineExpertsBackward{in, rows, weights, Half(), in,
                                     Wide(kTokens, kPicks)},
              2 * in.bytes(), in.bytes());
}

TEST_F(ExpertTraffic, StacksAndGroups) {
  const auto stack = [&] { return TensorStack::Of(Half(), 4); };
  // Two of the four groups are empty.
  const Tensor ends =
      tensors_.Fill(tensors_.New(DType::kI32, 1, 4),
                    [](int64_t i) { return (i + 1) / 2 * kTokens / 2; });
  ExpectMoves(CopyStack{stack(), stack()}, 2 * kElements, 2 * kElements, 0);
  ExpectMoves(
      DequantizeStack{DequantizeStack::Format::kMxfp4, ends,
                      tensors_.New(DType::kU8, kTokens, kWidth / 2),
                      tensors_.New(DType::kU8, kTokens, kWidth / 32), stack()},
      kElements / 2 * 17 / 32, kElements, /*slack=*/0.1);
  ExpectMoves(GroupedAddRows{ends, Half(), Wide(4)},
              2 * kElements + 16 * kWidth, 16 * kWidth, /*slack=*/0.05);
}

class AttentionTraffic : public KernelTraffic,
                         public testing::WithParamInterface<int64_t> {
 protected:
  static constexpr int64_t kLength = 512;

  // Forward's and backward's, for one head.
  std::array<harness::Traffic, 2> Attend(int64_t document_length) {
    const auto head = [&] { return Half(kLength, GetParam()); };
    const AttentionForward op{head(),
                              head(),
                              head(),
                              Counting(kLength, document_length),
                              kLength,
                              GetParam(),
                              0,
                              head(),
                              Wide(kLength, 1),
                              1};
    return {Count(op),
            Count(AttentionBackward{op, head(), head(), head(), head(),
                                    Wide(kLength, 2 * GetParam())})};
  }

  // The schedule's list of tiles takes under a byte a token.
  static testing::Matcher<int64_t> ResultsAndList(int64_t result_bytes) {
    return testing::AllOf(testing::Ge(result_bytes),
                          testing::Le(result_bytes + kLength));
  }

  // For one matmul over a whole square of tokens.
  static int64_t Mmas(int64_t side) { return side * side * GetParam() / 2048; }
};

INSTANTIATE_TEST_SUITE_P(HeadSize, AttentionTraffic, testing::Values(64, 128),
                         testing::PrintToStringParamName());

TEST_P(AttentionTraffic, StoresOnlyItsResultsAndSkipsWhatIsMasked) {
  const auto [forward, backward] = Attend(kLength);
  const int64_t head_bytes = 2 * kLength * GetParam();
  EXPECT_THAT(forward.stores.bytes, ResultsAndList(head_bytes + 4 * kLength));
  EXPECT_THAT(backward.stores.bytes,
              ResultsAndList(3 * head_bytes + 16 * kLength));
  EXPECT_LT(forward.mmas, 0.57 * 2 * Mmas(kLength));
  EXPECT_LT(backward.mmas, 0.57 * 7 * Mmas(kLength));
  for (const harness::Traffic& traffic : {forward, backward}) {
    EXPECT_EQ(traffic.bank_conflicts, 0);
    EXPECT_LT(traffic.matrix_loads, 0.65 * traffic.mmas);
    EXPECT_LT(32 * traffic.loads.sectors, 1.05 * traffic.loads.distinct_bytes);
    EXPECT_LT(32 * traffic.stores.sectors, 1.05 * traffic.stores.bytes);
  }
}

TEST_P(AttentionTraffic, HopperSkipsHiddenTilesAndLoadsByTma) {
  gpu_->UseAttention(ValueOf(cuda::HopperAttention().create(*gpu_, {})));
  const int64_t head_bytes = 2 * kLength * GetParam();
  const auto [forward, backward] = Attend(kLength);
  // Of 16 pairs of tiles, 10 are on or below the diagonal.
  EXPECT_EQ(forward.mmas, 10 * 2 * Mmas(128));
  EXPECT_EQ(backward.mmas, 10 * 7 * Mmas(128));
  EXPECT_EQ(forward.bulk_copied_bytes, head_bytes + 10 * 2 * head_bytes / 4);
  EXPECT_THAT(forward.stores.bytes, ResultsAndList(head_bytes + 4 * kLength));
  EXPECT_LT(32 * forward.stores.sectors, 1.05 * forward.stores.bytes);
  const auto [packed_forward, packed_backward] = Attend(128);
  EXPECT_EQ(packed_forward.mmas + packed_backward.mmas, 4 * 9 * Mmas(128));
}

TEST_P(AttentionTraffic, TheFusedBackwardHasFiveMatMuls) {
  gpu_->UseAttention(ValueOf(cuda::HopperFusedAttention().create(*gpu_, {})));
  EXPECT_EQ(Attend(kLength)[1].mmas, 10 * 5 * Mmas(128));
}

TEST_F(KernelTraffic,
       WideAttentionMultipliesNothingTwiceAndHasNoBankConflicts) {
  constexpr int64_t kLength = 64, kSize = 512;
  const auto head = [&] { return Half(kLength, kSize); };
  const AttentionForward op{
      head(), head(), head(), Counting(kLength, kLength), kLength,
      kSize,  0,      head(), Wide(kLength, 1),           1};
  const harness::Traffic forward = Count(op);
  const harness::Traffic backward = Count(AttentionBackward{
      op, head(), head(), head(), head(), Wide(kLength, 2 * kSize)});
  constexpr int64_t kSquare = kLength * kLength * kSize / 2048;
  EXPECT_EQ(forward.mmas, 2 * kSquare);
  // The backward pass's tiles have 32 tokens, and the mask hides one pair.
  EXPECT_EQ(backward.mmas, 7 * kSquare * 3 / 4);
  EXPECT_EQ(forward.bank_conflicts + backward.bank_conflicts, 0);
}

TEST_P(AttentionTraffic, HopperReadsNothingBackToWriteFp8) {
  gpu_->UseAttention(ValueOf(cuda::HopperAttention().create(*gpu_, {})));
  const int64_t size = GetParam();
  const auto head = [&] { return Half(kLength, size); };
  AttentionForward op{head(), head(), head(), Counting(kLength, 128), kLength,
                      size,   0,      head(), Wide(kLength, 1),       1};
  const harness::Traffic plain = Count(op);
  op.fp8 = {tensors_.New(DType::kE4M3, kLength, size),
            tensors_.New(DType::kE4M3, size, kLength),
            tensors_.Scalars(Fp8Scaling())};
  const harness::Traffic fused = Count(op);
  const auto values = static_cast<double>(kLength * size);
  EXPECT_NEAR((fused.stores.bytes - plain.stores.bytes) / values, 2, 0.02);
  EXPECT_NEAR(
      (fused.loads.distinct_bytes - plain.loads.distinct_bytes) / values, 0,
      0.02);
}

TEST_P(AttentionTraffic, PackedDocumentsCostOnlyTheirOwnSquares) {
  const auto [forward, backward] = Attend(64);
  EXPECT_LE(forward.mmas, kLength / 64 * 2 * Mmas(64));
  EXPECT_LE(backward.mmas, kLength / 64 * 7 * Mmas(64));
}

}  // namespace
}  // namespace lockstep
