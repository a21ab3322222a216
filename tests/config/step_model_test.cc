#include "fit/step_model.h"

#include <cmath>

#include "base/random.h"
#include "config/adaptation.h"
#include "model/presets.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

ModelDescription Described(const std::string& preset, bool lora = false) {
  v1::ModelSpec spec;
  if (lora) *spec.mutable_lora() = DefaultLora();
  return ModelDescription(ValueOf(PresetConfig(preset)).shape, spec);
}

Workload WorkOn(int workers, int sharding_stage = 0, int64_t passes = 1) {
  return {.compute = DType::kBF16,
          .sequence_length = 128,
          .micro_batch_size = 1,
          .batch_size = passes,
          .workers = workers,
          .shard_optimizer = sharding_stage >= 1,
          .shard_gradients = sharding_stage >= 2,
          .shard_weights = sharding_stage >= 3,
          .shard_group = sharding_stage >= 1 ? workers : 1,
          .narrow_gradients = true};
}

TEST(Buckets, ShrinkToOneMatrixAsBackwardEnds) {
  const ModelDescription model = Described("smollm2-135m");
  const auto layout = ParameterLayout::OfTrained(model, 2);
  Workload work = WorkOn(2);
  for (const int64_t bytes : {0, 25 << 20, 1 << 30}) {
    work.bucket_bytes = bytes;
    const std::vector<Bucket> buckets = PlanBuckets(layout, work);
    // The vectors and the embedding follow it.
    EXPECT_EQ(buckets.end()[-3].extent,
              layout.ExtentOf(*model.blocks[0][0].linear_layers()[0]->weight));
    EXPECT_GE(buckets.front().extent.size() * 4, 25 << 20);
  }
}

TEST(Buckets, TakeTurnsWithoutOverwritingOrWaitingForTheirNeighbour) {
  Random random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<Bucket> buckets(random.Between(1, 12));
    int64_t largest = 0;
    for (Bucket& bucket : buckets) {
      bucket = {.extent = {0, random.Between(1, 20)}, .transient = true};
      largest = std::max(largest, bucket.extent.size());
    }
    const std::vector<RingSlot> slots = PlanRing(buckets);
    const auto count = static_cast<int>(buckets.size());
    // When each element was last written, counting buckets over two passes.
    std::vector<int> written(2 * largest, -1);
    for (int time = 0; time < 2 * count; ++time) {
      const int index = time % count;
      const RingSlot& turn = slots[index];
      const int awaited = time - 1 - (index - turn.follows - 1 + count) % count;
      EXPECT_TRUE(index == 0 || awaited < time - 1);
      for (int64_t i = 0; i < buckets[index].extent.size(); ++i) {
        EXPECT_LE(std::exchange(written.at(turn.first_element + i), time),
                  std::max(awaited, -1));
      }
    }
  }
}

TEST(StepModel, LiesBetweenTheLongerStreamAndTheSumOfBoth) {
  Random random(2);
  for (int trial = 0; trial < 60; ++trial) {
    constexpr std::array kNames = {"tiny", "gpt2-124m", "llama-7b"};
    const ModelDescription model =
        Described(kNames[random.Between(0, 2)], trial % 3 == 0);
    Workload work =
        WorkOn(2 * static_cast<int>(random.Between(1, 32)),
               static_cast<int>(random.Between(0, 3)), random.Between(1, 9));
    if (work.shard_optimizer && trial % 2 == 0) work.shard_group = 2;
    work.recompute = static_cast<Recompute>(random.Between(0, 3));
    const double computing = 3.0 * static_cast<double>(work.batch_size) + 0.1;
    const double sending = computing * std::exp(4 * random.Uniform() - 3);
    const RingSpeed ring{0, WireBytesPerStep(model, work) / sending};
    const StepSpeeds speeds{0.9, 0.3, 1.8, 0.1, ring, ring, ring};
    const auto off = EstimateStep(model, work, false, speeds);
    EXPECT_NEAR(off.step_seconds() / (computing + sending), 1, 1e-5);
    EXPECT_NEAR(off.exposed_communication_seconds() / sending, 1, 1e-5);
    const double on = EstimateStep(model, work, true, speeds).step_seconds();
    EXPECT_LT(on, off.step_seconds());
    EXPECT_GT(on, 0.99999 * std::max(computing, sending));
  }
}

TEST(StepModel, OnAFastLinkOnlyWhatFinishesLastIsExposed) {
  const ModelDescription model = Described("gpt2-124m");
  // Each of two workers sends every element once, in two bytes.
  constexpr double kTablesBytes = 2.0 * (50304 + 1024) * 768;
  EXPECT_NEAR(EstimateStep(model, WorkOn(2), true, {0.7, 0.9, 1.4, 0, {0, 1e9}})
                  .exposed_communication_seconds(),
              kTablesBytes / 1e9, 0.005);
}

}  // namespace
}  // namespace lockstep
