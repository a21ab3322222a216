// Quotas, turns, prerequisites and the policy file.
#include "server/access/policy_file.h"
#include "tests/server/simulation.h"
#include "tests/server/state_machine.h"
#include "tests/support/files.h"

namespace lockstep {
namespace {

using internal::WorkerOutcome;
using testing::ElementsAre;
using testing::IsEmpty;

Policy TwoSlotsAndAnHourEach() {
  internal::UserLimits limits;
  limits.set_gpus(2);
  limits.set_max_hours(1);
  limits.add_folders("/shared/$USER");
  return {.users = UserPolicy(limits, {})};
}

class Sharing : public StateMachine {
 protected:
  Sharing() : StateMachine(TwoSlotsAndAnHourEach()) {}

  // The id's first letter is its owner.
  static event::JobSubmitted NewJob(const std::string& id, int workers,
                                    int priority = 0) {
    v1::JobSpec spec = TinySpec(workers);
    spec.mutable_resources()->set_priority(priority);
    spec.mutable_resources()->set_device(v1::ResourcesSpec::DEVICE_CPU);
    const v1::ResolvedJob job = ResolveUnread(spec);
    return {.id = id,
            .job = job,
            .fitted = job.spec(),
            .real_output_dir = id,
            .owner = id.substr(0, 1)};
  }

  Commands Queue(const std::string& id, int workers, int priority = 0) {
    return Apply(NewJob(id, workers, priority));
  }

