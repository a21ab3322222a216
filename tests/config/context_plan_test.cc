// When the plan splits sequences, and how it divides the heads.
#include "base/random.h"
#include "config/resolve.h"
#include "fit/fit.h"
#include "plan/head_split.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

TEST(HeadSplit, GivesEachHeadOnceAndWithItsKeyHead) {
  Random random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const int64_t key_heads = random.Between(1, 16);
    const int64_t group = random.Between(1, 9);
    const int64_t heads = key_heads * group;
    const auto workers = static_cast<int>(random.Between(2, 12));
    const int64_t most = random.Between(1, 20);
    const HeadSplit split(heads, key_heads, workers, most);
    EXPECT_LE(split.heads_of_part(), most);
    EXPECT_LE(8 * split.rounds() * split.heads_of_part(),
              9 * CeilDiv(heads, workers));
    int64_t next = 0;
    for (int64_t i = 0; i < split.rounds() * workers; ++i) {
      const auto worker = static_cast<int>(i % workers);
      const Range own = split.HeadsOf(i / workers, worker);
      const Range keys = split.KeyHeadsOf(i / workers, worker);
      for (int64_t head = 0; head < own.size(); ++head, ++next) {
        ASSERT_EQ(own.begin + head, next);
        // As an op pairs them.
        ASSERT_EQ(keys.begin + head / (own.size() / keys.size()), next / group);
      }
    }
    EXPECT_EQ(next, heads);
  }
}

absl::StatusOr<v1::Plan> PlanLongJob(int length,
                                     const std::vector<std::string>& settings) {
  const TempFolder folder;
  folder.Write("a.txt", "text");
  const std::string path = folder.Write("job.yaml", R"(
model: {preset: llama3-8b}
data: {train: a.txt, sequence_length: 1024}
training: {steps: 5, global_batch_size: 1}
optimizer: {state: compact}
output_dir: out)");
  ASSIGN_OR_RETURN(const JobFile file, JobFile::Read(path, settings));
  ASSIGN_OR_RETURN(Resolution resolution,
                   ResolveJobFile(file, ResolveFor::kTraining));
  resolution.job.mutable_spec()->mutable_data()->set_sequence_length(length);
  return FitJob(resolution.job, ValueOf(NamedGpu("h100")));
}

TEST(ContextPlan, SplitsOnlyASequenceThatFitsNoOtherWay) {
  EXPECT_EQ(
      ValueOf(PlanLongJob(1 << 16, {"resources.workers=8"})).context_parallel(),
      1);
  const v1::Plan plan = ValueOf(PlanLongJob(1 << 22, {"resources.workers=8"}));
  EXPECT_TRUE(plan.fits()) << plan.advice();
  EXPECT_EQ(plan.context_parallel(), 8);
  EXPECT_EQ(plan.tokens_per_step(), 1 << 22);
  // Two would do, but six workers would then be idle.
  EXPECT_EQ(
      ValueOf(PlanLongJob(1 << 20, {"resources.workers=8"})).context_parallel(),
      8);
}

TEST(ContextPlan, CountsEachTokenOnceAndChargesTheExchange) {
  const auto plan = [](int degree) {
    return ValueOf(PlanLongJob(
        8192, {"resources.workers=8",
               "training={global_batch_size: 8, micro_batch_size: 1}",
               "tuning={sharding: optimizer, recompute: none}",
               fmt::format("tuning.context_parallel={}", degree)}));
  };
  const v1::Plan whole = plan(1);
  const v1::Plan split = plan(4);
  EXPECT_NEAR(split.flops_per_step() / whole.flops_per_step(), 1, 1e-3);
  // In each of 32 layers, 3/4 of 8,192 tokens' six tensors like the queries,
  // six like the keys and two of FP32 sums.
  const double token_bytes = 6 * 4096 * 2 + 6 * 1024 * 2 + 2 * 32 * 4;
  EXPECT_EQ(split.wire_bytes_per_step() - whole.wire_bytes_per_step(),
            32 * 0.75 * 8192 * token_bytes);
  EXPECT_GT(
      split.with_overlap().exposed_communication_seconds(),
      32 * 0.75 * 8192 * token_bytes / split.assumed_link_bytes_per_second());
}

TEST(ContextPlan, AdvisesWorkersThatShareTheSequence) {
  EXPECT_TRUE(Mentions(ValueOf(PlanLongJob(1 << 22, {})).advice(),
                       {"fits with --set resources.workers=8 or"}));
  EXPECT_TRUE(Mentions(
      ValueOf(PlanLongJob(1 << 22,
                          {"resources.workers=8", "tuning.context_parallel=2"}))
          .advice(),
      {"fits with --set tuning.context_parallel=8"}));
}

TEST(ContextPlan, NeedsWholeGroupsOfWorkers) {
  const std::string four = "tuning.context_parallel=4";
  EXPECT_EQ(ValueOf(PlanLongJob(1024, {four})).workers(), 4);
  EXPECT_TRUE(FailsWith(PlanLongJob(1024, {four, "resources.workers=6"}),
                        {"must divide resources.workers, 6", "to 8"}));
  EXPECT_TRUE(FailsWith(PlanLongJob(1024, {four, "resources.min_workers=2"}),
                        {"must divide resources.min_workers, 2"}));
  EXPECT_TRUE(FailsWith(PlanLongJob(1024, {"tuning.context_parallel=0"}),
                        {"context_parallel is 0", "at least 1"}));
}

}  // namespace
}  // namespace lockstep
