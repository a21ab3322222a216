// The coordinator's real logic, driven by scripts and by chance.
#include "base/random.h"
#include "server/coordinator/cluster.h"
#include "server/coordinator/history.h"
#include "server/coordinator/placement.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using internal::WorkerOutcome;
using testing::ElementsAre;
using testing::IsEmpty;
using v1::Job;

// Plays the agents: it keeps the workers that they were told to start.
class StateMachine : public testing::Test {
 protected:
  using Rank = std::pair<std::string, int>;
  using Commands = std::vector<std::string>;

  Commands Join(const std::string& node, int slots) {
    internal::AgentMessage message;
    message.mutable_hello()->mutable_node()->set_name(node);
    message.mutable_hello()->mutable_node()->set_cpu_slots(slots_[node] =
                                                               slots);
    return Apply(Cluster::AgentSaid{node, message});
  }

  Commands Lose(const std::string& node) {
    slots_.erase(node);
    std::erase_if(running_,
                  [&](const auto& worker) { return worker.second == node; });
    return Apply(Cluster::AgentLost{node});
  }

  Commands Submit(const std::string& id, int workers, int priority = 0) {
    v1::ResolvedJob job;
    job.mutable_spec()->mutable_resources()->set_workers(workers);
    job.mutable_spec()->mutable_resources()->set_priority(priority);
    return Apply(Cluster::JobSubmitted{id, job});
  }

  Commands Exit(const Rank& rank, WorkerOutcome::Kind kind,
                const std::string& why = "") {
    internal::AgentMessage message;
    internal::AgentMessage::WorkerExited& exited = *message.mutable_exited();
    exited.mutable_id()->set_job_id(rank.first);
    exited.mutable_id()->set_attempt(1);
    exited.mutable_id()->set_rank(rank.second);
    exited.mutable_outcome()->set_kind(kind);
    exited.mutable_outcome()->set_message(why);
    return Apply(Cluster::AgentSaid{running_.extract(rank).mapped(), message});
  }

  Commands Apply(const Cluster::Event& event) {
    Commands commands;
    for (const auto& action : cluster_.Apply(event, {})) {
      const auto* told = std::get_if<Cluster::TellAgent>(&action);
      if (told == nullptr || told->command.has_welcome()) continue;
      const bool start = told->command.has_start();
      const internal::WorkerId& id =
          start ? told->command.start().id() : told->command.stop().id();
      if (start) running_[{id.job_id(), id.rank()}] = told->node;
      commands.push_back(fmt::format("{} {}/{} on {}",
                                     start ? "start"
                                     : told->command.stop().abandon()
                                         ? "abandon"
                                         : "stop",
                                     id.job_id(), id.rank(), told->node));
    }
    return commands;
  }

  const Job& JobOf(const std::string& id) const {
    return *cluster_.FindJob(id);
  }

  Cluster cluster_;
  std::map<std::string, int> slots_;
  std::map<Rank, std::string> running_;
};

TEST_F(StateMachine, GangsStartWholeByPriorityAndThenArrival) {
  Join("a", 2);
  EXPECT_THAT(Submit("first", 1), ElementsAre("start first/0 on a"));
  EXPECT_THAT(Submit("huge", 9), IsEmpty());
  EXPECT_THAT(Submit("pair", 2), IsEmpty());
  EXPECT_THAT(Submit("small", 1), IsEmpty());
  EXPECT_EQ(JobOf("small").message(), "It waits behind pair.");
  EXPECT_THAT(Submit("urgent", 1, 5), ElementsAre("start urgent/0 on a"));
  EXPECT_THAT(Exit({"first", 0}, WorkerOutcome::COMPLETED), IsEmpty());
  EXPECT_THAT(Apply(Cluster::CancelRequested{"pair"}),
              ElementsAre("start small/0 on a"));
}

TEST_F(StateMachine, TheCauseOutranksItsSymptomsInAnyOrder) {
  Join("a", 3);
  Submit("job", 3);
  EXPECT_THAT(Exit({"job", 2}, WorkerOutcome::LOST_PEERS, "symptom"),
              ElementsAre("abandon job/0 on a", "abandon job/1 on a"));
  EXPECT_THAT(Exit({"job", 0}, WorkerOutcome::FAILED, "cause"), IsEmpty());
  EXPECT_EQ(JobOf("job").state(), Job::STOPPING);
  Exit({"job", 1}, WorkerOutcome::LOST_PEERS, "symptom");
  EXPECT_EQ(JobOf("job").state(), Job::FAILED);
  EXPECT_EQ(JobOf("job").message(), "cause");
}

