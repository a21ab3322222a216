#include "server/coordinator/coordinator.h"

#include <google/protobuf/util/time_util.h>

#include <algorithm>

#include "base/structured_logging.h"
#include "base/units.h"

namespace lockstep {
namespace {

// Steps and log lines wait this long for company on their way to the disk.
constexpr std::chrono::milliseconds kCommitInterval(100);
constexpr std::chrono::milliseconds kTickInterval(50);
// A longer gap between readings of the clock is a stall of our own, which must
// not count against any lease.
constexpr Seconds kLongestClockStep(0.25);

void LogNode(LogLevel level, const std::string& node, std::string_view what) {
  WriteLog(level, {.node = node}, fmt::format("Node {} {}.", node, what));
}

internal::AgentCommand Acknowledgement(int64_t sequence) {
  internal::AgentCommand command;
  command.set_acknowledged(sequence);
  return command;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Open(
    const std::string& state_dir, const Policy& policy) {
  ASSIGN_OR_RETURN(std::unique_ptr<Store> store, Store::Open(state_dir));
  ASSIGN_OR_RETURN(Store::Contents contents, store->Load());
  return std::unique_ptr<Coordinator>(
      new Coordinator(std::move(store), std::move(contents), policy));
}

Coordinator::Coordinator(std::unique_ptr<Store> store, Store::Contents contents,
                         const Policy& policy)
    : store_(std::move(store)),
      cluster_(policy, std::move(contents.state)),
      histories_(contents.cursors, cluster_.jobs()) {
  clock_ = std::jthread([this] { RunClock(); });
  committer_ = std::jthread([this] { RunCommits(); });
}

Coordinator::~Coordinator() { Close(); }

absl::Status Coordinator::Transact(const Work& work) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckOpen());
  Transaction transaction(*this);
  return work(transaction);
}

absl::Status Coordinator::Commit(const Work& work) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckOpen());
  Transaction transaction(*this);
  RETURN_IF_ERROR(work(transaction));
  const int64_t ours = commits_begun_ + 1;
  Hurry();
  while (commits_done_ < ours && failure_.ok()) committed_.wait(mutex_);
  return commits_done_ >= ours ? absl::OkStatus() : CheckOpen();
}

// The lock outlasts a Transaction, and so the references that it gives out.
const Cluster& Coordinator::Transaction::cluster() const
    ABSL_NO_THREAD_SAFETY_ANALYSIS {
  return self_.cluster_;
}

Seconds Coordinator::Transaction::uptime() const {
  self_.mutex_.AssumeHeld();
  return self_.uptime_;
}

TraceCollector& Coordinator::Transaction::traces()
    ABSL_NO_THREAD_SAFETY_ANALYSIS {
  return self_.traces_;
}

absl::Status Coordinator::Transaction::Apply(ClusterEvent event) {
  self_.mutex_.AssumeHeld();
  return self_.Apply(std::move(event));
}

void Coordinator::Transaction::Tell(action::TellAgent order) {
  self_.mutex_.AssumeHeld();
  self_.Perform(order);
}

void Coordinator::Transaction::RecordChange(const std::string& user,
                                            const std::string& action,
                                            const std::string& subject) {
  self_.mutex_.AssumeHeld();
  v1::Change change;
  *change.mutable_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  change.set_user(user);
  change.set_action(action);
  change.set_subject(subject);
  self_.pending_.batch.changes.push_back(change.SerializeAsString());
}

absl::StatusOr<Coordinator::Page> Coordinator::ReadHistory(
    const std::string& id, Series series, bool follow, int64_t& cursor,
    const std::weak_ptr<HistoryReader>& reader) {
  using Supply = JobHistories::Supply;
  if (cursor < 0) return InvalidArgument("after_cursor must be 0 or more.");
  {
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(CheckOpen());
    RETURN_IF_ERROR(cluster_.FindJob(id).status());
    const Supply supply =
        histories_.Ask(id, series, cursor, follow ? &reader : nullptr);
    if (supply != Supply::kSome) return Page{.last = supply == Supply::kNoMore};
  }
  ASSIGN_OR_RETURN(auto entries, store_->Read(id, series, cursor));
  const bool deleted = entries.empty();
  return Page{std::move(entries), deleted};
}

absl::Status Coordinator::AttachAgent(const std::shared_ptr<AgentLink>& link,
                                      internal::AgentMessage hello) {
  const v1::Node node = hello.hello().node();
  const MutexLock lock(mutex_);
  // The new link must be in place for the Welcome.
  Attachment previous = std::exchange(agents_[node.name()], {link});
  absl::Status status = Apply(event::AgentSaid{node.name(), std::move(hello)});
  if (!status.ok()) {
    agents_[node.name()] = previous;
    if (!previous.link) agents_.erase(node.name());
    return status;
  }
  pending_.effects.emplace_back([node, old = previous.link] {
    LogNode(LogLevel::kInfo, node.name(),
            fmt::format("joined with {} slots and {} GPUs", node.cpu_slots(),
                        node.gpus_size()));
    if (old) old->Close(absl::AbortedError("it has connected again"));
  });
  return status;
}

