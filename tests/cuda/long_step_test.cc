// Tiles and offloading on emulated GPUs, whose streams run as late as their
// events allow.
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"

namespace lockstep {
namespace {

// All but two blocks' inputs can go to the host.
v1::ResolvedJob DeepJob(const std::string& family, int layers, int length,
                        const std::string& changes) {
  v1::ResolvedJob job = TinyGpuJob(
      family,
      fmt::format(
          "{} data {{sequence_length: {}}} training {{micro_batch_size: 1}} "
          "tuning {{recompute: RECOMPUTE_BLOCKS}}",
          changes, length));
  job.mutable_shape()->set_layers(layers);
  job.mutable_shape()->mutable_windows()->Resize(layers, 0);
  job.mutable_shape()->set_mlp_width(48);
  return job;
}

v1::ResolvedJob WithSavings(v1::ResolvedJob job, int tile_tokens) {
  v1::TuningSpec& tuning = *job.mutable_spec()->mutable_tuning();
  tuning.set_offload(v1::TuningSpec::OFFLOAD_ACTIVATIONS);
  tuning.set_tile_tokens(tile_tokens);
  return job;
}

Numbers RunAsAGraph(const v1::ResolvedJob& job) {
  return ValueOf(RunOnGpusAsAGraph(job, /*seed=*/2)[0]);
}

void ExpectRelativelyNear(const Numbers& got, const Numbers& want,
                          double tolerance) {
  ASSERT_EQ(got.size(), want.size());
  for (size_t i = 0; i < got.size(); ++i)
    EXPECT_NEAR(got[i] / want[i], 1, tolerance) << i;
}

// With such small buckets, the experts' adapters would take turns in the ring.
TEST(LongStep, OffloadingChangesNoBitAndTilesOnlyRound) {
  const v1::ResolvedJob job = DeepJob(
      "mixtral", 4, 8,
      "model {lora {rank: 4}} "
      "resources {workers: 2} training {router_balance: 0.1} tuning {sharding: "
      "SHARDING_WEIGHTS bucket_mib: 0.001}");
  const Numbers want = RunAsAGraph(job);
  EXPECT_EQ(RunAsAGraph(WithSavings(job, 0)), want);
  ExpectRelativelyNear(RunAsAGraph(WithSavings(job, 5)), want, 1e-4);
}

TEST(LongStep, TilesFollowTheWholeInFp8) {
  for (const char* model :
       {"", "model {lora {rank: 4 dropout: 0.2} quantize: QUANTIZE_NF4}"}) {
    v1::ResolvedJob job =
        DeepJob("mistral", 2, 32,
                std::string(model) + " training {precision: PRECISION_BF16}");
    job.mutable_spec()->mutable_training()->set_precision(
        v1::TrainingSpec::PRECISION_FP8);
    ExpectRelativelyNear(RunAsAGraph(WithSavings(job, 16)), RunAsAGraph(job),
                         0.02);
  }
}

}  // namespace
}  // namespace lockstep
