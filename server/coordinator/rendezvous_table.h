#pragma once

#include <map>
#include <string>
#include <vector>

#include "server/cluster/events.h"

namespace lockstep {

// The values through which one attempt's ranks meet. It is not stored: agents
// repeat their workers' puts and gets on each connection.
class RendezvousTable {
 public:
  // Takes a `put` or a `get`, and returns the deliveries that it makes due.
  std::vector<action::TellAgent> Hear(const std::string& node,
                                      const internal::WorkerReport& report);

 private:
  std::map<std::string, internal::SharedValue> values_;
  // By key and rank, so that a repeated `get` is answered once.
  std::map<std::string, std::map<int, std::string>> waiting_nodes_;
};

}  // namespace lockstep
