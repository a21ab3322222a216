#include "server/cluster/quarantine.h"

#include <algorithm>

#include "server/cluster/scheduler.h"

namespace lockstep {
namespace {

constexpr int kStrikesToQuarantine = 3;
constexpr Seconds kStrikeLife = std::chrono::minutes(30);

}  // namespace

using internal::StoredNode;

template <typename Predicate>
void Quarantine::WithdrawStrikes(NodeRecord& node, const Predicate& withdrawn) {
  auto& strikes = *node.stored.mutable_strikes();
  const auto kept = std::remove_if(strikes.begin(), strikes.end(), withdrawn);
  if (kept == strikes.end()) return;
  strikes.erase(kept, strikes.end());
  if (strikes.size() < kStrikesToQuarantine) node.stored.clear_quarantine();
  transition_.Changed(node);
}

// A node that the job cannot do without is not quarantined, since the job may
// be what is broken. Its budget of restarts then decides.
void Quarantine::Strike(NodeRecord& node, const JobRecord& record) {
  // One outage fails every job that the node holds, and counts once.
  if (!node.stored.strikes().empty() && record.started_at < node.struck_at)
    return;
  node.struck_at = transition_.uptime();
  if (node.stored.strikes_size() == kStrikesToQuarantine)
    node.stored.mutable_strikes()->DeleteSubrange(0, 1);
  StoredNode::Strike& strike = *node.stored.add_strikes();
  strike.set_job_id(record.id());
  *strike.mutable_time() = transition_.time();
  if (node.stored.strikes_size() == kStrikesToQuarantine &&
      HasRoomWithout(record, nodes_, node)) {
    node.stored.set_quarantine(fmt::format(
        "It was the first to fail in {} attempts. The last, of {}: {}",
        kStrikesToQuarantine, record.id(),
        record.stored.attempt().cause().message()));
    transition_.Notify(
        record,
        fmt::format("Node {} keeps failing, and is quarantined.", node.name()));
  }
  transition_.Changed(node);
}

void Quarantine::Acquit(const JobRecord& record, NodeRecord& node) {
  WithdrawStrikes(node, [&](const StoredNode::Strike& strike) {
    return strike.job_id() == record.id();
  });
}

// By the time of day, which outlives us. If it jumps, a strike only lasts too
// long or too short.
void Quarantine::ExpireStrikes(NodeRecord& node) {
  WithdrawStrikes(node, [&](const StoredNode::Strike& strike) {
    return Seconds(transition_.time().seconds() - strike.time().seconds()) >
           kStrikeLife;
  });
}

void Quarantine::Lift(NodeRecord& node) {
  node.stored.clear_quarantine();
  node.stored.clear_strikes();
}

}  // namespace lockstep
