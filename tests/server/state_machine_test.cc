// The coordinator's real logic, driven by scripts and by chance.
#include "tests/server/state_machine.h"

#include <set>

#include "server/cluster/cluster.h"
#include "server/monitor/cluster_metrics.h"
#include "tests/server/simulation.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using internal::WorkerOutcome;
using testing::ElementsAre;
using testing::IsEmpty;
using v1::Job;
using Verb = event::Verb;

TEST_F(StateMachine, ABackfilledJobGivesWayOnceTheJobAheadCanStart) {
  Join({"a", 2});
  EXPECT_THAT(Submit("first", 1), ElementsAre("start first/0 on a"));
  EXPECT_THAT(Submit("pair", 2), IsEmpty());
  EXPECT_EQ(JobOf("pair").message(),
            "It waits for running jobs to leave 2 slots free.");
  EXPECT_THAT(Submit("small", 1), ElementsAre("start small/0 on a"));
  EXPECT_THAT(Exit({"first", 0}, WorkerOutcome::COMPLETED),
              ElementsAre("save small/0 on a"));
  EXPECT_THAT(Submit("late", 1), IsEmpty());
  EXPECT_TRUE(Mentions(JobOf("late").message(), {"waits behind"}));
  EXPECT_THAT(Exit({"small", 0}, WorkerOutcome::STOPPED),
              ElementsAre("start pair/0 on a", "start pair/1 on a"));
  EXPECT_THAT(ExitAll("pair", WorkerOutcome::COMPLETED),
              ElementsAre("start small/0 on a", "start late/0 on a"));
  EXPECT_EQ(JobOf("small").restarts(), 0);
}

// Each small job takes 10 turns, and one arrives every turn.
TEST_F(StateMachine, AFlowOfSmallJobsDelaysALargeOneOnlyByThoseAheadOfIt) {
  Join({"a", 4});
  Submit("huge", 5);
  std::map<std::string, int> turns_run;
  int turn = 0;
  for (; !running_.contains({"large", 0}); ++turn) {
    ASSERT_LT(turn, 100);
    if (turn == 3) Submit("large", 4);
    Submit(fmt::format("small-{}", turn), 1);
    for (const auto& [rank, worker] : std::map(running_)) {
      if (JobOf(rank.first).state() == Job::STOPPING) {
        Exit(rank, WorkerOutcome::STOPPED);
      } else if (++turns_run[rank.first] == 10) {
        Exit(rank, WorkerOutcome::COMPLETED);
      }
    }
  }
  EXPECT_LE(turn, 3 + 10 + 1);
  EXPECT_TRUE(Mentions(JobOf("huge").message(), {"needs 5 slots", "have 4"}));
}

TEST_F(StateMachine, PriorityPreemptsNoMoreThanItNeeds) {
  Join({"a", 4});
  Submit("old", 1);
  Submit("pair", 2);
  Submit("young", 1);
  EXPECT_THAT(Submit("equal", 2), IsEmpty());
  EXPECT_THAT(Submit("urgent", 2, 5),
              ElementsAre("save pair/0 on a", "save pair/1 on a"));
  EXPECT_THAT(ExitAll("pair", WorkerOutcome::STOPPED),
              ElementsAre("start urgent/0 on a", "start urgent/1 on a"));
  EXPECT_EQ(JobOf("pair").state(), Job::QUEUED);
}

TEST_F(StateMachine, AGangHasOneGpuModelAndEachRankItsOwnGpu) {
  Submit("early", 3);
  EXPECT_THAT(Join({"a", 8, 2, "H100"}), IsEmpty());
  EXPECT_THAT(Join({"b", 8, 2, "A100"}), IsEmpty());
  EXPECT_TRUE(
      Mentions(JobOf("early").message(), {"3 GPUs of one model", "have 2"}));
  EXPECT_THAT(Join({"c", 8, 2, "H100"}),
              ElementsAre("start early/0 on a", "start early/1 on a",
                          "start early/2 on c"));
  EXPECT_EQ(JobOf("early").spec().resources().device(),
            v1::ResourcesSpec::DEVICE_CUDA);
  const internal::GpuAssignment& gpus = running_.at({"early", 1}).task.gpus();
  ASSERT_EQ(gpus.gpus_size(), 2);
  EXPECT_EQ(gpus.gpus(gpus.local_rank()).uuid(), "GPU-a-1");
  EXPECT_EQ(JobOf("early").workers(1).gpu(), "GPU-a-1");
  EXPECT_EQ(NodeOf("c").free_gpus(), 1);
  EXPECT_EQ(NodeOf("c").free_cpu_slots(), 8);

  internal::AgentMessage twin = FakeNode{"c", 1, 2}.Hello();
  twin.mutable_hello()->mutable_node()->set_name("twin");
  Apply(event::AgentSaid{"twin", twin});
  EXPECT_THAT(NodeOf("twin").gpus(), IsEmpty());
  EXPECT_TRUE(Mentions(NodeOf("twin").gpu_problem(), {"agent c already"}));
}