TEST_F(StateMachine, AStopLetsRankZeroFinishSaving) {
  Join("a", 2);
  Submit("job", 2);
  EXPECT_THAT(Exit({"job", 1}, WorkerOutcome::STOPPED),
              ElementsAre("stop job/0 on a"));
  Exit({"job", 0}, WorkerOutcome::STOPPED);
  EXPECT_EQ(JobOf("job").state(), Job::CANCELLED);
}

TEST_F(StateMachine, AReportFromAnotherAttemptIsIgnored) {
  Join("a", 1);
  Submit("job", 1);
  internal::WorkerReport report;
  report.mutable_id()->set_job_id("job");
  for (const int attempt : {1, 0, 2}) {
    report.mutable_id()->set_attempt(attempt);
    report.mutable_step()->set_step(10 + attempt);
    Apply(report);
    EXPECT_EQ(cluster_.IsRunning(report.id()), attempt == 1);
  }
  EXPECT_EQ(JobOf("job").step(), 11);
}

TEST_F(StateMachine, RandomEventsNeverOverbookANodeOrStrandAJob) {
  Random random(1);
  const auto any_worker = [&] {
    return std::next(running_.begin(),
                     random.Between(0, std::ssize(running_) - 1))
        ->first;
  };
  int submitted = 0;
  for (int i = 0; i < 12'000; ++i) {
    const int64_t choice = random.Between(0, 19);
    const std::string node = fmt::format("n{}", random.Between(0, 5));
    if (choice == 0) {
      slots_.contains(node)
          ? Lose(node)
          : Join(node, static_cast<int>(random.Between(1, 4)));
    } else if (choice < 4) {
      Submit(std::to_string(submitted++),
             static_cast<int>(random.Between(1, 6)),
             static_cast<int>(random.Between(0, 2)));
    } else if (choice == 4) {
      Apply(Cluster::CancelRequested{
          std::to_string(submitted - random.Between(0, 5))});
    } else if (!running_.empty()) {
      Exit(any_worker(), choice < 10
                             ? static_cast<WorkerOutcome::Kind>(choice - 5)
                             : WorkerOutcome::COMPLETED);
    }
    std::map<std::string, int> used;
    for (const auto& [rank, host] : running_) {
      ASSERT_LE(++used[host], slots_.at(host));
      ASSERT_FALSE(JobOf(rank.first).has_end_time());
    }
    for (const v1::Node& listed : cluster_.Nodes())
      ASSERT_EQ(listed.free_cpu_slots(),
                slots_[listed.name()] - used[listed.name()]);
  }
  Join("roomy", 6);
  while (!running_.empty()) Exit(any_worker(), WorkerOutcome::COMPLETED);
  EXPECT_EQ(cluster_.Jobs().size(), Cluster::kMaxEndedJobs);
  for (const Job& job : cluster_.Jobs())
    EXPECT_TRUE(job.has_end_time()) << job.id();
}

TEST(Placement, TakesFewNodesAndKeepsLargeSpaces) {
  const std::map<std::string, int> free = {
      {"a", 1}, {"b", 4}, {"c", 2}, {"d", 0}};
  EXPECT_THAT(PlaceGang(free, 2).value(), ElementsAre("c", "c"));
  EXPECT_THAT(PlaceGang(free, 5).value(), ElementsAre("b", "b", "b", "b", "a"));
  EXPECT_FALSE(PlaceGang(free, 8).has_value());
}

TEST(History, ASlowReaderSkipsToWhatIsKept) {
  History<int, 3> history;
  for (int i = 1; i <= 5; ++i) history.Append(i);
  int64_t cursor = 1;
  EXPECT_THAT(history.ReadAfter(cursor), ElementsAre(3, 4, 5));
  history.Append(6);
  EXPECT_THAT(history.ReadAfter(cursor), ElementsAre(6));
  EXPECT_THAT(history.ReadAfter(cursor), IsEmpty());
}

}  // namespace
}  // namespace lockstep
