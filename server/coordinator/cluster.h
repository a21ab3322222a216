#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "lockstep/internal/cluster_service.pb.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// The coordinator's logic: events in, actions out. It has no I/O, no clock and
// no threads, so tests drive the real thing.
class Cluster {
 public:
  static constexpr size_t kMaxEndedJobs = 1000;

  struct JobSubmitted {
    std::string id;
    v1::ResolvedJob job;
    std::vector<std::string> notices;
  };
  struct CancelRequested {
    std::string id;
  };
  struct AgentSaid {
    std::string node;
    internal::AgentMessage message;
  };
  struct AgentLost {
    std::string node;
  };
  using Event = std::variant<JobSubmitted, CancelRequested, AgentSaid,
                             AgentLost, internal::WorkerReport>;

  struct TellAgent {
    std::string node;
    internal::AgentCommand command;
  };
  struct TellWatchers {
    std::string job_id;
    v1::JobEvent event;
  };
  struct ForgetJob {
    std::string job_id;
  };
  using Actions = std::vector<std::variant<TellAgent, TellWatchers, ForgetJob>>;

  // An event about a job, attempt or node that is gone changes nothing.
  Actions Apply(const Event& event, const google::protobuf::Timestamp& now);

  // Null if there is none. Valid until the next Apply.
  const v1::Job* FindJob(const std::string& id) const;
  // Oldest first, without their specs and shapes.
  std::vector<v1::Job> Jobs() const;
  std::vector<v1::Node> Nodes() const;
  size_t queue_length() const { return queue_.size(); }
  // Whether the worker's gang is whole and has not been told to stop.
  bool IsRunning(const internal::WorkerId& id) const;

 private:
  using WorkerKey = std::tuple<std::string, int, int>;

  struct JobRecord {
    v1::Job job;
    v1::ResolvedJob resolved;  // Until it starts.
    int64_t arrival = 0;
    std::set<int> live_ranks;
    bool cancelled = false;
    bool abandoned = false;
    // Of all that its workers have said, what best explains how it ends.
    internal::WorkerOutcome cause;
  };
  struct NodeRecord {
    v1::Node node;
    std::set<WorkerKey> occupants;
    bool leaving = false;

    int free_slots() const;
  };

  void On(const JobSubmitted& event);
  void On(const CancelRequested& event);
  void On(const AgentSaid& event);
  void On(const AgentLost& event);
  void On(const internal::WorkerReport& report);
  void OnHello(const internal::AgentMessage::Hello& hello);
  void OnExit(const internal::WorkerId& id, internal::WorkerOutcome outcome);

  JobRecord* FindLive(const internal::WorkerId& id);
  void Schedule();
  void Start(JobRecord& record, const std::vector<std::string>& nodes);
  void Stop(JobRecord& record, bool abandon);
  void End(JobRecord& record, v1::Job::State state, const std::string& message);
  void Publish(const JobRecord& record);
  v1::JobEvent& NewJobEvent(const std::string& job_id);
  internal::AgentCommand& NewCommand(const std::string& node);

  std::map<std::string, JobRecord> jobs_;
  std::map<std::pair<int64_t, int64_t>, std::string>
      queue_;  // By -priority and arrival.
  std::deque<std::string> ended_;
  std::map<std::string, NodeRecord> nodes_;
  int64_t arrivals_ = 0;
  // For the length of one Apply.
  google::protobuf::Timestamp now_;
  Actions actions_;
};

}  // namespace lockstep
