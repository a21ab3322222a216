// A job whose plan was too hopeful of its GPUs' memory.
#include "plan/memory_plan.h"
#include "tests/server/state_machine.h"
#include "worker/engine/worker_plan.h"

namespace lockstep {
namespace {

class OutOfMemory : public StateMachine {
 protected:
  static v1::JobSpec LargeJob() {
    v1::JobSpec spec = TinySpec(2);
    spec.mutable_model()->set_preset("qwen2.5-1.5b");
    spec.mutable_data()->set_sequence_length(2048);
    spec.mutable_training()->set_global_batch_size(16);
    return spec;
  }

  static v1::JobSpec JobThatNamesItsLayout() {
    v1::JobSpec spec = LargeJob();
    spec.mutable_training()->set_micro_batch_size(2);
    spec.mutable_tuning()->set_sharding(v1::TuningSpec::SHARDING_NONE);
    spec.mutable_tuning()->set_recompute(v1::TuningSpec::RECOMPUTE_NONE);
    return spec;
  }

  void RunOut() {
    internal::WorkerReport report;
    report.mutable_exited()->set_kind(internal::WorkerOutcome::FAILED);
    report.mutable_exited()->set_message("No memory.");
    report.mutable_exited()->set_out_of_memory(true);
    Report(running_.extract({"job", 1}).mapped(), report);
    Exit({"job", 0}, internal::WorkerOutcome::LOST_PEERS);
    Wait(11);
  }

  int64_t BytesOfRunningLayout() const {
    const v1::ResolvedJob& job = running_.at({"job", 0}).task.job();
    return PlanMemory(ModelDescription(job), WorkloadOf(job.spec())).bytes();
  }
};

TEST_F(OutOfMemory, EachRestartTakesLessUntilNothingSmallerIsLeft) {
  Join({.name = "a", .gpus = 2});
  Submit("job", LargeJob());
  int64_t before = INT64_MAX;
  while (JobOf("job").state() == v1::Job::RUNNING) {
    const int64_t bytes = BytesOfRunningLayout();
    ASSERT_LT(bytes, before);
    before = bytes;
    EXPECT_EQ(JobOf("job").spec().training().global_batch_size(), 16);
    RunOut();
  }
  const v1::Job job = JobOf("job");
  EXPECT_EQ(job.state(), v1::Job::FAILED);
  EXPECT_EQ(job.message(), "No memory.");
  EXPECT_GE(job.restarts(), 3);
  EXPECT_THAT(job.notices(),
              testing::Contains(testing::HasSubstr("ran out of GPU memory")));
  EXPECT_EQ(NodeOf("a").state(), v1::Node::READY);
}

TEST_F(OutOfMemory, WorkersShareSequencesIfNothingElseIsOpen) {
  Join({.name = "a", .gpus = 2});
  Submit("job", JobThatNamesItsLayout());
  RunOut();
  EXPECT_EQ(JobOf("job").state(), v1::Job::RUNNING);
  EXPECT_THAT(JobOf("job").notices(),
              testing::Contains(testing::HasSubstr("context_parallel 2")));
}

TEST_F(OutOfMemory, ALayoutThatTheJobNamesIsNotChanged) {
  Join({.name = "a", .gpus = 2});
  v1::JobSpec spec = JobThatNamesItsLayout();
  spec.mutable_tuning()->set_context_parallel(1);
  Submit("job", spec);
  RunOut();
  EXPECT_EQ(JobOf("job").state(), v1::Job::FAILED);
  EXPECT_EQ(JobOf("job").restarts(), 0);
}

}  // namespace
}  // namespace lockstep
