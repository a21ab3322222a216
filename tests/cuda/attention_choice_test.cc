// The choice between our attention and cuDNN's, with a rival in cuDNN's place.
#include "worker/cuda/attention_choice.h"

#include "kernels/cuda/attention_parts.h"
#include "kernels/selftest/scenarios.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "tests/support/files.h"

namespace lockstep {
namespace {

// Our own kernels, with a twist.
struct Rival final : cuda::AttentionEngine {
  enum class Twist : uint8_t { kFaster, kSlower, kWrong, kUnsteady, kRefuses };

  Rival(Twist its_twist, int& its_calls) : twist(its_twist), calls(its_calls) {}

  absl::Status Run(const AttentionForward& op,
                   const cuda::Queue& queue) override {
    ++calls;
    if (twist == Twist::kRefuses) return FailedPrecondition("no such plan");
    AttentionForward ours = op;
    if (twist == Twist::kWrong || (twist == Twist::kUnsteady && calls > 1))
      ours.window = 3;
    return Repeat(ours, queue);
  }

  absl::Status Run(const AttentionBackward& op,
                   const cuda::Queue& queue) override {
    return Repeat(op, queue);
  }

  // The first two calls are compared, and the rest timed.
  template <typename Attention>
  absl::Status Repeat(const Attention& op, const cuda::Queue& queue) const {
    const int runs = calls <= 2 ? 1 : twist == Twist::kSlower ? 2 : 0;
    for (int i = 0; i < runs; ++i)
      RETURN_IF_ERROR(cuda::CreateBuiltinAttention()->Run(op, queue));
    return absl::OkStatus();
  }

  Twist twist;
  int& calls;
};

class AttentionChoice : public testing::Test {
 protected:
  using Twist = Rival::Twist;

  absl::StatusOr<std::string> Choose(Twist twist,
                                     const std::string& changes = "",
                                     const std::string& kept = "") {
    gpu_.reset();
    gpu_ = EmulatedGpu();
    calls_ = 0;
    return ChooseAttention(
        TinyGpuJob("llama",
                   "training {precision: PRECISION_BF16 micro_batch_size: 1} " +
                       changes),
        kept, *gpu_, [&](Device& /*device*/) {
          return std::make_unique<Rival>(twist, calls_);
        });
  }

  bool RivalIsInUse() {
    const int before = calls_;
    CheckScenarios({Attention(DType::kBF16, {1, 4, 1, 1, 8, 0, 0})},
                   {gpu_.get()})
        .IgnoreError();
    return calls_ > before;
  }

  int calls_ = 0;
  std::unique_ptr<cuda::CudaDevice> gpu_;
};

TEST_F(AttentionChoice, TheRivalMustRunAgreeRepeatAndBeFaster) {
  EXPECT_EQ(ValueOf(Choose(Twist::kFaster)), "attention=cudnn");
  EXPECT_TRUE(RivalIsInUse());
  for (const Twist twist :
       {Twist::kSlower, Twist::kWrong, Twist::kUnsteady, Twist::kRefuses}) {
    EXPECT_EQ(ValueOf(Choose(twist)), "attention=builtin");
    EXPECT_FALSE(RivalIsInUse());
    EXPECT_OK(gpu_->health().status());
  }
}

TEST_F(AttentionChoice, AKeptOrForcedChoiceOutranksSpeedButNotAgreement) {
  const std::string cudnn = "tuning {attention: ATTENTION_CUDNN}";
  EXPECT_EQ(ValueOf(Choose(Twist::kSlower, "", "attention=cudnn")),
            "attention=cudnn");
  EXPECT_EQ(ValueOf(Choose(Twist::kWrong, "", "attention=cudnn")),
            "attention=builtin");
  EXPECT_EQ(ValueOf(Choose(Twist::kFaster, "", "attention=builtin")),
            "attention=builtin");
  EXPECT_EQ(ValueOf(Choose(Twist::kSlower, cudnn, "attention=builtin")),
            "attention=cudnn");
  EXPECT_EQ(
      ValueOf(Choose(Twist::kFaster, "tuning {attention: ATTENTION_BUILTIN}")),
      "attention=builtin");
  EXPECT_TRUE(FailsWith(Choose(Twist::kWrong, cudnn),
                        {"tuning.attention", "disagrees"}));
  EXPECT_TRUE(FailsWith(Choose(Twist::kUnsteady, cudnn), {"from run to run"}));
}

TEST_F(AttentionChoice, PackedDocumentsNeverGoToCudnn) {
  const std::string chats =
      fmt::format(R"(data {{tokenizer: "bytes" validation {{path: "{}"}}}})",
                  SourcePath("tests/golden/chats.jsonl"));
  EXPECT_EQ(ValueOf(Choose(Twist::kFaster, chats)), "attention=builtin");
  EXPECT_EQ(calls_, 0);
}

TEST(AttentionParts, CoverEachHeadOfEachSequenceOnceAtEverySize) {
  constexpr int64_t kSequences = 3, kLength = 5, kKeyHeads = 3, kGroup = 2;
  constexpr int64_t kTokens = kSequences * kLength, kHeads = kKeyHeads * kGroup;
  // With heads of one element, each cell holds its own [sequence, head, token].
  std::vector<float> queries(kTokens * kHeads), keys(kTokens * kKeyHeads);
  std::vector<float> statistics(queries.size());
  for (int64_t i = 0; i < std::ssize(queries); ++i) {
    const int64_t row = i / kHeads, head = i % kHeads;
    statistics[i] = static_cast<float>(i);
    const int64_t sequence = row / kLength;
    queries[i] = static_cast<float>((sequence * kHeads + head) * kLength +
                                    row % kLength);
    if (head % kGroup == 0) keys[i / kGroup] = queries[i];
  }
  const Tensor q = Tensor::Dense(queries.data(), DType::kF32, kTokens, kHeads);
  const Tensor k = Tensor::Dense(keys.data(), DType::kF32, kTokens, kKeyHeads);
  const AttentionBackward op{
      {q,
       k,
       k,
       {},
       kLength,
       1,
       0,
       q,
       Tensor::Dense(statistics.data(), DType::kF32, kTokens, kHeads)},
      q,
      q,
      k,
      k};
  const std::vector<cuda::PartSize> sizes = cuda::PartSizesOf(op.forward);
  EXPECT_EQ(sizes.size(), 5);
  for (const cuda::PartSize size : sizes) {
    std::vector<float> seen;
    for (const AttentionBackward& part : cuda::CutIntoParts(op, size)) {
      const float* statistic = part.forward.log_sum_exp.As<float>();
      for (int64_t i = 0; i < part.d_q.size(); ++i) {
        const int64_t head = i / kLength % part.d_q.cols;
        const int64_t row = i / kLength / part.d_q.cols * kLength + i % kLength;
        seen.push_back(part.d_q.As<float>(row)[head]);
        EXPECT_EQ(statistic[i], seen.back());
        EXPECT_EQ(part.d_k.As<float>(row)[head / kGroup],
                  seen.back() - head % kGroup * kLength);
      }
    }
    EXPECT_EQ(seen, statistics);
  }
}

}  // namespace
}  // namespace lockstep
