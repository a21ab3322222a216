// What the plan makes of sequences that need tiles or offloading.
#include "base/random.h"
#include "config/resolve.h"
#include "fit/fit.h"
#include "plan/phase_sharing.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

class LongPlan : public testing::Test {
 protected:
  absl::StatusOr<Resolution> Resolved(
      const std::vector<std::string>& settings) const {
    const std::string path = folder_.Write(
        "job.yaml",
        "model: {preset: llama3-8b, lora: {}}\ndata: {train: a.txt, "
        "sequence_length: 524288}\ntraining: {steps: 5, global_batch_size: 1, "
        "precision: bf16}\noutput_dir: out\n");
    ASSIGN_OR_RETURN(const JobFile file, JobFile::Read(path, settings));
    return ResolveJobFile(file, ResolveFor::kPlanning);
  }

  v1::Plan PlanOf(const std::vector<std::string>& settings) const {
    v1::ResolvedJob job = ValueOf(Resolved(settings)).job;
    return FitJob(job, hardware_);
  }

  TempFolder folder_;
  Hardware hardware_ = ValueOf(NamedGpu("h100"));
};

TEST_F(LongPlan, FitsHalfAMillionTokensOnOneGpu) {
  const v1::Plan plan = PlanOf({});
  EXPECT_TRUE(plan.fits()) << plan.advice();
  EXPECT_EQ(plan.offload(), v1::TuningSpec::OFFLOAD_ACTIVATIONS);
  EXPECT_EQ(plan.tile_tokens(), 16384);
  EXPECT_LT(plan.memory().activations() / 524288, 100 << 10);
  // All but the last two of 32 blocks' inputs, in BF16.
  EXPECT_EQ(plan.offloaded_bytes_per_worker(), 30.0 * 524288 * 4096 * 2);
  EXPECT_GT(plan.host_bytes_per_worker(), plan.offloaded_bytes_per_worker());
}

TEST_F(LongPlan, AddsNoMoreThanTheLengthNeeds) {
  const v1::Plan usual = PlanOf({"data.sequence_length=65536"});
  EXPECT_EQ(usual.tile_tokens(), 0);
  EXPECT_EQ(usual.offload(), v1::TuningSpec::OFFLOAD_NONE);
  const v1::Plan tiled = PlanOf({"data.sequence_length=131072"});
  EXPECT_TRUE(tiled.fits());
  EXPECT_GT(tiled.tile_tokens(), 0);
  EXPECT_EQ(tiled.offload(), v1::TuningSpec::OFFLOAD_NONE);
}

TEST_F(LongPlan, ChecksTheNodesMemoryAndNamesWhatWouldFit) {
  EXPECT_TRUE(Mentions(PlanOf({"tuning.offload=none"}).advice(),
                       {"It fits with --set tuning.offload=activations"}));
  EXPECT_TRUE(Mentions(PlanOf({"tuning.tile_tokens=0"}).advice(),
                       {"It fits with --set tuning.tile_tokens=16384"}));
  hardware_.host_memory_bytes = 100 * 0x1p30;
  const v1::Plan plan = PlanOf({});
  EXPECT_FALSE(plan.fits());
  EXPECT_TRUE(Mentions(plan.advice(), {"must offload 120", "room for 88",
                                       "data.sequence_length=262144"}));
}

TEST_F(LongPlan, ChargesALinkThatComputationCannotHide) {
  const std::string length = "data.sequence_length=16384";
  const auto seconds = [&](const std::string& tuning) {
    return PlanOf({length, tuning}).estimated_step_seconds();
  };
  EXPECT_EQ(seconds("tuning.offload=activations"),
            seconds("tuning.recompute=blocks"));
  hardware_.host_link_bytes_per_second = 1e8;
  EXPECT_GT(seconds("tuning.offload=activations"),
            2 * 30.0 * 16384 * 4096 * 2 / 1e8);
}

TEST_F(LongPlan, WhatGrowsWithTheLengthDoesNotDependOnTheMlp) {
  for (const std::string precision : {"bf16", "fp8"}) {
    const auto growth = [&](int mlp_width) {
      double bytes = 0;
      for (const auto& [length, sign] : {std::pair{131072, -1}, {262144, 1}}) {
        v1::ResolvedJob job =
            ValueOf(
                Resolved({"model.lora=null", "tuning.tile_tokens=1024",
                          "training.precision=" + precision,
                          "resources.workers=8", "tuning.offload=activations",
                          "training.global_batch_size=8",
                          fmt::format("data.sequence_length={}", length)}))
                .job;
        job.mutable_shape()->set_mlp_width(mlp_width);
        bytes += sign * FitJob(job, hardware_).memory().activations();
      }
      return bytes;
    };
    EXPECT_EQ(growth(1024), growth(16384)) << precision;
  }
}

TEST_F(LongPlan, RefusesKeysThatContradictEachOther) {
  EXPECT_TRUE(
      FailsWith(Resolved({"tuning={offload: activations, recompute: mlp}"}),
                {"tuning.offload", "recompute: blocks"}));
  EXPECT_TRUE(FailsWith(Resolved({"tuning={tile_tokens: 64, recompute: none}"}),
                        {"tuning.tile_tokens", "recompute: blocks"}));
  EXPECT_TRUE(
      FailsWith(Resolved({"tuning.tile_tokens=100"}), {"multiple of 16"}));
}

TEST(PhaseSharing, OverlapsOnlyBlocksWithNoPhaseInCommon) {
  Random random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<PhasedBlock> blocks(random.Between(1, 12));
    for (PhasedBlock& block : blocks)
      block = {random.Between(0, 9),
               static_cast<unsigned>(random.Between(0, 15))};
    const int64_t end = PlaceByPhases(blocks);
    std::vector<unsigned> phases_by_byte(end);
    for (const PhasedBlock& block : blocks) {
      for (int64_t i = block.offset; i < block.offset + block.bytes; ++i) {
        EXPECT_EQ(phases_by_byte.at(i) & block.phases, 0);
        phases_by_byte.at(i) |= block.phases;
      }
    }
  }
}

}  // namespace
}  // namespace lockstep