TEST_F(StateMachine, AGangGoesBackToItsOwnGpusWhileTheyAreFree) {
  const auto gpus = [&] {
    const auto& uuids = running_.at({"job", 0}).task.gang_gpus();
    return std::vector<std::string>(uuids.begin(), uuids.end());
  };
  Join({"a", 1, 4});
  Submit("other", 1);
  Submit("job", 3);
  const std::vector<std::string> first = {"GPU-a-1", "GPU-a-2", "GPU-a-3"};
  ASSERT_EQ(gpus(), first);
  ExitAll("other", WorkerOutcome::COMPLETED);
  // Its node is now suspect, but there is no other.
  ExitAll("job", WorkerOutcome::CRASHED);
  EXPECT_EQ(gpus(), first);
  ExitAll("job", WorkerOutcome::STOPPED);
  EXPECT_EQ(gpus(), first);

  Join({"b", 1, 3});
  Join({"c", 1, 4});
  ExitAll("job", WorkerOutcome::STOPPED);
  EXPECT_THAT(gpus(), ElementsAre("GPU-b-0", "GPU-b-1", "GPU-b-2"));
  Join({"ab", 1, 3});
  ExitAll("job", WorkerOutcome::STOPPED);
  EXPECT_THAT(gpus(), ElementsAre("GPU-b-0", "GPU-b-1", "GPU-b-2"));
}

TEST_F(StateMachine, AJobThatNoNodeCanHoldSaysWhy) {
  v1::JobSpec spec = TinySpec(1);
  spec.mutable_resources()->set_device(v1::ResourcesSpec::DEVICE_CUDA);
  spec.mutable_model()->set_preset("llama-13b");
  Submit("job", spec);
  internal::AgentMessage hello = FakeNode{"a"}.Hello();
  hello.mutable_hello()->mutable_node()->set_gpu_problem("No driver.");
  Apply(event::AgentSaid{"a", hello});
  EXPECT_TRUE(
      Mentions(JobOf("job").message(), {"needs a GPU", "On a: No driver."}));
  EXPECT_THAT(Join({"b", 1, 8}), IsEmpty());
  EXPECT_TRUE(
      Mentions(JobOf("job").message(), {"No node", "does not fit in memory"}));
  // It does not shrink to fewer GPUs than its shards need.
  spec.mutable_resources()->set_workers(8);
  spec.mutable_resources()->set_min_workers(1);
  Submit("busy", 6);
  EXPECT_THAT(Submit("elastic", spec), IsEmpty());
}

TEST_F(StateMachine, TheCauseOutranksItsSymptomsInAnyOrder) {
  Join({"a", 3});
  Submit("job", 3);
  EXPECT_THAT(Exit({"job", 2}, WorkerOutcome::LOST_PEERS, "symptom"),
              ElementsAre("abandon job/0 on a", "abandon job/1 on a"));
  EXPECT_THAT(Exit({"job", 0}, WorkerOutcome::FAILED, "cause"), IsEmpty());
  EXPECT_EQ(JobOf("job").state(), Job::STOPPING);
  Exit({"job", 1}, WorkerOutcome::LOST_PEERS, "symptom");
  EXPECT_EQ(JobOf("job").state(), Job::FAILED);
  EXPECT_EQ(JobOf("job").message(), "cause");
}

TEST_F(StateMachine,
       RestartsBackOffWithinABudgetThatOnlyANewerCheckpointRefills) {
  Join({"a", 1});
  v1::JobSpec spec = TinySpec(1);
  spec.mutable_resources()->set_max_restarts(2);
  Submit("job", spec);
  internal::WorkerReport saved;
  saved.set_checkpoint_step(5);
  EXPECT_THAT(Exit({"job", 0}, WorkerOutcome::CRASHED),
              ElementsAre("start job/0 on a"));
  for (int i = 0; i < 2; ++i) {
    Report(running_.at({"job", 0}), saved);
    EXPECT_EQ(Exit({"job", 0}, WorkerOutcome::CRASHED).size(), 1 - i);
  }
  EXPECT_THAT(Wait(1), ElementsAre("start job/0 on a"));
  Exit({"job", 0}, WorkerOutcome::CRASHED, "died");
  EXPECT_TRUE(
      Mentions(JobOf("job").message(), {"Rank 0 on a died.", "2 restarts"}));
  EXPECT_EQ(JobOf("job").restarts(), 3);
  EXPECT_EQ(NodeOf("a").state(), v1::Node::READY) << "it was the only node";
}

