#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "base/status.h"
#include "lockstep/internal/agent_messages.pb.h"
#include "server/coordinator/scheduler.h"

namespace lockstep {

// The coordinator's logic: events in, actions out. It has no I/O, no clock and
// no threads, so tests and simulation drive the real thing. cluster.cc has
// users' requests, cluster_nodes.cc what agents say, cluster_attempts.cc
// the life of a gang, and cluster_diagnosis.cc how well it does.
class Cluster {
 public:
  struct Now {
    Seconds uptime{};
    google::protobuf::Timestamp time;  // Only for people.
  };

  struct JobSubmitted {
    std::string id;
    v1::ResolvedJob job;
    v1::JobSpec fitted;  // From FitNewJob.
    std::vector<std::string> notices;
    std::string request_id;
    std::string request_checksum;
    std::string real_output_dir;  // With links resolved.
  };
  enum class Verb { kCancel, kPause, kResume, kDelete };
  struct JobRequest {
    Verb verb;
    std::string id;
  };
  struct MoveRequest {
    std::string id;
    std::string node;  // Empty for those that are to blame.
  };
  struct DrainRequest {
    std::string node;
    bool undo = false;
  };
  struct AgentSaid {
    std::string node;
    internal::AgentMessage message;
  };
  // Its connection broke. Its workers may still run.
  struct AgentDisconnected {
    std::string node;
  };
  struct Tick {};
  using Event = std::variant<JobSubmitted, JobRequest, MoveRequest,
                             DrainRequest, AgentSaid, AgentDisconnected, Tick>;

  // The first two stand for whatever the record then is, or for its removal.
  // What is to be stored must be, before anyone is told of what follows it.
  struct JobChanged {
    std::string job_id;
  };
  struct NodeChanged {
    std::string node;
  };
  struct TellWatchers {
    std::string job_id;
    v1::JobEvent event;
  };
  struct KeepLogLine {
    std::string job_id;
    v1::LogLine line;
  };
  struct TellAgent {
    std::string node;
    internal::AgentCommand command;
  };
  // Its lease has ended, so its connection must too.
  struct DropAgent {
    std::string node;
  };
  using Action = std::variant<JobChanged, NodeChanged, TellWatchers,
                              KeepLogLine, TellAgent, DropAgent>;
  using Actions = std::vector<Action>;

  struct StoredState {
    std::vector<internal::StoredNode> nodes;
    std::vector<std::pair<internal::StoredJob, v1::ResolvedJob>> jobs;
  };

  // Since this Cluster was made.
  struct Tally {
    int64_t restarts = 0;
    int64_t failed_jobs = 0;
  };

  // Each node that was present gets a lease from `uptime` in which to call.
  explicit Cluster(Policy policy, StoredState state = {}, Seconds uptime = {});
  Cluster(const Cluster&) = delete;

  // A request or a Hello may be refused, which changes nothing. Other news of a
  // job, attempt or node that is gone is ignored.
  absl::StatusOr<Actions> Apply(Event event, const Now& now);

  // Pointers are valid until the next Apply.
  absl::StatusOr<const JobRecord*> FindJob(const std::string& id) const;
  const JobRecord* FindRequest(const std::string& request_id) const;
  // Refuses the folder of a job that has not ended, unless it is being
  // cancelled.
  absl::Status CheckOutputIsFree(const std::string& real_output_dir) const;
  // By StoredJob.created.
  const std::map<int64_t, const JobRecord*>& jobs() const { return by_age_; }
  const NodeTable& nodes() const { return nodes_; }
  const Tally& tally() const { return tally_; }
  // Those that a present node has devices in.
  std::vector<DevicePool> PresentPools() const;
  // Whether the worker's attempt has a gang that is not broken.
  bool IsCurrent(const internal::WorkerId& id) const;

  // As the API shows it; a summary lacks the spec, shape and older failures.
  v1::Job Describe(const JobRecord& record) const;
  v1::Job Summarize(const JobRecord& record) const;
  v1::Diagnosis Diagnose(const JobRecord& record) const;

 private:
  using Intent = internal::StoredJob::Intent;
  using Kind = internal::WorkerOutcome::Kind;
  // Where a rank is to run.
  struct Seat {
    NodeRecord* node;
    std::string gpu;  // Empty for any.
  };

