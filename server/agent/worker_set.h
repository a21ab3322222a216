#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <optional>
#include <thread>

#include "server/agent/agent.h"
#include "server/agent/outbox.h"
#include "server/agent/worker_process.h"

namespace lockstep {

// An agent's workers, and all that is still to be said about them.
// Threading: call every method with `mutex` held. The workers' own threads take
// it too, and then notify `changed`. Destroy it only once it is idle.
class WorkerSet {
 public:
  WorkerSet(const Agent::Options& options, std::mutex& mutex,
            std::condition_variable& changed)
      : options_(options), mutex_(mutex), changed_(changed) {}

  // Workers die with the thread that calls this.
  void Obey(const internal::AgentCommand& command);
  void Leave(bool at_once);

  // Starts a connection: all that was not acknowledged will be said again.
  void Introduce(internal::AgentMessage::Hello& hello);
  internal::AgentMessage Heartbeat() const;
  bool HasMessage() const { return !meetings_.empty() || outbox_.HasNext(); }
  std::optional<internal::AgentMessage> TakeMessage();

  bool leaving() const { return leaving_; }
  bool idle() const;
  bool all_acknowledged() const { return outbox_.empty(); }

 private:
  struct Worker {
    internal::AgentMessage::HeldWorker held;
    std::unique_ptr<WorkerProcess> process;  // Null if it never started.
    internal::Progress progress;
    std::vector<internal::WorkerReport> puts;
    std::optional<internal::WorkerReport> unanswered_get;
    int64_t exit_sequence = 0;  // 0 while it runs.
    std::jthread monitor;
  };

  Worker* FindRunning(const internal::WorkerId& id);
  void Start(const internal::TrainTask& assignment);
  void Stop(const internal::AgentCommand::StopWorker& order);
  void Monitor(Worker& worker);
  void Hear(Worker& worker, internal::WorkerReport report);
  void ReportExit(Worker& worker, const internal::WorkerOutcome& outcome);

  const Agent::Options& options_;
  std::mutex& mutex_;
  std::condition_variable& changed_;
  Outbox outbox_;
  std::deque<internal::WorkerReport> meetings_;  // Puts, gets and traces.
  bool leaving_ = false;
  // Each stays until its exit is acknowledged.
  std::list<Worker> workers_;
};

}  // namespace lockstep
