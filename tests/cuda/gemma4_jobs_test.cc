// Gemma 4 on two GPUs, through the real programs.
#include "tests/cuda/gpu_job.h"

namespace lockstep {
namespace {

class GpuGemma4Job : public GpuJob,
                     public testing::WithParamInterface<std::string> {};

INSTANTIATE_TEST_SUITE_P(Each, GpuGemma4Job,
                         testing::Values("gemma4_e2b", "gemma4_e4b",
                                         "gemma4_31b", "gemma4_a4b"),
                         [](const auto& test) { return test.param; });

TEST_P(GpuGemma4Job, StartsAsPyTorchInAGraphAndResumesToTheSameBits) {
  const std::string& variant = GetParam();
  const std::map<std::string, std::string> tunings = {
      {"gemma4_e2b", "tuning={sharding: weights, recompute: blocks}"},
      {"gemma4_e4b", "tuning={sharding: optimizer, recompute: none}"},
      {"gemma4_31b", "tuning={sharding: none, recompute: activations}"},
      {"gemma4_a4b", "tuning={sharding: gradients, recompute: mlp}"}};
  const Arguments job = {"model.path=" + Golden(variant), tunings.at(variant),
                         "tuning.cuda_graph=true",
                         "training={precision: bf16, steps: 2}",
                         "checkpoint.every_steps=1"};
  // A wrapper's towers are in a file of their own.
  const auto weights = [&] {
    const std::string first =
        folder_.Path("out/model/model-00001-of-00002.safetensors");
    return PathExists(first) ? Contents(first) : Weights();
  };
  ASSERT_TRUE(Succeeded(Train(job)));
  EXPECT_NEAR(Column("loss")[0], Losses(variant)[0], 2e-2);
  EXPECT_NEAR(
      Column("grad_norm")[0] / Want(variant)["grad_norms"][0].get<double>(), 1,
      0.1);
  const std::string undisturbed = weights();
  RollBackTo(1);
  ASSERT_TRUE(Exited(Train(job), 0, {"Resuming from step 1"}));
  EXPECT_TRUE(weights() == undisturbed);
}

}  // namespace
}  // namespace lockstep
