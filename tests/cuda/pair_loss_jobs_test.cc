// DPO with an SFT term, ORPO and SimPO on two GPUs.
#include "tests/cuda/gpu_job.h"
#include "tests/end_to_end/preference_job.h"

namespace lockstep {
namespace {

class PairLossJob : public GpuJob,
                    public testing::WithParamInterface<std::string> {};

INSTANTIATE_TEST_SUITE_P(Each, PairLossJob,
                         testing::Values("dpo_sft", "orpo", "simpo",
                                         "orpo_experts"),
                         [](const auto& test) { return test.param; });

TEST_P(PairLossJob, FollowsPyTorchAndResumesToTheSameBits) {
  const Json want =
      ValueOf(ReadJsonObject(Golden("preference/losses.json")))[GetParam()];
  const std::string model = Golden(want["family"]);
  const Arguments job = PreferenceSettings(
      "texts",
      {"model.path=" + model,
       "model.adapter=" + (want["adapted"] ? model + "/adapter" : "null"),
       "training={dpo: null, steps: 4, micro_batch_size: 1}",
       "training=" + want["training"].dump(),
       "optimizer.adamw={learning_rate: 0.05, epsilon: 1, weight_decay: 0}",
       "tuning.sharding=optimizer", "checkpoint.every_steps=2"});
  ASSERT_TRUE(Succeeded(Train(job)));
  for (const auto& [key, values] : want["steps"].items()) {
    EXPECT_THAT(Column(key),
                testing::Pointwise(testing::DoubleNear(1e-4),
                                   values.get<std::vector<double>>()))
        << key;
  }
  const std::string undisturbed = Weights();
  RollBackTo(2);
  ASSERT_TRUE(Exited(Train(job), 0, {"Resuming from step 2"}));
  EXPECT_TRUE(Weights() == undisturbed);
}

}  // namespace
}  // namespace lockstep
