// A step with a teacher, on emulated GPUs.
#include "kernels/reference/reference_device.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "tests/support/files.h"
#include "worker/engine/dry_run.h"

namespace lockstep {
namespace {

// The teacher's sides do not suit FP8, which it never runs in.
v1::ResolvedJob TaughtJob(const std::string& resources) {
  v1::ResolvedJob job = TinyGpuJob(
      "llama", fmt::format(R"(data {{sequence_length: 16}} {} training {{
                    objective: OBJECTIVE_DISTILL micro_batch_size: 1
                    distill {{teacher {{path: "{}"}} weight: 0.5}}}})",
                           resources, SourcePath("tests/golden/phi3")));
  job.mutable_shape()->set_mlp_width(48);
  return job;
}

TEST(DistillationStep, IsOneLaunchAndOneWaitInFp8WithAShardedTeacher) {
  v1::ResolvedJob lone = TaughtJob("");
  lone.mutable_spec()->mutable_resources()->set_device(
      v1::ResourcesSpec::DEVICE_CPU);
  AbsentPeers nobody(0, 1);
  const Numbers want =
      ValueOf(RunShortJob(lone, *CreateReferenceDevice(), nobody));

  v1::ResolvedJob job =
      TaughtJob("resources {workers: 2} tuning {sharding: SHARDING_WEIGHTS}");
  job.mutable_spec()->mutable_training()->set_precision(
      v1::TrainingSpec::PRECISION_FP8);
  for (const auto& rank : RunOnGpusAsAGraph(job))
    EXPECT_THAT(ValueOf(rank),
                testing::Pointwise(testing::DoubleNear(0.05), want));
}

}  // namespace
}  // namespace lockstep