  void QueueAfter(const std::string& id, const std::string& first) {
    event::JobSubmitted job = NewJob(id, 1);
    job.after = first;
    EXPECT_THAT(Apply(job), IsEmpty());
  }
};

TEST_F(Sharing, WorkBeyondAQuotaUsesIdleDevicesAndGivesWayFirst) {
  Join({"n", 4});
  Queue("a1", 2, /*priority=*/5);
  Queue("b1", 1);
  EXPECT_THAT(Queue("a2", 1, /*priority=*/5), ElementsAre("start a2/0 on n"));
  EXPECT_THAT(running_.at({"a2", 0}).task.allowed_paths(),
              ElementsAre("/shared/a"));
  EXPECT_THAT(Queue("c1", 1), ElementsAre("save a2/0 on n"));
  EXPECT_THAT(ExitAll("a2", WorkerOutcome::STOPPED),
              ElementsAre("start c1/0 on n"));
  EXPECT_TRUE(Mentions(JobOf("a2").message(),
                       {"beyond a's quota of 2 slots", "take 2"}));
}

TEST(StoredJobs, AreNeverForgottenSinceTheirModelsWouldBeLost) {
  Transition transition(Seconds(0));
  JobTable jobs(transition);
  for (size_t i = 0; i < kMaxEndedJobs + 2; ++i) {
    internal::StoredJob stored;
    stored.mutable_job()->set_id(std::to_string(i));
    stored.mutable_job()->set_in_storage(i == 0);
    jobs.End(jobs.Add(stored, {}), v1::Job::SUCCEEDED, "");
  }
  jobs.ForgetOldest();
  EXPECT_EQ(jobs.Find("1"), nullptr);
  ASSERT_NE(jobs.Find("0"), nullptr);
  EXPECT_EQ(jobs.waiting(), 0);
  jobs.Forget(*jobs.Find("0"));
  EXPECT_EQ(jobs.waiting(), 0);
}

TEST_F(Sharing, WhoeverHasUsedLeastGoesFirstButPreemptsNobodyForIt) {
  Join({"n", 1});
  Queue("a1", 1);
  Wait(30);
  Queue("a2", 1);
  EXPECT_THAT(Queue("b1", 1), IsEmpty());
  EXPECT_TRUE(Mentions(JobOf("a2").message(), {"used less go first"}));
  EXPECT_THAT(ExitAll("a1", WorkerOutcome::COMPLETED),
              ElementsAre("start b1/0 on n"));
  Queue("b2", 1);
  EXPECT_THAT(Wait(100), IsEmpty());
  EXPECT_THAT(Queue("c1", 1), IsEmpty());
  EXPECT_THAT(ExitAll("b1", WorkerOutcome::COMPLETED),
              ElementsAre("start c1/0 on n"));
  EXPECT_THAT(ExitAll("c1", WorkerOutcome::COMPLETED),
              ElementsAre("start a2/0 on n"));
  Apply(event::JobRequest{event::Verb::kDelete, "b1"});
  EXPECT_EQ(cluster_.ledger().users().at("b").usage().device_seconds(), 100);
}

TEST_F(Sharing, AJobThatPassedALargerOneGivesWayToIt) {
  Join({"n", 2});
  Queue("a1", 1);
  Queue("b1", 2);
  EXPECT_THAT(Queue("c1", 1), ElementsAre("start c1/0 on n"));
  EXPECT_THAT(ExitAll("a1", WorkerOutcome::COMPLETED),
              ElementsAre("save c1/0 on n"));
}

TEST_F(Sharing, AJobSavesAndEndsAtItsLongestRun) {
  Join({"n", 1});
  Queue("a1", 1);
  EXPECT_THAT(Wait(3599), IsEmpty());
  EXPECT_THAT(Wait(2), ElementsAre("save a1/0 on n"));
  ExitAll("a1", WorkerOutcome::STOPPED);
  EXPECT_EQ(JobOf("a1").state(), v1::Job::CANCELLED);
  EXPECT_TRUE(Mentions(JobOf("a1").message(), {"limit of 1 hours", "policy"}));
}

TEST_F(Sharing, AChainOfJobsIsCancelledFromTheOneThatFails) {
  Join({"n", 2});
  Queue("a1", 1);
  QueueAfter("a2", "a1");
  QueueAfter("a3", "a2");
  QueueAfter("a4", "a3");
  EXPECT_EQ(JobOf("a2").message(), "It waits for a1 to succeed.");
  EXPECT_THAT(cluster_.jobs().ReadyToResolve(), IsEmpty());
  ExitAll("a1", WorkerOutcome::COMPLETED);
  EXPECT_THAT(cluster_.jobs().ReadyToResolve(), ElementsAre("a2"));
  Apply(event::JobResolved{"a2", absl::InvalidArgumentError("no model")});
  EXPECT_EQ(JobOf("a2").state(), v1::Job::FAILED);
  EXPECT_EQ(JobOf("a4").state(), v1::Job::CANCELLED);
  EXPECT_THAT(cluster_.jobs().ReadyToResolve(), IsEmpty());
}

// The jobs are small enough for the rarer GPU model, which has 56 GPUs.
TEST(SharedSimulation, FiftyUsersKeepTheClusterBusyAndNoneStarves) {
  for (uint64_t seed = 1; seed <= 2; ++seed) {
    const auto report = Simulate({.seed = seed,
                                  .nodes = 25,
                                  .jobs = 600,
                                  .most_workers = 16,
                                  .seconds_between_faults = 20,
                                  .users = 50});
    ASSERT_OK(report);
    EXPECT_GT(report->endings.at("SUCCEEDED"), 570);
    EXPECT_GT(report->utilisation, 0.9);
    EXPECT_LT(report->longest_user_wait, 300);
  }
}

TEST(PolicyFile, AnEntryOverridesTheDefaultsWhichAdminsAreFreeOf) {
  const TempFolder folder;
  const UserPolicy policy = ValueOf(ReadPolicyFile(
      folder.Write("p.yaml",
                   "\xEF\xBB\xBF"
                   "default: {gpus: 8, max_priority: 0, folders: [/s/$USER, "
                   "/s/models]}\r\n"
                   "users:\r\n  big: {gpus: 64, folders: /s/big data}\r\n"),
      AllowedPaths({"/s"})));
  EXPECT_THAT(policy.LimitsOf("x", false).folders(),
              ElementsAre("/s/x", "/s/models"));
  EXPECT_THAT(policy.LimitsOf("big", false).folders(),
              ElementsAre("/s/big data"));
  EXPECT_EQ(policy.LimitsOf("big", false).gpus(), 64);
  v1::JobSpec spec;
  spec.mutable_resources()->set_priority(2'000'000'000);
  EXPECT_TRUE(FailsWith(policy.CheckJob(spec, "big", false),
                        {"resources.priority", "at most 0"}));
  EXPECT_OK(policy.CheckJob(spec, "submitter", true));
}

TEST(PolicyFile, AMistakeIsRefusedByItsLine) {
  const TempFolder folder;
  for (const auto& [text, problem] : std::map<std::string, std::string>{
           {"defaults: {}", "not a key"},
           {"default: {gpu: 1}", "not a limit"},
           {"default: {gpus: many}", "whole number"},
           {"default: {gpus: -1}", "0 or more"},
           {"default: {gpus: 1, gpus: 2}", "twice"},
           {"default: {max_hours: 0}", "above 0"},
           {"default: {folders: []}", "empty"},
           {"default: {folders: [home]}", "absolute"},
           {"default: {folders: [/etc]}", "--allow-path"},
           {"users: [a]", "mapping"},
           {"users: {a b: {}}", "name"}}) {
    EXPECT_TRUE(FailsWith(ReadPolicyFile(folder.Write("p.yaml", "\n" + text),
                                         AllowedPaths({"/s"}))
                              .status(),
                          {"p.yaml:2", problem}));
  }
}

}  // namespace
}  // namespace lockstep
