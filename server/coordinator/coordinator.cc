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

void WakeReaders(std::vector<std::weak_ptr<HistoryReader>>& readers,
                 std::vector<std::function<void()>>& effects) {
  for (std::weak_ptr<HistoryReader>& waiting : std::exchange(readers, {})) {
    effects.emplace_back([waiting = std::move(waiting)] {
      if (const auto reader = waiting.lock()) reader->Wake();
    });
  }
}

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
    : allowed_(policy.allowed_paths),
      checks_first_records_(policy.checks_first_records),
      store_(std::move(store)),
      cluster_(policy, std::move(contents.state)) {
  for (const auto& [id, cursors] : contents.cursors) {
    histories_[id] = {cursors, cursors,
                      (*cluster_.FindJob(id))->job().has_end_time()};
  }
  clock_ = std::jthread([this] { RunClock(); });
  committer_ = std::jthread([this] { RunCommits(); });
}

Coordinator::~Coordinator() { Close(); }

absl::Status Coordinator::AttachAgent(const std::shared_ptr<AgentLink>& link,
                                      internal::AgentMessage hello) {
  const v1::Node node = hello.hello().node();
  const Lock lock(mutex_);
  // The new link must be in place for the Welcome.
  Attachment previous = std::exchange(agents_[node.name()], {link});
  absl::Status status =
      Apply(Cluster::AgentSaid{node.name(), std::move(hello)});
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
  Lock lock(mutex_);
  const auto agent = agents_.find(node);
  if (agent == agents_.end() || agent->second.link.get() != link ||
      message.has_hello())
    return;
  const Attachment attachment = agent->second;
  const internal::WorkerReport& report = message.report();
  if (report.has_trace()) return HearTrace(report);
  if (report.has_put() || report.has_get()) {
    if (!cluster_.IsCurrent(report.id())) return;
    for (Cluster::TellAgent& delivery :
         rendezvous_[{report.id().job_id(), report.id().attempt()}].Hear(
             node, report))
      Perform(delivery);
    return;
  }
  const bool heartbeat = message.has_heartbeat();
  Apply(Cluster::AgentSaid{node, std::move(message)}).IgnoreError();
  lock.unlock();
  // Not behind a commit, so that a slow disk is not taken for a partition.
  if (heartbeat)
    attachment.link->Send(Acknowledgement(attachment.stored_sequence));
}

void Coordinator::DetachAgent(const std::string& node, const AgentLink* link) {
  const Lock lock(mutex_);
  const auto agent = agents_.find(node);
  if (agent == agents_.end() || agent->second.link.get() != link) return;
  agents_.erase(agent);
  if (Apply(Cluster::AgentDisconnected{node}).ok())
    pending_.effects.emplace_back(
        [node] { LogNode(LogLevel::kInfo, node, "left"); });
}

// A commit begins every moment, even with nothing in it.
absl::Status Coordinator::CheckLive(Seconds patience) {
  const Lock lock(mutex_);
  if (!failure_.ok()) return CheckOpen();
  const Seconds stuck = uptime_ - commit_begun_at_;
  if (stuck <= patience) return absl::OkStatus();
  return Error(absl::StatusCode::kUnavailable,
               "The coordinator has waited {} for its disk.",
               FormatSeconds(stuck.count()));
}

absl::Status Coordinator::CheckReady() {
  const Lock lock(mutex_);
  return CheckOpen();
}

void Coordinator::Close() {
  Lock lock(mutex_);
  closing_ = true;
  work_.notify_all();
  committed_.wait(lock, [&] { return closed_; });
}

absl::Status Coordinator::AwaitClosed() {
  Lock lock(mutex_);
  committed_.wait(lock, [&] { return closed_; });
  return failure_;
}

void Coordinator::RunClock() {
  while (true) {
    std::this_thread::sleep_for(kTickInterval);
    const Lock lock(mutex_);
    if (!Apply(Cluster::Tick{}).ok()) return;
  }
}

