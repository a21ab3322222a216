// Distillation on GPUs, against PyTorch.
#include "tests/cuda/gpu_job.h"

namespace lockstep {
namespace {

class DistilledJob : public GpuJob {
 protected:
  // The job that tests/golden/distillation has `name`'s figures for.
  Result Distill(const std::string& name, const Arguments& settings) {
    golden_ =
        ValueOf(ReadJsonObject(Golden("distillation/expected.json")))[name];
    Arguments job = {
        "model.path=" + Golden(golden_["student"]),
        "data.train=" + Golden("distillation/records.jsonl"),
        "data={tokenizer: bytes, sequence_length: 32, packing: false}",
        "training={objective: distill, steps: 5}",
        "training.distill=" + golden_["keys"].dump(),
        "training.distill.teacher.path=" + Golden(golden_["teacher"]),
        "optimizer.adamw.learning_rate=1e-3",
        "schedule={kind: constant, warmup_steps: 0}"};
    job.insert(job.end(), settings.begin(), settings.end());
    return Train(job);
  }

  void ExpectGoldenCurves(double tolerance) const {
    for (const auto& [key, want] : golden_["curves"].items())
      EXPECT_THAT(Column(key),
                  testing::Pointwise(testing::DoubleNear(tolerance),
                                     want.get<std::vector<double>>()))
          << key;
  }

  Json golden_;
};

TEST_F(DistilledJob, FollowsPyTorchAndResumesToTheSameBits) {
  const Arguments sharded = {"tuning.sharding=weights",
                             "checkpoint.every_steps=3"};
  ASSERT_TRUE(Succeeded(Distill("long_rope", sharded)));
  ExpectGoldenCurves(1e-4);
  const std::string undisturbed = Weights();
  RollBackTo(3);
  ASSERT_TRUE(
      Exited(Distill("long_rope", sharded), 0, {"Resuming from step 3"}));
  EXPECT_TRUE(Weights() == undisturbed);
}

TEST_F(DistilledJob, LearnsFromExpertsInMxfp4) {
  ASSERT_TRUE(Succeeded(Distill(
      "sinks", {"training.distill.teacher.path=" + Golden("gpt_oss/mxfp4"),
                "training.precision=bf16"})));
  ExpectGoldenCurves(5e-2);
}

}  // namespace
}  // namespace lockstep
