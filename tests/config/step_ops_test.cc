// The dry run's counts, against figures worked out from the models' shapes.
#include "fit/step_ops.h"

#include "config/adaptation.h"
#include "config/job_file.h"
#include "config/resolve.h"
#include "fit/fit.h"
#include "model/presets.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

// Qwen2.5-1.5B has 28 blocks, each with these weights, and a tied head.
constexpr double kQwenAttention = 1536.0 * (2048 + 1536);
constexpr double kQwenMlpIn = 1536.0 * 2 * 8960;
constexpr double kQwenMlpOut = 1536.0 * 8960;
constexpr double kQwenBlock = kQwenAttention + kQwenMlpIn + kQwenMlpOut;
constexpr double kQwenHead = 1536.0 * 151936;

testing::Matcher<double> IsAbout(double value, double share = 1e-12) {
  return testing::DoubleNear(value, share * value);
}

Workload OneSequenceOf(int64_t length) {
  return {.compute = DType::kBF16,
          .on_gpu = true,
          .sequence_length = length,
          .micro_batch_size = 1,
          .batch_size = 1,
          .narrow_residual = true};
}

ModelDescription PresetModel(const std::string& name,
                             const v1::ModelSpec& spec = {}) {
  return ModelDescription(ValueOf(PresetConfig(name)).shape, spec);
}

v1::Plan PlanOnAnH100(const std::vector<std::string>& settings) {
  const TempFolder folder;
  const JobFile file = ValueOf(JobFile::Read(
      folder.Write("job.yaml",
                   "model: {preset: qwen2.5-1.5b}\n"
                   "data: {train: a.txt, sequence_length: 1024}\n"
                   "training: {steps: 5, global_batch_size: 512}\n"
                   "output_dir: out\n"),
      settings));
  v1::ResolvedJob job =
      ValueOf(ResolveJobFile(file, ResolveFor::kPlanning)).job;
  return FitJob(job, ValueOf(NamedGpu("h100")));
}

TEST(DryRunCounts, AreSixOperationsAWeightAndLessForAnAdapter) {
  v1::ModelSpec adapted;
  *adapted.mutable_lora() = DefaultLora();
  const auto flops_a_token = [](const v1::ModelSpec& spec, double trained) {
    return UsefulFlops(PresetModel("llama3-8b", spec), OneSequenceOf(128), 1,
                       trained)
        .all;
  };
  constexpr double kHead = 128'256 * 4096.0;
  constexpr double kMultiplied = 8'030'261'248 - kHead - 65 * 4096;
  constexpr double kAttention = 6 * 32 * 4096 * 128;
  EXPECT_THAT(flops_a_token({}, 1), IsAbout(6 * kMultiplied + kAttention));
  EXPECT_THAT(flops_a_token({}, 0.25),
              IsAbout(6 * (kMultiplied - 0.75 * kHead) + kAttention));
  // PEFT counts 41,943,040 parameters for rank 16 on every projection. Where
  // projections are fused, B also has zeros, by which two matmuls multiply.
  constexpr double kZeros = 32 * 16 * (2 * 6144 + 28672);
  EXPECT_THAT(
      flops_a_token(adapted, 1),
      IsAbout(4 * kMultiplied + 6 * 41'943'040.0 + 4 * kZeros + kAttention));
}

TEST(DryRunCounts, HaveOnlyTheScoresThatAWindowLeaves) {
  const ModelDescription gemma(ValueOf(ParseModelConfig(R"({
      "model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 1152,
      "intermediate_size": 6912, "num_hidden_layers": 26, "head_dim": 256,
      "num_attention_heads": 4, "num_key_value_heads": 1,
      "max_position_embeddings": 32768, "sliding_window": 512,
      "sliding_window_pattern": 6})",
                                                        "Gemma 3 1B"))
                                   .shape);
  constexpr double kWeights = 1152.0 * (26 * (1536 + 1024 + 3 * 6912) + 262144);
  for (const int64_t length : {256, 8192, 32768}) {
    double scores = 0;
    for (int64_t seen = 1; seen <= length; ++seen)
      scores +=
          static_cast<double>(4 * seen + 22 * std::min<int64_t>(seen, 512));
    const auto tokens = static_cast<double>(length);
    // A score takes part in six matmuls, in each of 4 heads of 256.
    EXPECT_THAT(UsefulFlops(gemma, OneSequenceOf(length), tokens, tokens).all,
                IsAbout(6 * kWeights * tokens + 12 * 1024 * scores, 1e-4))
        << length;
  }
}