void Coordinator::RunCommits() {
  for (bool last = false; !last;) {
    Lock lock(mutex_);
    work_.wait_for(lock, kCommitInterval,
                   [&] { return pending_.urgent || closing_; });
    last = closing_;
    Pending pending = std::exchange(pending_, {});
    const Receipt receipt = Seal(pending);
    ++commits_begun_;
    commit_begun_at_ = uptime_;
    lock.unlock();
    const absl::Status status = store_->Commit(pending.batch);
    lock.lock();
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
      for (auto& [id, history] : histories_)
        WakeReaders(history.readers, pending.effects);
      for (const auto& [name, agent] : std::exchange(agents_, {})) {
        pending.effects.emplace_back(
            [link = agent.link, reason = CheckOpen()] { link->Close(reason); });
      }
    }
    committed_.notify_all();
    lock.unlock();
    for (const std::function<void()>& effect : pending.effects) effect();
  }
  const Lock lock(mutex_);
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

absl::Status Coordinator::Apply(Cluster::Event event) {
  RETURN_IF_ERROR(CheckOpen());
  uptime_ += std::min(Seconds(since_reading_.Lap()), kLongestClockStep);
  ASSIGN_OR_RETURN(
      Cluster::Actions actions,
      cluster_.Apply(
          std::move(event),
          {uptime_, google::protobuf::util::TimeUtil::GetCurrentTime()}));
  for (Cluster::Action& action : actions)
    std::visit([this](auto& typed) { Perform(typed); }, action);
  return absl::OkStatus();
}

void Coordinator::Perform(Cluster::JobChanged& action) {
  pending_.jobs.insert(std::move(action.job_id));
}

void Coordinator::Perform(Cluster::NodeChanged& action) {
  pending_.nodes.insert(std::move(action.node));
}

template <typename Message>
void Coordinator::Append(const std::string& job_id, Series series,
                         Message& message) {
  message.set_cursor(++histories_[job_id].appended[series]);
  pending_.batch.entries.push_back(
      {job_id, series, message.cursor(), message.SerializeAsString()});
}

void Coordinator::Perform(Cluster::TellWatchers& action) {
  Append(action.job_id, kEvents, action.event);
  if (!action.event.has_job()) return;
  const v1::Job& job = action.event.job();
  if (job.state() != v1::Job::RUNNING && job.state() != v1::Job::STOPPING)
    rendezvous_.erase({job.id(), job.attempt()});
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

void Coordinator::Perform(Cluster::KeepLogLine& action) {
  Append(action.job_id, kLogLines, action.line);
}

void Coordinator::Perform(Cluster::TellAgent& action) {
  const auto agent = agents_.find(action.node);
  if (agent == agents_.end()) return;
  pending_.effects.emplace_back(
      [link = agent->second.link,
       command = std::move(action.command)]() mutable {
        link->Send(std::move(command));
      });
  Hurry();
}

void Coordinator::Perform(Cluster::DropAgent& action) {
  const auto agent = agents_.extract(action.node);
  pending_.effects.emplace_back(
      [node = action.node, link = agent ? agent.mapped().link : nullptr] {
        LogNode(LogLevel::kWarning, node, "is lost: its lease has ended");
        if (link) link->Close(absl::AbortedError("its lease has ended"));
      });
}

void Coordinator::Hurry() {
  if (!std::exchange(pending_.urgent, true)) work_.notify_all();
}

absl::Status Coordinator::AwaitCommit(Lock& lock) {
  RETURN_IF_ERROR(CheckOpen());
  const int64_t ours = commits_begun_ + 1;
  Hurry();
  committed_.wait(lock,
                  [&] { return commits_done_ >= ours || !failure_.ok(); });
  return commits_done_ >= ours ? absl::OkStatus() : CheckOpen();
}

// Each record is serialized once a commit, however often it changed.
Coordinator::Receipt Coordinator::Seal(Pending& pending) {
  Receipt receipt;
  for (const Store::Batch::Entry& entry : pending.batch.entries)
    receipt.jobs.try_emplace(entry.job_id);
  for (const std::string& id : pending.jobs) {
    const absl::StatusOr<const JobRecord*> record = cluster_.FindJob(id);
    std::optional<std::string>& row = pending.batch.jobs[id];
    if (record.ok()) row = (*record)->stored.SerializeAsString();
    receipt.jobs[id].ended = !record.ok() || (*record)->job().has_end_time();
  }
  for (auto& [id, mark] : receipt.jobs) mark.cursors = histories_[id].appended;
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
  for (const auto& [id, mark] : receipt.jobs) {
    History& history = histories_[id];
    history.stored = mark.cursors;
    history.end_is_stored |= mark.ended;
    WakeReaders(history.readers, effects);
    if (!cluster_.FindJob(id).ok()) histories_.erase(id);
  }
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
