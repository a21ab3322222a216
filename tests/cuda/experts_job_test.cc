// Mixtures of experts on two GPUs, through the real programs.
#include "tests/cuda/gpu_job.h"

namespace lockstep {
namespace {

class GpuExpertsJob : public GpuJob,
                      public testing::WithParamInterface<std::string> {};

INSTANTIATE_TEST_SUITE_P(Each, GpuExpertsJob,
                         testing::Values("qwen3_moe", "mixtral", "gpt_oss",
                                         "qwen3_5_moe_text"),
                         [](const auto& test) { return test.param; });

TEST_P(GpuExpertsJob, StartsAsPyTorchAndResumesToTheSameBits) {
  const std::string& family = GetParam();
  // Between them, the families have each sharding and recomputation.
  const std::map<std::string, std::string> tunings = {
      {"qwen3_moe", "tuning={sharding: weights, recompute: blocks}"},
      {"mixtral", "tuning={sharding: gradients, recompute: activations}"},
      {"gpt_oss", "tuning={sharding: optimizer, recompute: none}"},
      {"qwen3_5_moe_text", "tuning={sharding: weights, recompute: mlp}"}};
  const Arguments job = {"model.path=" + Golden(family), tunings.at(family),
                         "training={precision: bf16, steps: 4}",
                         "checkpoint.every_steps=2"};
  ASSERT_TRUE(Succeeded(Train(job)));
  // Later steps depend on the schedule's length. BF16 routes near ties
  // otherwise.
  EXPECT_NEAR(Column("loss")[0], Losses(family)[0], 5e-2);
  EXPECT_THAT(Column("expert_load_max"), testing::Each(testing::Gt(1)));
  const std::string undisturbed = Weights();
  RollBackTo(2);
  ASSERT_TRUE(Exited(Train(job), 0, {"Resuming from step 2"}));
  EXPECT_TRUE(Weights() == undisturbed);
}

TEST_F(GpuJob, LinearAttentionUnderAnAdapterResumesToTheSameBits) {
  const Arguments job = {"model.path=" + Golden("qwen3_5"),
                         "model.lora={rank: 2}", "tuning.cuda_graph=true",
                         "training={precision: bf16, steps: 4}",
                         "checkpoint.every_steps=2"};
  const auto adapter = [&] {
    return Contents(
        folder_.Path("out/model/adapter/adapter_model.safetensors"));
  };
  ASSERT_TRUE(Succeeded(Train(job)));
  EXPECT_NEAR(Column("loss")[0], Losses("qwen3_5")[0], 2e-2);
  const std::string undisturbed = adapter();
  RollBackTo(2);
  ASSERT_TRUE(Exited(Train(job), 0, {"Resuming from step 2"}));
  EXPECT_TRUE(adapter() == undisturbed);
}

TEST_F(OneGpuJob, UnderFp8ExpertsStayInBf16AndTheJobSaysSo) {
  if (!HasFp8()) GTEST_SKIP() << "it needs FP8";
  ASSERT_TRUE(Exited(
      Train({"model.path=" + Golden("qwen3_moe"), "data.sequence_length=32",
             "training={precision: fp8, steps: 2}"}),
      0, {"experts", "BF16"}));
  EXPECT_NEAR(Column("loss")[0], Losses("qwen3_moe")[0], 0.1);
}

}  // namespace
}  // namespace lockstep
