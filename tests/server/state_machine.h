#pragma once

#include <set>

#include "server/cluster/cluster.h"
#include "tests/server/fake_jobs.h"
#include "tests/support/status_matchers.h"

namespace lockstep {

// Plays the agents: it keeps the workers that they were told to start.
class StateMachine : public testing::Test {
 protected:
  using Rank = std::pair<std::string, int>;
  using Commands = std::vector<std::string>;
  struct Started {
    std::string node;
    internal::TrainTask task;
  };

  explicit StateMachine(Policy policy = {}) : cluster_(std::move(policy)) {}

  Commands Join(const FakeNode& node) {
    heard_.insert(node.name);
    return Apply(event::AgentSaid{node.name, node.Hello()});
  }

  Commands Submit(const std::string& id, const v1::JobSpec& spec) {
    const v1::ResolvedJob job = ResolveUnread(spec);
    return Apply(event::JobSubmitted{
        id, job, ValueOf(FitNewJob(job, cluster_.PresentPools()))});
  }

  Commands Submit(const std::string& id, int workers, int priority = 0,
                  int least = 0) {
    v1::JobSpec spec = TinySpec(workers);
    spec.mutable_resources()->set_priority(priority);
    if (least > 0) spec.mutable_resources()->set_min_workers(least);
    return Submit(id, spec);
  }

  Commands Report(const Started& worker, internal::WorkerReport report) {
    internal::AgentMessage message;
    message.set_sequence(++sequence_);
    *report.mutable_id() = worker.task.id();
    *message.mutable_report() = report;
    return Apply(event::AgentSaid{worker.node, message});
  }

  Commands Exit(const Rank& rank, internal::WorkerOutcome::Kind kind,
                const std::string& why = "") {
    internal::WorkerReport report;
    report.mutable_exited()->set_kind(kind);
    report.mutable_exited()->set_message(why);
    return Report(running_.extract(rank).mapped(), report);
  }

  // Returns what follows the last exit.
  Commands ExitAll(const std::string& id, internal::WorkerOutcome::Kind kind) {
    Commands commands;
    for (int rank = 0, size = JobOf(id).workers_size(); rank < size; ++rank) {
      if (running_.contains({id, rank})) commands = Exit({id, rank}, kind);
    }
    return commands;
  }

  // Lets time pass, while the nodes in `heard_` beat.
  Commands Wait(int seconds) {
    Commands commands;
    for (int i = 0; i < seconds; ++i) {
      ++now_;
      for (const std::string& node : heard_) Beat(node);
      for (const std::string& command : Apply(event::Tick{}))
        commands.push_back(command);
    }
    return commands;
  }

  void Beat(const std::string& node) {
    internal::AgentMessage message;
    message.mutable_heartbeat();
    for (const auto& [rank, worker] : running_) {
      if (worker.node != node) continue;
      internal::WorkerReport& report =
          *message.mutable_heartbeat()->add_workers();
      *report.mutable_id() = worker.task.id();
      report.mutable_progress()->set_beats(now_);
      report.mutable_progress()->set_batches(now_);
    }
    Apply(event::AgentSaid{node, message});
  }

  absl::StatusOr<ClusterActions> Try(const ClusterEvent& event) {
    Moment now{Seconds(now_)};
    now.time.set_seconds(now_);
    return cluster_.Apply(event, now);
  }

  Commands Apply(const ClusterEvent& event) {
    Commands commands;
    for (const auto& action : ValueOf(Try(event))) {
      const auto* told = std::get_if<action::TellAgent>(&action);
      if (told == nullptr || told->command.has_welcome()) continue;
      const bool start = told->command.has_start();
      const internal::WorkerId& id =
          start ? told->command.start().id() : told->command.stop().id();
      if (start)
        running_[{id.job_id(), id.rank()}] = {told->node,
                                              told->command.start()};
      constexpr std::array kManners = {"save", "abandon", "kill"};
      commands.push_back(
          fmt::format("{} {}/{} on {}",
                      start ? "start" : kManners[told->command.stop().manner()],
                      id.job_id(), id.rank(), told->node));
    }
    return commands;
  }

  v1::Job JobOf(const std::string& id) const {
    return cluster_.Describe(*ValueOf(cluster_.FindJob(id)));
  }
  v1::Node NodeOf(const std::string& name) const {
    return NodeTable::Describe(cluster_.nodes().records().at(name));
  }

  Cluster cluster_;
  int now_ = 0;
  int64_t sequence_ = 0;
  std::set<std::string> heard_;
  std::map<Rank, Started> running_;
};

}  // namespace lockstep