TEST_F(StateMachine, ANodeThatFailsSeveralJobsIsQuarantinedForAWhile) {
  Join({"bad", 1});
  Join({"good", 3});
  for (const std::string id : {"x", "y", "z"}) {
    EXPECT_THAT(Submit(id, 1), ElementsAre("start " + id + "/0 on bad"));
    EXPECT_THAT(Exit({id, 0}, WorkerOutcome::FAULTED),
                ElementsAre("start " + id + "/0 on good"));
    ExitAll(id, WorkerOutcome::COMPLETED);
  }
  EXPECT_EQ(NodeOf("bad").state(), v1::Node::QUARANTINED);
  EXPECT_THAT(Submit("next", 4), IsEmpty());
  EXPECT_THAT(Wait(30 * 60 + 1), testing::Contains("start next/3 on bad"));
}

TEST_F(StateMachine, OneOutageUnderSeveralJobsQuarantinesNothing) {
  Join({"a", 3});
  for (const std::string id : {"x", "y", "z"}) Submit(id, 1);
  Join({"b", 3});
  heard_.erase("a");
  Wait(12);
  for (const std::string id : {"x", "y", "z"})
    EXPECT_EQ(JobOf(id).restarts(), 1);
  Join({"a", 3});
  EXPECT_THAT(Submit("next", 1), ElementsAre("start next/0 on a"));
}

TEST_F(StateMachine, ARestartedCoordinatorGivesAgentsTimeToFindIt) {
  Join({"a", 1});
  Submit("job", 1);
  Submit("next", 1);
  StoredCluster state;
  state.nodes.push_back(cluster_.nodes().records().at("a").stored);
  for (const auto& [place, record] : cluster_.jobs().line())
    state.jobs.emplace_back(record->stored, record->resolved);
  Cluster restarted({}, std::move(state), Seconds(0));
  const auto state_after = [&](int seconds, const std::string& id) {
    EXPECT_OK(restarted.Apply(event::Tick{}, {Seconds(seconds)}));
    return ValueOf(restarted.FindJob(id))->job().state();
  };
  EXPECT_OK(restarted.Apply(event::AgentSaid{"b", FakeNode{"b"}.Hello()},
                            {Seconds(5)}));
  EXPECT_EQ(state_after(9, "next"), v1::Job::QUEUED);
  EXPECT_EQ(state_after(11, "next"), v1::Job::RUNNING);
  EXPECT_EQ(state_after(39, "job"), v1::Job::RUNNING);
  EXPECT_EQ(state_after(41, "job"), v1::Job::QUEUED);
}

TEST_F(StateMachine, AWorkerThatWasGivenUpHoldsItsSlotUntilItIsKilled) {
  Join({"a", 1});
  Submit("job", 1);
  const Started stale = running_.at({"job", 0});
  Join({"b", 1});
  heard_.erase("a");
  EXPECT_THAT(Wait(10), IsEmpty());
  EXPECT_THAT(Wait(1), ElementsAre("start job/0 on b"));
  Submit("next", 1);
  internal::AgentMessage hello = FakeNode{"a"}.Hello();
  *hello.mutable_hello()->add_workers()->mutable_id() = stale.task.id();
  EXPECT_THAT(Apply(event::AgentSaid{"a", hello}),
              ElementsAre("kill job/0 on a"));
  internal::WorkerReport report;
  report.mutable_step()->set_step(99);
  Report(stale, report);
  EXPECT_EQ(JobOf("job").step(), 0);
  report.mutable_exited()->set_kind(WorkerOutcome::COMPLETED);
  EXPECT_THAT(Report(stale, report), ElementsAre("start next/0 on a"));
  EXPECT_EQ(JobOf("job").state(), Job::RUNNING);
}

TEST_F(StateMachine, SoDoesOneWhoseNodeReturnsWhileItsGangIsStillStopping) {
  Join({"a", 1});
  Join({"b", 1});
  Submit("job", 2);
  heard_.erase("a");
  EXPECT_THAT(Wait(11), ElementsAre("kill job/1 on b"));
  internal::AgentMessage hello = FakeNode{"a"}.Hello();
  *hello.mutable_hello()->add_workers()->mutable_id() =
      running_.at({"job", 0}).task.id();
  EXPECT_THAT(Apply(event::AgentSaid{"a", hello}),
              ElementsAre("kill job/0 on a"));
  EXPECT_THAT(Exit({"job", 1}, WorkerOutcome::LOST_PEERS), IsEmpty());
  EXPECT_EQ(Exit({"job", 0}, WorkerOutcome::LOST_PEERS).size(), 2);
}

