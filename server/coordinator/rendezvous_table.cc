#include "server/coordinator/rendezvous_table.h"

namespace lockstep {

std::vector<action::TellAgent> RendezvousTable::Hear(
    const std::string& node, const internal::WorkerReport& report) {
  const std::string& key = report.has_put() ? report.put().key() : report.get();
  if (report.has_put()) {
    values_[key] = report.put();
  } else {
    waiting_nodes_[key][report.id().rank()] = node;
  }
  std::vector<action::TellAgent> deliveries;
  if (!values_.contains(key)) return deliveries;
  for (const auto& [rank, host] : waiting_nodes_[key]) {
    internal::AgentCommand::Delivery& delivery =
        *deliveries.emplace_back(action::TellAgent{host})
             .command.mutable_delivery();
    *delivery.mutable_id() = report.id();
    delivery.mutable_id()->set_rank(rank);
    *delivery.mutable_value() = values_[key];
  }
  waiting_nodes_.erase(key);
  return deliveries;
}

}  // namespace lockstep