TEST(DryRunCounts, RecomputeNeitherTheLastBlockNorTheMlpsSecondMatmul) {
  const auto flops_a_token = [](const std::string& recompute) {
    const v1::Plan plan = PlanOnAnH100({"tuning.recompute=" + recompute});
    return plan.flops_per_step() / plan.tokens_per_step();
  };
  constexpr double kScores = 2 * 1536 * 1024;
  constexpr double kPlain =
      6 * (28 * kQwenBlock + kQwenHead) + 3 * 28 * kScores;
  EXPECT_THAT(flops_a_token("none"), IsAbout(kPlain));
  EXPECT_THAT(flops_a_token("activations"), IsAbout(kPlain));
  EXPECT_THAT(flops_a_token("mlp"), IsAbout(kPlain + 27 * 2 * kQwenMlpIn));
  EXPECT_THAT(
      flops_a_token("blocks"),
      IsAbout(kPlain + 27 * (2 * (kQwenAttention + kQwenMlpIn) + kScores)));
}

TEST(DryRunCounts, LeaveOutOfMfuWhatIsComputedTwice) {
  const ModelDescription model = PresetModel("qwen2.5-1.5b");
  const UsefulFlops plain(model, OneSequenceOf(1024), 1000, 300);
  Workload redone = OneSequenceOf(2048);
  redone.has_pairs = true;
  redone.recompute = Recompute::kBlocks;
  redone.on_gpu = false;
  EXPECT_EQ(UsefulFlops(model, redone, 1000, 300).all, plain.all);
  EXPECT_EQ(plain.PeakGiven(989), 989);
}

TEST(DryRunCounts, GiveFp8sMatmulsTwiceThePeak) {
  Workload work = OneSequenceOf(1024);
  work.fp8 = true;
  const UsefulFlops flops(PresetModel("qwen2.5-1.5b"), work, 1, 0);
  constexpr double kInFp8 = 6 * 28 * kQwenBlock;
  constexpr double kInBf16 = 6 * 28 * 1536 * 1024;
  EXPECT_THAT(flops.in_fp8, IsAbout(kInFp8));
  EXPECT_THAT(flops.PeakGiven(989),
              IsAbout((kInFp8 + kInBf16) / (kInFp8 / 1978 + kInBf16 / 989)));
}

TEST(DryRunCounts, HaveTheBytesOfParametersAndOfAShardsUpdate) {
  const ModelDescription model = PresetModel("qwen2.5-1.5b");
  Workload work = OneSequenceOf(1024);
  work.workers = work.shard_group = 4;
  work.shard_optimizer = true;
  const StepOps ops = CountStepOps(model, work);
  double parameter_bytes = 0;
  for (const auto* phase : {&ops.forward, &ops.classifier, &ops.backward}) {
    for (const CountedOp& op : *phase) parameter_bytes += op.parameter_bytes;
  }
  // Read twice in BF16, and the gradient read and written in FP32.
  EXPECT_THAT(parameter_bytes, IsAbout(12 * (28 * kQwenBlock + kQwenHead)));
  double update_bytes = 0;
  for (const CountedOp& op : ops.update) update_bytes += op.cost.bytes;
  // The norm reads one FP32 tensor. AdamW reads four, and writes three and the
  // BF16 weights.
  EXPECT_THAT(update_bytes, IsAbout(34 * 1'543'714'304.0 / 4, 1e-4));
}

TEST(DryRunCounts, TakeLittleForAMicroBatchThatNoDeviceCouldHold) {
  Workload work = OneSequenceOf(1024);
  work.on_gpu = false;
  work.micro_batch_size = work.batch_size = 1 << 18;
  const StepOps ops = CountStepOps(PresetModel("qwen2.5-1.5b"), work);
  EXPECT_LT(ops.classifier.size(), 200);
  EXPECT_THAT(FlopsOf(ops.classifier), IsAbout(6 * kQwenHead * 0x1p28));
}

// llmq measures 58.9k and 73.0k tokens a second for this job.
TEST(PlannedSpeed, IsNearWhatAnH100GivesInBf16AndInFp8) {
  const auto tokens_a_second = [](const std::string& precision) {
    const v1::Plan plan = PlanOnAnH100({"training.precision=" + precision});
    return plan.tokens_per_step() / plan.estimated_step_seconds();
  };
  const double in_bf16 = tokens_a_second("bf16");
  const double in_fp8 = tokens_a_second("fp8");
  EXPECT_THAT(in_bf16, IsAbout(58.9e3, 0.15));
  EXPECT_GT(in_fp8 / in_bf16, 1.25);
  EXPECT_LT(in_fp8 / in_bf16, 1.55);
}

}  // namespace
}  // namespace lockstep