void Coordinator::HearAgent(const std::string& node, const AgentLink* link,
                            internal::AgentMessage message) {
  const bool heartbeat = message.has_heartbeat();
  const bool is_relayed = message.report().has_rollout_request() ||
                          message.report().has_step_answer();
  Attachment attachment;
  {
    const MutexLock lock(mutex_);
    const auto agent = agents_.find(node);
    if (agent == agents_.end() || agent->second.link.get() != link ||
        message.has_hello())
      return;
    attachment = agent->second;
    const internal::WorkerReport& report = message.report();
    if (report.has_trace()) return traces_.Hear(report);
    if (report.has_put() || report.has_get()) {
      if (!cluster_.IsCurrent(report.id())) return;
      for (action::TellAgent& delivery :
           rendezvous_[{report.id().job_id(), report.id().attempt()}].Hear(
               node, report))
        Perform(delivery);
      return;
    }
    if (!is_relayed) {
      Apply(event::AgentSaid{node, std::move(message)}).IgnoreError();
      if (!heartbeat) return;
    } else if (!cluster_.IsCurrent(report.id())) {
      return;
    }
  }
  // Not behind a commit, so that a slow disk is not taken for a partition.
  if (heartbeat)
    return attachment.link->Send(Acknowledgement(attachment.stored_sequence));
  // NOLINTNEXTLINE(bugprone-use-after-move): this kind was not moved.
  rollouts_.Hear(message.report(),
                 std::bind_front(&AgentLink::Send, attachment.link));
}

void Coordinator::DetachAgent(const std::string& node, const AgentLink* link) {
  const MutexLock lock(mutex_);
  const auto agent = agents_.find(node);
  if (agent == agents_.end() || agent->second.link.get() != link) return;
  agents_.erase(agent);
  if (Apply(event::AgentDisconnected{node}).ok())
    pending_.effects.emplace_back(
        [node] { LogNode(LogLevel::kInfo, node, "left"); });
}

void Coordinator::RevokeAgentsWithout(const std::vector<std::string>& tokens) {
  const MutexLock lock(mutex_);
  std::vector<std::string> revoked;
  for (const auto& [name, agent] : agents_) {
    if (std::ranges::count(tokens, agent.link->token()) == 0 &&
        !cluster_.nodes().records().at(name).revoked_at)
      revoked.push_back(name);
  }
  for (const std::string& node : revoked) {
    if (!Apply(event::DrainRequest{.node = node, .is_revoked = true}).ok())
      return;
    pending_.effects.emplace_back([node] {
      LogNode(LogLevel::kWarning, node,
              "has a token that was replaced, and gets no more work");
    });
  }
}

// A commit begins every moment, even with nothing in it.
absl::Status Coordinator::CheckLive(Seconds patience) {
  const MutexLock lock(mutex_);
  if (!failure_.ok()) return CheckOpen();
  const Seconds stuck = uptime_ - commit_begun_at_;
  if (stuck <= patience) return absl::OkStatus();
  return Error(absl::StatusCode::kUnavailable,
               "The coordinator has waited {} for its disk.",
               FormatSeconds(stuck.count()));
}

absl::Status Coordinator::CheckReady() {
  const MutexLock lock(mutex_);
  return CheckOpen();
}

void Coordinator::Close() {
  const MutexLock lock(mutex_);
  closing_ = true;
  work_.notify_all();
  while (!closed_) committed_.wait(mutex_);
}

absl::Status Coordinator::AwaitClosed() {
  const MutexLock lock(mutex_);
  while (!closed_) committed_.wait(mutex_);
  return failure_;
}

void Coordinator::RunClock() {
  while (true) {
    std::this_thread::sleep_for(kTickInterval);
    const MutexLock lock(mutex_);
    if (!Apply(event::Tick{}).ok()) return;
  }
}

void Coordinator::RunCommits() {
  for (bool last = false; !last;) {
    mutex_.lock();
    if (!pending_.urgent && !closing_) work_.wait_for(mutex_, kCommitInterval);
    last = closing_;
    Pending pending = std::exchange(pending_, {});
    const Receipt receipt = Seal(pending);
    ++commits_begun_;
    commit_begun_at_ = uptime_;
    mutex_.unlock();
    const absl::Status status = store_->Commit(pending.batch);
    mutex_.lock();
    if (status.ok()) {
      ++commits_done_;
      Release(receipt, pending.effects);
    } else {
      // What we hold is now ahead of the disk, so none of it may be acted on.
      failure_ = status;
      last = closing_ = true;
      pending.effects.clear();
    }
    if (last) {
      histories_.WakeAll(pending.effects);
      for (const auto& [name, agent] : std::exchange(agents_, {})) {
        pending.effects.emplace_back(
            [link = agent.link, reason = CheckOpen()] { link->Close(reason); });
      }
    }
    committed_.notify_all();
    mutex_.unlock();
    for (const std::function<void()>& effect : pending.effects) effect();
  }
  const MutexLock lock(mutex_);
  closed_ = true;
  committed_.notify_all();
}

