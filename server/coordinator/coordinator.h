#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "base/stopwatch.h"
#include "server/coordinator/job_histories.h"
#include "server/coordinator/rendezvous_table.h"
#include "server/coordinator/rollout_relay.h"
#include "server/coordinator/trace_collector.h"

namespace lockstep {

// One connection from an agent. No method blocks.
class AgentLink {
 public:
  virtual ~AgentLink() = default;
  virtual void Send(internal::AgentCommand command) = 0;
  virtual void Close(const absl::Status& reason) = 0;
  // The one that it joined with, or "".
  virtual const std::string& token() const = 0;
};

// The shell round the Cluster: its lock, its clock and its store. Changes are
// gathered and committed by one thread, outside the lock, and only then does
// anyone hear of them: callers, agents or watchers.
// Threading: any thread may call any method.
// Errors: UNAVAILABLE once it is closed, which a failed commit also does.
class Coordinator {
 public:
  struct Page {
    std::vector<std::string> entries;  // Serialized.
    bool last = false;                 // There will be no more.
  };

  // What may be done while the lock is held.
  class Transaction {
   public:
    const Cluster& cluster() const;
    Seconds uptime() const;
    TraceCollector& traces();
    absl::Status Apply(ClusterEvent event);
    void Tell(action::TellAgent order);
    // It is stored in the same commit as the change itself.
    void RecordChange(const std::string& user, const std::string& action,
                      const std::string& subject);

   private:
    friend class Coordinator;
    explicit Transaction(Coordinator& coordinator) : self_(coordinator) {}

    Coordinator& self_;
  };
  using Work = std::function<absl::Status(Transaction&)>;

  static absl::StatusOr<std::unique_ptr<Coordinator>> Open(
      const std::string& state_dir, const Policy& policy);
  ~Coordinator();

  absl::Status Transact(const Work& work);
  // Also waits until all that has happened so far is on disk.
  absl::Status Commit(const Work& work);
  // Returns the StatusOr that `read` makes of the cluster.
  template <typename Reader>
  auto Read(const Reader& read) {
    std::invoke_result_t<Reader, const Cluster&> result;
    const absl::Status open = Transact([&](Transaction& held) {
      result = read(held.cluster());
      return absl::OkStatus();
    });
    if (!open.ok()) result = open;
    return result;
  }

  // As Monitored describes them.
  absl::Status CheckLive(Seconds patience);
  absl::Status CheckReady();

  // Never waits. After a page that is empty and not the last, `reader` is woken
  // once, when there may be more.
  absl::StatusOr<Page> ReadHistory(const std::string& id, Series series,
                                   bool follow, int64_t& cursor,
                                   const std::weak_ptr<HistoryReader>& reader);

  absl::StatusOr<v1::ListChangesResponse> ReadChanges(int64_t cursor) {
    return store_->ReadChanges(cursor);
  }

  RolloutRelay& rollouts() { return rollouts_; }

  // What a link says after another has taken its node is ignored.
  absl::Status AttachAgent(const std::shared_ptr<AgentLink>& link,
                           internal::AgentMessage hello);
  void HearAgent(const std::string& node, const AgentLink* link,
                 internal::AgentMessage message);
  void DetachAgent(const std::string& node, const AgentLink* link);
  // An agent that has none of these tokens gets no more work, and is put out
  // once its jobs have saved.
  void RevokeAgentsWithout(const std::vector<std::string>& tokens);

  void Close();
  // Returns the failed commit's error, if that is what closed it.
  absl::Status AwaitClosed();

 private:
  struct Attachment {
    std::shared_ptr<AgentLink> link;
    int64_t stored_sequence = 0;
  };
  // All that has happened since the last commit began.
  struct Pending {
    Store::Batch batch;
    std::set<std::string> jobs;
    std::set<std::string> nodes;
    std::set<std::string> users;
    Effects effects;
    bool urgent = false;
  };
  // What will be on disk once a batch is.
  struct Receipt {
    JobHistories::Marks jobs;
    std::map<std::string, Attachment> agents;
  };

  Coordinator(std::unique_ptr<Store> store, Store::Contents contents,
              const Policy& policy);

  void RunClock();
  void RunCommits();

  absl::Status CheckOpen() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Apply(ClusterEvent event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::InputsChanged& action)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::UserChanged& action)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::JobChanged& action)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::NodeChanged& action)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::TellWatchers& action)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::KeepLogLine& action)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::TellAgent& action) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Perform(action::DropAgent& action) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Hurry() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Receipt Seal(Pending& pending) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Release(const Receipt& receipt, Effects& effects)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::unique_ptr<Store> store_;
  RolloutRelay rollouts_;  // It has its own lock.
  Mutex mutex_;
  std::condition_variable_any work_;       // For the thread that commits.
  std::condition_variable_any committed_;  // For those who wait for it.
  Cluster cluster_ ABSL_GUARDED_BY(mutex_);
  JobHistories histories_ ABSL_GUARDED_BY(mutex_);
  TraceCollector traces_ ABSL_GUARDED_BY(mutex_);
  Seconds uptime_ ABSL_GUARDED_BY(mutex_){};
  Stopwatch since_reading_ ABSL_GUARDED_BY(mutex_);
  std::map<std::pair<std::string, int>, RendezvousTable> rendezvous_
      ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Attachment> agents_ ABSL_GUARDED_BY(mutex_);
  Pending pending_ ABSL_GUARDED_BY(mutex_);
  int64_t commits_begun_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t commits_done_ ABSL_GUARDED_BY(mutex_) = 0;
  Seconds commit_begun_at_ ABSL_GUARDED_BY(mutex_){};
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::jthread clock_;
  std::jthread committer_;
};

}  // namespace lockstep
