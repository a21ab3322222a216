#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "base/allowed_paths.h"
#include "base/stopwatch.h"
#include "lockstep/v1/job_service.pb.h"
#include "server/coordinator/rendezvous_table.h"
#include "server/coordinator/store.h"
#include "server/monitor/metric_set.h"
#include "server/monitor/trace_format.h"

namespace lockstep {

// One connection from an agent. Neither method blocks.
class AgentLink {
 public:
  virtual ~AgentLink() = default;
  virtual void Send(internal::AgentCommand command) = 0;
  virtual void Close(const absl::Status& reason) = 0;
};

// One who waits for a job's history to grow.
class HistoryReader {
 public:
  virtual ~HistoryReader() = default;
  virtual void Wake() = 0;
};

// The shell round the Cluster: its lock, its clock and its store. Changes are
// gathered and committed by one thread, outside the lock, and only then does
// anyone hear of them: callers, agents or watchers.
// coordinator_api.cc has what users ask of it, and coordinator_monitoring.cc
// what they ask about a job's speed.
// Threading: any thread may call any method.
// Errors: UNAVAILABLE once it is closed, which a failed commit also does.
class Coordinator {
 public:
  struct Page {
    std::vector<std::string> entries;  // Serialized.
    bool last = false;                 // There will be no more.
  };

  struct Overview {
    std::vector<v1::Job> jobs;
    size_t total = 0;
  };

  static absl::StatusOr<std::unique_ptr<Coordinator>> Open(
      const std::string& state_dir, const Policy& policy);
  ~Coordinator();

  // As lockstep.v1.JobService describes them.
  absl::StatusOr<v1::Job> CreateJob(const v1::CreateJobRequest& request);
  absl::StatusOr<v1::Job> GetJob(const std::string& id);
  absl::StatusOr<v1::ListJobsResponse> ListJobs(
      const v1::ListJobsRequest& request);
  // A deleted job is returned empty.
  absl::StatusOr<v1::Job> ChangeJob(const Cluster::JobRequest& request);
  absl::StatusOr<v1::ListNodesResponse> ListNodes(bool show_absent);
  absl::StatusOr<v1::Node> DrainNode(const Cluster::DrainRequest& request);
  absl::StatusOr<v1::Diagnosis> DiagnoseJob(const std::string& id);
  absl::StatusOr<v1::Job> MoveJob(const Cluster::MoveRequest& request);
  // Waits for the steps, and asks `cancelled` now and then.
  absl::StatusOr<JobTrace> TraceJob(const v1::TraceJobRequest& request,
                                    const std::function<bool()>& cancelled);

  // Summaries of the jobs that have workers, and then of the newest others.
  absl::StatusOr<Overview> Survey(size_t most);

  // As Monitored describes them.
  absl::Status CheckLive(Seconds patience);
  absl::Status CheckReady();
  void Collect(MetricSet& metrics);

  // Never waits. After a page that is empty and not the last, `reader` is woken
  // once, when there may be more.
  absl::StatusOr<Page> ReadHistory(const std::string& id, Series series,
                                   bool follow, int64_t& cursor,
                                   std::weak_ptr<HistoryReader> reader);

  // What a link says after another has taken its node is ignored.
  absl::Status AttachAgent(const std::shared_ptr<AgentLink>& link,
                           internal::AgentMessage hello);
  void HearAgent(const std::string& node, const AgentLink* link,
                 internal::AgentMessage message);
  void DetachAgent(const std::string& node, const AgentLink* link);

  void Close();
  // Returns the failed commit's error, if that is what closed it.
  absl::Status AwaitClosed();

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Effects = std::vector<std::function<void()>>;

  struct History {
    Store::Cursors appended{};
    Store::Cursors stored{};
    bool end_is_stored = false;
    std::vector<std::weak_ptr<HistoryReader>> readers;
  };
  struct Attachment {
    std::shared_ptr<AgentLink> link;
    int64_t stored_sequence = 0;
  };
  // A trace that a caller waits for.
  struct Capture {
    int64_t request_id = 0;  // 0 until the ranks are asked.
    JobTrace trace;
    size_t bytes = 0;
  };
  // All that has happened since the last commit began.
  struct Pending {
    Store::Batch batch;
    std::set<std::string> jobs;
    std::set<std::string> nodes;
    Effects effects;
    bool urgent = false;
  };
  // What will be on disk once a batch is.
  struct Receipt {
    struct JobMark {
      Store::Cursors cursors{};
      bool ended = false;
    };
    std::map<std::string, JobMark> jobs;
    std::map<std::string, Attachment> agents;
  };

  Coordinator(std::unique_ptr<Store> store, Store::Contents contents,
              const Policy& policy);

  void RunClock();
  void RunCommits();

  // The rest are called with the lock held.
  absl::StatusOr<std::optional<v1::Job>> FindRepeat(
      Lock& lock, const std::string& request_id, const std::string& checksum);
  absl::Status CheckOpen() const;
  absl::Status Apply(Cluster::Event event);
  void Perform(Cluster::JobChanged& action);
  void Perform(Cluster::NodeChanged& action);
  void Perform(Cluster::TellWatchers& action);
  void Perform(Cluster::KeepLogLine& action);
  void Perform(Cluster::TellAgent& action);
  void Perform(Cluster::DropAgent& action);
  template <typename Message>
  void Append(const std::string& job_id, Series series, Message& message);
  void RequestTrace(const JobRecord& record, int steps, Capture& capture);
  void HearTrace(const internal::WorkerReport& report);
  void Hurry();
  absl::Status AwaitCommit(Lock& lock);
  Receipt Seal(Pending& pending);
  void Release(const Receipt& receipt, Effects& effects);

  const AllowedPaths allowed_;
  const bool checks_first_records_;
  const std::unique_ptr<Store> store_;
  std::mutex mutex_;
  std::condition_variable work_;       // For the thread that commits.
  std::condition_variable committed_;  // For those who wait for it.
  Cluster cluster_;
  Seconds uptime_{};
  Stopwatch since_reading_;
  std::map<std::string, History> histories_;
  std::map<std::pair<std::string, int>, RendezvousTable> rendezvous_;
  std::map<std::string, Attachment> agents_;
  std::map<std::string, Capture> captures_;  // By job.
  Pending pending_;
  int64_t commits_begun_ = 0;
  int64_t commits_done_ = 0;
  Seconds commit_begun_at_{};
  bool closing_ = false;
  bool closed_ = false;
  absl::Status failure_;
  std::jthread clock_;
  std::jthread committer_;
};

}  // namespace lockstep