absl::Status Coordinator::CheckOpen() const {
  if (!closing_) return absl::OkStatus();
  return absl::UnavailableError(
      failure_.ok()
          ? "The coordinator is shutting down."
          : "The coordinator cannot write its state, and has stopped.");
}

absl::Status Coordinator::Apply(ClusterEvent event) {
  RETURN_IF_ERROR(CheckOpen());
  uptime_ += std::min(Seconds(since_reading_.Lap()), kLongestClockStep);
  ASSIGN_OR_RETURN(
      ClusterActions actions,
      cluster_.Apply(
          std::move(event),
          {uptime_, google::protobuf::util::TimeUtil::GetCurrentTime()}));
  for (ClusterAction& action : actions)
    std::visit(
        [this](auto& typed) {
          mutex_.AssumeHeld();
          Perform(typed);
        },
        action);
  return absl::OkStatus();
}

void Coordinator::Perform(action::InputsChanged& action) {
  pending_.batch.new_inputs[action.job_id] =
      cluster_.jobs().Find(action.job_id)->resolved.SerializeAsString();
}

void Coordinator::Perform(action::UserChanged& action) {
  pending_.users.insert(std::move(action.user));
}

void Coordinator::Perform(action::JobChanged& action) {
  pending_.jobs.insert(std::move(action.job_id));
}

void Coordinator::Perform(action::NodeChanged& action) {
  pending_.nodes.insert(std::move(action.node));
}

void Coordinator::Perform(action::TellWatchers& action) {
  histories_.Append(action.job_id, kEvents, action.event, pending_.batch);
  if (!action.event.has_job()) return;
  const v1::Job& job = action.event.job();
  if (job.state() != v1::Job::RUNNING && job.state() != v1::Job::STOPPING) {
    rendezvous_.erase({job.id(), job.attempt()});
    rollouts_.Forget(job.id());
  }
  rendezvous_.erase({job.id(), job.attempt() - 1});
  pending_.effects.emplace_back(
      [context = LogContext{job.id(), job.attempt()},
       line = fmt::format("{} is {} at step {}. {}", job.id(),
                          v1::Job::State_Name(job.state()), job.step(),
                          job.message())] {
        WriteLog(LogLevel::kInfo, context, line);
      });
  Hurry();
}

void Coordinator::Perform(action::KeepLogLine& action) {
  histories_.Append(action.job_id, kLogLines, action.line, pending_.batch);
}

void Coordinator::Perform(action::TellAgent& action) {
  const auto agent = agents_.find(action.node);
  if (agent == agents_.end()) return;
  pending_.effects.emplace_back(
      [link = agent->second.link,
       command = std::move(action.command)]() mutable {
        link->Send(std::move(command));
      });
  Hurry();
}

void Coordinator::Perform(action::DropAgent& action) {
  const auto agent = agents_.extract(action.node);
  pending_.effects.emplace_back([action,
                                 link = agent ? agent.mapped().link : nullptr] {
    const char* why = action.is_revoked ? "its token has been replaced"
                                        : "its lease has ended";
    LogNode(
        LogLevel::kWarning, action.node,
        fmt::format("is {}: {}", action.is_revoked ? "put out" : "lost", why));
    if (link) link->Close(absl::AbortedError(why));
  });
}

void Coordinator::Hurry() {
  if (!std::exchange(pending_.urgent, true)) work_.notify_all();
}

// Each record is serialized once a commit, however often it changed.
Coordinator::Receipt Coordinator::Seal(Pending& pending) {
  for (const std::string& id : pending.jobs) {
    std::optional<std::string>& row = pending.batch.jobs[id];
    if (const JobRecord* record = cluster_.jobs().Find(id))
      row = record->stored.SerializeAsString();
  }
  for (const std::string& name : pending.users)
    pending.batch.users[name] =
        cluster_.ledger().users().at(name).SerializeAsString();
  Receipt receipt{histories_.Seal(pending.batch, cluster_.jobs())};
  for (const std::string& name : pending.nodes) {
    const auto node = cluster_.nodes().records().find(name);
    std::optional<std::string>& row = pending.batch.nodes[name];
    if (node == cluster_.nodes().records().end()) continue;
    row = node->second.stored.SerializeAsString();
    if (const auto agent = agents_.find(name); agent != agents_.end())
      receipt.agents[name] = {agent->second.link,
                              node->second.stored.sequence()};
  }
  return receipt;
}

void Coordinator::Release(const Receipt& receipt, Effects& effects) {
  histories_.Release(receipt.jobs, effects);
  for (const auto& [name, stored] : receipt.agents) {
    const auto agent = agents_.find(name);
    if (agent == agents_.end() || agent->second.link != stored.link) continue;
    agent->second = stored;
    effects.emplace_back([attachment = stored] {
      attachment.link->Send(Acknowledgement(attachment.stored_sequence));
    });
  }
}

}  // namespace lockstep
