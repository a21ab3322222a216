#include "server/cluster/membership.h"

#include <algorithm>

#include "base/units.h"
#include "config/resolve.h"

namespace lockstep {
namespace {

// A drained node is kept, since it is likely to be away for repairs.
constexpr Seconds kAbsentNodeLife = std::chrono::hours(24);
// A restarted coordinator may be out of reach for a while, as its address moves
// to it, and agents' calls to the old one must first time out.
constexpr int kLeasesToAwaitNodes = 4;
// Well over an agent's default grace, for one that ignores the order to stop.
constexpr Seconds kRevokedNodeLife = std::chrono::minutes(15);
constexpr size_t kMaxNodeTextBytes = 255;
constexpr int kMaxGpusOnNode = 64;

bool IsOneShortLine(const std::string& text) {
  return !text.empty() && text.size() <= kMaxNodeTextBytes &&
         std::ranges::none_of(
             text, [](unsigned char c) { return c < ' ' || c == 0x7F; });
}

}  // namespace

using internal::AgentMessage;
using internal::StoredJob;
using internal::WorkerId;
using internal::WorkerOutcome;

absl::Status Membership::On(const event::DrainRequest& request) {
  NodeRecord* node = nodes_.Find(request.node);
  if (node == nullptr) {
    return Error(
        absl::StatusCode::kNotFound,
        "There is no node \"{:.100}\". `lockstep nodes --all` lists them.",
        request.node);
  }
  if (request.is_revoked) {
    node->revoked_at = transition_.uptime();
    node->stored.set_leaving(true);
    Evacuate(*node, "has a token that was replaced");
  } else if (request.undo) {
    node->stored.set_drained(false);
    Quarantine::Lift(*node);
  } else {
    node->stored.set_drained(true);
    Evacuate(*node, "is being drained");
  }
  transition_.Changed(*node);
  return absl::OkStatus();
}

absl::Status Membership::On(const event::AgentSaid& event) {
  const AgentMessage& message = event.message;
  if (message.has_hello()) return OnHello(message.hello());
  NodeRecord* node = nodes_.Find(event.node);
  if (node == nullptr || !node->connected) return absl::OkStatus();
  node->heard_at = transition_.uptime();
  if (message.has_heartbeat()) OnHeartbeat(*node, message.heartbeat());
  if (!message.has_report()) return absl::OkStatus();

  const internal::WorkerReport& report = message.report();
  JobRecord* record = jobs_.FindLive(report.id());
  if (record != nullptr && record->hosts[report.id().rank()] != node)
    return absl::OkStatus();
  // A gang's devices are freed together, and a stray worker's when it exits.
  // Its Hello may have listed one whose exit was counted before.
  if (report.has_exited() && record == nullptr) {
    nodes_.Vacate(*node, KeyOf(report.id()));
    transition_.Reschedule();
  }
  if (message.sequence() <= node->stored.sequence()) return absl::OkStatus();
  node->stored.set_sequence(message.sequence());
  transition_.Add(action::NodeChanged{event.node});
  if (report.has_output_line() &&
      jobs_.records().contains(report.id().job_id())) {
    action::KeepLogLine kept{report.id().job_id()};
    kept.line.set_rank(report.id().rank());
    kept.line.set_attempt(report.id().attempt());
    kept.line.set_text(report.output_line());
    transition_.Add(std::move(kept));
  } else if (record != nullptr) {
    gangs_.OnReport(*record, report);
  }
  return absl::OkStatus();
}

absl::Status Membership::On(const event::AgentDisconnected& event) {
  NodeRecord* node = nodes_.Find(event.node);
  if (node == nullptr || !node->connected) return absl::OkStatus();
  node->connected = false;
  transition_.Reschedule();
  const std::vector<WorkerId> workers = LiveWorkersOn(*node);
  if (workers.empty() && node->stored.leaving()) Lose(*node, "");
  for (const WorkerId& id : workers) {
    if (JobRecord* record = jobs_.FindLive(id)) gangs_.Settle(*record);
  }
  return absl::OkStatus();
}

absl::Status Membership::CheckHello(const AgentMessage::Hello& hello) {
  const v1::Node& offer = hello.node();
  if (!IsOneShortLine(offer.name()) || !IsOneShortLine(hello.incarnation()) ||
      offer.address().size() > kMaxNodeTextBytes || offer.cpu_slots() < 1 ||
      offer.cpu_slots() > kMaxWorkers || offer.gpus_size() > kMaxGpusOnNode ||
      !std::ranges::all_of(offer.gpus(), [](const v1::Gpu& gpu) {
        return IsOneShortLine(gpu.uuid()) && IsOneShortLine(gpu.model());
      })) {
    return InvalidArgument(
        "An agent needs a name of one line and 1 to {} bytes, 1 to {} slots, "
        "and at most {} GPUs.",
        kMaxNodeTextBytes, kMaxWorkers, kMaxGpusOnNode);
  }
  const NodeRecord* known = nodes_.Find(offer.name());
  if (known == nullptr && nodes_.records().size() >= kMaxNodes) {
    return FailedPrecondition(
        "The coordinator knows {} nodes, which is the limit. Reuse the name of "
        "an absent one.",
        kMaxNodes);
  }
  // A machine that rebooted leaves a connection that is open but silent.
  if (known != nullptr && known->connected &&
      known->stored.incarnation() != hello.incarnation() &&
      transition_.uptime() - known->heard_at < policy_.lease / 2) {
    return Error(
        absl::StatusCode::kAlreadyExists,
        "An agent named {} is already connected. Give this one another --name.",
        offer.name());
  }
  return absl::OkStatus();
}

absl::Status Membership::OnHello(const AgentMessage::Hello& hello) {
  RETURN_IF_ERROR(CheckHello(hello));
  NodeRecord& node = nodes_.records()[hello.node().name()];
  if (node.stored.incarnation() != hello.incarnation()) {
    if (node.stored.present())
      Lose(node, "was lost when its agent started again");
    node.stored.set_incarnation(hello.incarnation());
    node.stored.clear_sequence();
    node.stored.clear_foreign_jobs();
    for (const AgentMessage::HeldWorker& worker : hello.workers()) {
      if (!jobs_.records().contains(worker.id().job_id()))
        node.stored.add_foreign_jobs(worker.id().job_id());
    }
  }
  const std::vector<WorkerId> expected = LiveWorkersOn(node);
  nodes_.Admit(node, hello.node());
  node.connected = true;
  node.revoked_at.reset();
  node.heard_at = transition_.uptime();
  node.stored.set_leaving(hello.leaving());
  transition_.NewCommand(node).mutable_welcome()->set_lease_seconds(
      policy_.lease.count());
  Adopt(node, hello);
  for (const WorkerId& id : expected) {
    JobRecord* record = jobs_.FindLive(id);
    if (record != nullptr && !node.occupants.contains(KeyOf(id))) {
      gangs_.OnExit(*record, id.rank(), WorkerOutcome::INTERRUPTED,
                    "The order to start did not reach its node.");
    }
  }
  if (hello.leaving()) Evacuate(node, "is shutting down");
  transition_.Changed(node);
  return absl::OkStatus();
}

void Membership::Adopt(NodeRecord& node, const AgentMessage::Hello& hello) {
  for (const AgentMessage::HeldWorker& worker : hello.workers()) {
    const WorkerId& id = worker.id();
    nodes_.Occupy(node, KeyOf(id), worker.gpu());
    if (JobRecord* record = jobs_.FindLive(id)) {
      record->hang_detector.Add(id.rank(), transition_.uptime());
      // The first order may have been lost with the connection.
      gangs_.SendStop(node, id, record->attempt().stop());
    } else if (std::ranges::count(node.stored.foreign_jobs(), id.job_id()) ==
               0) {
      gangs_.SendStop(node, id, StoredJob::KILL);
    }
  }
}

void Membership::OnHeartbeat(NodeRecord& node,
                             const AgentMessage::Heartbeat& heartbeat) {
  for (const internal::WorkerReport& worker : heartbeat.workers()) {
    if (JobRecord* record = jobs_.FindLive(worker.id())) {
      record->hang_detector.Hear(worker.id().rank(), worker.progress(),
                                 transition_.uptime());
      if (heartbeat.has_telemetry() &&
          record->hosts[worker.id().rank()] == &node)
        JobObserver::ObserveNode(*record, worker.id().rank(),
                                 heartbeat.telemetry());
    }
  }
  if (!heartbeat.leaving() || node.stored.leaving()) return;
  node.stored.set_leaving(true);
  Evacuate(node, "is shutting down");
  transition_.Changed(node);
}

void Membership::Evacuate(const NodeRecord& node, const std::string& why) {
  for (const WorkerId& id : LiveWorkersOn(node)) {
    if (JobRecord* record = jobs_.FindLive(id)) {
      gangs_.StopGracefully(
          *record, StoredJob::REQUEUE,
          fmt::format("Node {} {}, so it goes on later from a "
                      "checkpoint of this step.",
                      node.name(), why));
    }
  }
}

void Membership::Lose(NodeRecord& node, const std::string& how) {
  const std::vector<WorkerId> workers = LiveWorkersOn(node);
  nodes_.Dismiss(node);
  transition_.Changed(node);
  for (const WorkerId& id : workers) {
    if (JobRecord* record = jobs_.FindLive(id))
      gangs_.OnExit(*record, id.rank(), WorkerOutcome::CRASHED, how);
  }
}

std::vector<WorkerId> Membership::LiveWorkersOn(const NodeRecord& node) {
  std::vector<WorkerId> workers;
  for (const auto& [key, gpu] : node.occupants) {
    WorkerId id;
    id.set_job_id(std::get<0>(key));
    id.set_attempt(std::get<1>(key));
    id.set_rank(std::get<2>(key));
    if (jobs_.FindLive(id) != nullptr) workers.push_back(std::move(id));
  }
  return workers;
}

void Membership::CheckNodes() {
  auto& records = nodes_.records();
  for (auto entry = records.begin(); entry != records.end();) {
    NodeRecord& node = entry->second;
    const Seconds silent = transition_.uptime() - node.heard_at;
    const Seconds patience =
        policy_.lease * (node.awaited ? kLeasesToAwaitNodes : 1);
    if (node.stored.present() && silent > patience) {
      transition_.Add(action::DropAgent{node.name()});
      Lose(node, fmt::format("was lost with its agent, which was silent for {}",
                             FormatSeconds(silent.count())));
    }
    if (node.connected && node.revoked_at &&
        (node.occupants.empty() ||
         transition_.uptime() - *node.revoked_at > kRevokedNodeLife)) {
      transition_.Add(action::DropAgent{node.name(), /*is_revoked=*/true});
      Lose(node, "did not stop when its agent's token was replaced");
    }
    quarantine_.ExpireStrikes(node);
    const bool forgotten =
        silent > kAbsentNodeLife && !node.stored.drained() &&
        std::ranges::none_of(jobs_.gangs(), [&](const auto& gang) {
          return std::ranges::count(gang.second->hosts, &node) > 0;
        });
    if (forgotten) transition_.Changed(node);
    entry = forgotten ? records.erase(entry) : std::next(entry);
  }
}

}  // namespace lockstep
