// A step that is taken in several parts.
#include "tests/worker/rank_threads.h"
#include "tests/worker/rollout_steps.h"

namespace lockstep {
namespace {

std::vector<double> TrainPolicy(bool has_experts, const std::string& changes,
                                int rows, bool skips_untrained = true) {
  v1::ResolvedJob job = AsPolicyJob(
      TinyJob("mistral", "training {precision: PRECISION_FP32} " + changes),
      rows);
  if (has_experts) {
    job.mutable_shape()->set_family("mixtral");
    v1::ModelShape::Experts& experts = *job.mutable_shape()->mutable_experts();
    experts.set_count(4);
    experts.set_per_token(2);
    experts.set_width(16);
    job.mutable_spec()->mutable_training()->set_router_balance(0.1);
  }
  std::vector<std::vector<double>> runs(job.spec().resources().workers());
  OnEachRank(static_cast<int>(runs.size()), /*tree=*/false,
             [&](Device& device, Communicator& communicator) {
               runs[communicator.rank()] = ValueOf(
                   TrainOnRollouts(job, device, communicator, skips_untrained));
             });
  EXPECT_THAT(runs, testing::Each(runs[0]));
  return runs[0];
}

using PolicyParts = testing::TestWithParam<std::string>;

INSTANTIATE_TEST_SUITE_P(Sharding, PolicyParts,
                         testing::Values("NONE", "OPTIMIZER", "GRADIENTS",
                                         "WEIGHTS"),
                         [](const auto& test) { return test.param; });

TEST_P(PolicyParts, AStepInPartsEqualsTheStepInOne) {
  const std::string sharding = fmt::format(
      " tuning {{bucket_mib: 0.02 sharding: SHARDING_{}}}", GetParam());
  for (const bool has_experts : {false, true}) {
    const std::vector<double> want =
        TrainPolicy(has_experts, "training {micro_batch_size: 7}", 7,
                    /*skips_untrained=*/false);
    const double clipped_fraction = want[2];
    EXPECT_TRUE(clipped_fraction > 0.1 && clipped_fraction < 0.5)
        << clipped_fraction;
    EXPECT_EQ(want[4] > 0, has_experts);
    for (const auto& [layout, rows] :
         {std::pair{"training {micro_batch_size: 2}", 3},
          {"resources {workers: 2} training {micro_batch_size: 1}", 2},
          {"resources {workers: 3} training {micro_batch_size: 1}", 1}}) {
      EXPECT_THAT(TrainPolicy(has_experts, layout + sharding, rows),
                  testing::Pointwise(testing::DoubleNear(1e-5), want))
          << layout << (has_experts ? ", with experts" : "");
    }
  }
}

}  // namespace
}  // namespace lockstep