TEST_F(StateMachine, AnElasticJobStartsSmallAndGrowsAheadOfLaterJobs) {
  Join({"a", 2});
  EXPECT_EQ(Submit("job", 3, 0, 2).size(), 2);
  Submit("later", 1);
  internal::WorkerReport ready;
  ready.mutable_ready();
  Report(running_.at({"job", 0}), ready);
  EXPECT_THAT(Join({"b", 1}), IsEmpty());
  EXPECT_THAT(Wait(2), ElementsAre("save job/0 on a", "save job/1 on a"));
  EXPECT_EQ(ExitAll("job", WorkerOutcome::STOPPED).size(), 3);
  EXPECT_EQ(JobOf("later").state(), Job::QUEUED);
}

TEST_F(StateMachine, AnElasticJobTakesWholeGroupsOfItsContextParallelDegree) {
  Join({"a", 3});
  v1::JobSpec spec = TinySpec(6);
  spec.mutable_resources()->set_min_workers(2);
  spec.mutable_tuning()->set_context_parallel(2);
  EXPECT_EQ(Submit("job", spec).size(), 2);
  internal::WorkerReport ready;
  ready.mutable_ready();
  Report(running_.at({"job", 0}), ready);
  EXPECT_THAT(Wait(2), IsEmpty()) << "a third worker is of no use";
  EXPECT_EQ(Join({"b", 2}).size(), 2) << "it saves, to grow";
  EXPECT_EQ(ExitAll("job", WorkerOutcome::STOPPED).size(), 4);
}

TEST_F(StateMachine, TheQueueAndTheMemoryOfEndedJobsAreBounded) {
  const auto series = [&] {
    MetricSet metrics;
    AddClusterMetrics(cluster_, {}, metrics);
    return std::ranges::count(metrics.Serialize(), '\n');
  };
  const int64_t at_first = series();
  const v1::ResolvedJob job = ResolveUnread(TinySpec(1));
  for (size_t i = 0; i < kMaxWaitingJobs; ++i)
    Apply(event::JobSubmitted{std::to_string(i), job, job.spec()});
  EXPECT_TRUE(absl::IsResourceExhausted(
      Try(event::JobSubmitted{"more", job, job.spec()}).status()));
  for (size_t i = 0; i < kMaxWaitingJobs; ++i)
    Apply(event::JobRequest{Verb::kCancel, std::to_string(i)});
  EXPECT_EQ(cluster_.jobs().by_age().size(), kMaxEndedJobs);
  EXPECT_EQ(series(), at_first);
}

TEST_F(StateMachine, AMovedJobAvoidsTheNodeOnlyWhileOthersHaveRoom) {
  Join({"a", 1});
  Submit("job", 1);
  EXPECT_TRUE(Mentions(MessageOf(Try(event::MoveRequest{"job", "a"}).status()),
                       {"room for 0"}));
  Join({"b", 2});
  EXPECT_TRUE(Mentions(MessageOf(Try(event::MoveRequest{"job"}).status()),
                       {"No node is holding"}));
  EXPECT_THAT(Apply(event::MoveRequest{"job", "a"}),
              ElementsAre("save job/0 on a"));
  EXPECT_THAT(Apply(event::MoveRequest{"job", "a"}), IsEmpty());
  EXPECT_THAT(ExitAll("job", WorkerOutcome::STOPPED),
              ElementsAre("start job/0 on b"));
  Apply(event::DrainRequest{"b"});
  EXPECT_THAT(ExitAll("job", WorkerOutcome::STOPPED),
              ElementsAre("start job/0 on a"));
  EXPECT_EQ(JobOf("job").restarts(), 0);
}

TEST(Simulation, InvariantsHoldUnderFaultsAndEveryJobEnds) {
  std::map<std::string, int> faults;
  for (uint64_t seed = 1; seed <= 4; ++seed) {
    const auto report = Simulate(
        {.seed = seed, .nodes = 12, .jobs = 150, .seconds_between_faults = 5});
    ASSERT_OK(report);
    EXPECT_GT(report->endings.at("SUCCEEDED"), 100);
    faults.insert(report->faults.begin(), report->faults.end());
  }
  EXPECT_EQ(faults.size(), 8);
}

}  // namespace
}  // namespace lockstep
