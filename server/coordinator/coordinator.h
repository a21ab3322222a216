#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "base/status.h"
#include "server/coordinator/cluster.h"
#include "server/coordinator/history.h"

namespace lockstep {

// The shell round the Cluster: its lock and clock, and the queues that its
// actions fill and that RPCs drain.
// Threading: any thread may call any method. Those that take `gone` wait, and
// give CANCELLED once it says that their caller has left.
class Coordinator {
 public:
  using Gone = std::function<bool()>;

  template <typename Entry>
  struct Page {
    std::vector<Entry> entries;
    bool last = false;  // There will be no more.
  };

  absl::StatusOr<v1::Job> CreateJob(const v1::JobSpec& spec);
  absl::StatusOr<v1::Job> GetJob(const std::string& id);
  absl::StatusOr<v1::Job> CancelJob(const std::string& id);
  std::vector<v1::Job> ListJobs();
  std::vector<v1::Node> ListNodes();
  absl::StatusOr<Page<v1::JobEvent>> ReadEvents(const std::string& id,
                                                int64_t& cursor,
                                                const Gone& gone);
  absl::StatusOr<Page<v1::LogLine>> ReadLogs(const std::string& id,
                                             int64_t& cursor, bool follow,
                                             const Gone& gone);

  // Each AttachAgent that succeeds needs a DetachAgent.
  absl::Status AttachAgent(const internal::AgentMessage& hello);
  void HearAgent(const std::string& node,
                 const internal::AgentMessage& message);
  absl::StatusOr<std::vector<internal::AgentCommand>> TakeCommands(
      const std::string& node, const Gone& gone);
  void DetachAgent(const std::string& node);

  void HearWorker(const internal::WorkerReport& report);
  absl::Status PutValue(const internal::PutValueRequest& request);
  absl::StatusOr<std::string> GetValue(const internal::GetValueRequest& request,
                                       const Gone& gone);

  // Ends every wait, now and later, with UNAVAILABLE.
  void Close();

 private:
  struct JobStreams {
    History<v1::JobEvent, 10'000> events;
    History<v1::LogLine, 2'000> logs;
    std::map<std::string, std::string> rendezvous;
  };
  using Lock = std::unique_lock<std::mutex>;

  // The rest are called with the lock held.
  void Apply(const Cluster::Event& event);
  void Perform(Cluster::TellAgent& action);
  void Perform(Cluster::TellWatchers& action);
  void Perform(Cluster::ForgetJob& action);
  absl::StatusOr<v1::Job> Find(const std::string& id) const;
  absl::Status Await(Lock& lock, const Gone& gone,
                     const std::function<bool()>& ready);
  template <typename Entry, int64_t kCapacity>
  absl::StatusOr<Page<Entry>> Read(
      const std::string& id, History<Entry, kCapacity> JobStreams::*series,
      int64_t& cursor, bool follow, const Gone& gone);

  std::mutex mutex_;
  std::condition_variable changed_;
  Cluster cluster_;
  std::map<std::string, JobStreams> streams_;
  std::map<std::string, std::vector<internal::AgentCommand>> outboxes_;
  bool closed_ = false;
};

}  // namespace lockstep
