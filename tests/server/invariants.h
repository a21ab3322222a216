#pragma once

#include <map>
#include <string>

#include "server/cluster/cluster.h"

namespace lockstep {

// What must hold of a Cluster whose jobs all use GPUs, after every event.
class Invariants {
 public:
  explicit Invariants(bool users_take_turns)
      : users_take_turns_(users_take_turns) {}

  // Checks each job and node that the actions touched, and the head of the
  // queue. Returns what is wrong, or "".
  std::string Check(const Cluster& cluster, const ClusterActions& actions,
                    Seconds now);

  size_t queued() const { return queued_.size(); }

 private:
  struct Seen {
    QueueKey key;
    int attempt = 0;
    bool ended = false;
  };

  std::string CheckJob(const Cluster& cluster, const std::string& id,
                       bool published);
  std::string CheckHead(const Cluster& cluster, Seconds now) const;

  const bool users_take_turns_;
  std::map<std::string, Seen> seen_;
  std::map<QueueKey, std::string> queued_;
  std::map<QueueKey, std::string> started_;
};

}  // namespace lockstep