  absl::Status On(JobSubmitted& event);
  absl::Status On(const JobRequest& request);
  absl::Status On(const Tick& tick);
  absl::Status Cancel(JobRecord& record);
  void Pause(JobRecord& record);
  void Resume(JobRecord& record);
  void Index(JobRecord& record);
  void Forget(JobRecord& record);
  void Schedule();
  void End(JobRecord& record, v1::Job::State state, const std::string& message);
  void Publish(const JobRecord& record);
  // Also keeps it for the job's status.
  void NotifyLastingly(JobRecord& record, const std::string& notice);
  void Notify(const JobRecord& record, const std::string& notice);
  v1::JobEvent& NewJobEvent(const JobRecord& record);
  internal::AgentCommand& NewCommand(const NodeRecord& node);

  absl::Status On(const DrainRequest& request);
  absl::Status On(const AgentSaid& event);
  absl::Status On(const AgentDisconnected& event);
  absl::Status OnHello(const internal::AgentMessage::Hello& hello);
  absl::Status CheckHello(const internal::AgentMessage::Hello& hello);
  void Adopt(NodeRecord& node, const internal::AgentMessage::Hello& hello);
  void OnHeartbeat(NodeRecord& node,
                   const internal::AgentMessage::Heartbeat& heartbeat);
  void Evacuate(const NodeRecord& node, const std::string& why);
  void Lose(NodeRecord& node, const std::string& how);
  std::vector<internal::WorkerId> LiveWorkersOn(const NodeRecord& node);
  void CheckNodes();
  void Strike(NodeRecord& node, const JobRecord& record);
  template <typename Predicate>
  void WithdrawStrikes(NodeRecord& node, const Predicate& withdrawn);
  void Acquit(const JobRecord& record, NodeRecord& node);
  void DecideDevices();
  void Changed(const NodeRecord& node);

  JobRecord* FindLive(const internal::WorkerId& id);
  void Start(const Decisions::Start& start);
  std::vector<Seat> FormerSeats(const Decisions::Start& start);
  std::vector<Seat> Place(const Decisions::Start& start);
  void SendTasks(JobRecord& record, const v1::JobSpec& spec,
                 const std::vector<const v1::Gpu*>& gpus);
  void OnReport(JobRecord& record, const internal::WorkerReport& report);
  void OnCheckpoint(JobRecord& record, int step);
  void OnExit(JobRecord& record, int rank, Kind kind, const std::string& how);
  void NoteCause(JobRecord& record, std::optional<int> rank, Kind kind,
                 const std::string& how);
  void StopGracefully(JobRecord& record, Intent intent, const std::string& why);
  void Stop(JobRecord& record, internal::StoredJob::Stop manner);
  void SendStop(const NodeRecord& node, const internal::WorkerId& id,
                internal::StoredJob::Stop manner);
  void Settle(JobRecord& record);
  void EndAttempt(JobRecord& record);
  bool ChargeFailure(JobRecord& record);
  void CheckGangs();

  void BeginObserving(JobRecord& record) const;
  void ObserveStep(JobRecord& record, int rank,
                   const v1::StepMetrics& step) const;
  static void ObserveNode(JobRecord& record, int rank,
                          const internal::Telemetry& telemetry);
  void EndObserving(JobRecord& record) const;
  absl::Status On(const MoveRequest& request);
  absl::Status Move(JobRecord& record, const std::vector<std::string>& from,
                    std::set<std::string> avoided);
  void CheckStragglers();

  const Policy policy_;
  NodeTable nodes_;
  std::map<std::string, JobRecord> jobs_;
  std::map<int64_t, const JobRecord*> by_age_;
  std::map<int64_t, JobRecord*> ended_;  // By StoredJob.ended.
  std::map<std::string, const JobRecord*> by_request_;
  JobLine line_;
  JobLine gangs_;
  int64_t counter_ = 0;
  std::vector<Capacity> capacity_;
  Seconds reconsider_at_ = Seconds::max();
  bool awaiting_nodes_ = false;
  bool devices_undecided_ = true;  // Some job may still say `auto`.
  Seconds next_straggler_check_{};
  Tally tally_;
  Now now_;

  // For the length of one Apply.
  bool reschedule_ = false;
  // Jobs that joined the queue; they are published once it is known if they
  // wait.
  std::vector<std::string> newly_queued_;
  Actions actions_;
};

}  // namespace lockstep
