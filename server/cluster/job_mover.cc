#include "server/cluster/job_mover.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/units.h"
#include "server/diagnosis/diagnose.h"

namespace lockstep {
namespace {

// Less than this is not worth a restart that nobody asked for.
constexpr double kLeastShareToMoveUnasked = 0.1;

// The nodes of the costliest finding that another node might be free of.
std::vector<std::string> SlowNodes(const v1::Diagnosis& diagnosis,
                                   double least_share) {
  for (const v1::Finding& finding : diagnosis.findings()) {
    if (IsFaultOfNode(finding.cause()) && finding.lost_share() >= least_share) {
      std::vector nodes(finding.nodes().begin(), finding.nodes().end());
      std::ranges::sort(nodes);
      return nodes;
    }
  }
  return {};
}

}  // namespace

absl::Status JobMover::MoveOff(JobRecord& record, const std::string& node) {
  const auto& avoided = record.stored.avoided_nodes();
  if (record.job().state() == v1::Job::STOPPING && record.moving &&
      (node.empty() || std::ranges::count(avoided, node) > 0))
    return absl::OkStatus();  // A request that was sent again.
  if (record.job().state() != v1::Job::RUNNING)
    return FailedPrecondition("{} is not running.", record.id());
  if (!node.empty()) {
    if (std::ranges::count(record.hosts, nodes_.Find(node)) > 0)
      return Move(record, {node}, {});
    return FailedPrecondition(
        "{} has no worker on \"{:.100}\". `lockstep status` lists its nodes.",
        record.id(), node);
  }
  const std::vector<std::string> slow =
      SlowNodes(observer_.Diagnose(record), 0);
  if (!slow.empty()) return Move(record, slow, {});
  return FailedPrecondition(
      "No node is holding {} back; see `lockstep diagnose`. To leave one all "
      "the same, name it with --from.",
      record.id());
}

absl::Status JobMover::Move(JobRecord& record,
                            const std::vector<std::string>& from,
                            std::set<std::string> avoided) {
  avoided.insert(from.begin(), from.end());
  const auto usable = [&](const NodeRecord* node) {
    return node->open() && !avoided.contains(node->name());
  };
  int64_t room = std::ranges::count_if(record.hosts, usable);
  for (const auto& [name, node] : nodes_.records()) {
    for (const NodeRecord::Shelf& shelf : node.shelves) {
      if (shelf.pool == record.pool && usable(&node)) room += shelf.free;
    }
  }
  const std::string names = absl::StrJoin(from, ", ");
  if (room < std::ssize(record.hosts)) {
    return FailedPrecondition(
        "{} cannot leave {}: it has {}, and the other nodes have room for {}. "
        "Free some, or use `lockstep drain`, which makes it wait or shrink.",
        record.id(), names, Plural(std::ssize(record.hosts), "worker"), room);
  }
  record.stored.mutable_avoided_nodes()->Assign(avoided.begin(), avoided.end());
  record.moving = true;
  gangs_.StopGracefully(
      record, internal::StoredJob::REQUEUE,
      fmt::format("It saves this step, to go on away from {}.", names));
  return absl::OkStatus();
}

void JobMover::CheckStragglers(const JobLine& running, Seconds uptime) {
  constexpr int kLooksBeforeMoving = 4;
  if (!policy_.move_stragglers_after || uptime < next_straggler_check_) return;
  const Seconds patience = *policy_.move_stragglers_after;
  next_straggler_check_ = uptime + patience / kLooksBeforeMoving;
  for (const auto& [key, record] : running) {
    if (record->job().state() != v1::Job::RUNNING) continue;
    const std::vector<std::string> slow =
        SlowNodes(observer_.Diagnose(*record), kLeastShareToMoveUnasked);
    if (slow != std::exchange(record->slow_nodes, slow))
      record->slow_since = uptime;
    if (slow.empty() || uptime - record->slow_since < patience) continue;
    // It keeps avoiding the earlier ones, so it cannot move for ever. With no
    // room, it stays until there is.
    const auto& earlier = record->stored.avoided_nodes();
    Move(*record, slow, {earlier.begin(), earlier.end()}).IgnoreError();
  }
}

}  // namespace lockstep
