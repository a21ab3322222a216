#pragma once

#include <map>
#include <string>

#include "server/coordinator/cluster.h"

namespace lockstep {

// What must hold of a Cluster whose jobs all use GPUs, after every event.
class Invariants {
 public:
  // Checks each job and node that the actions touched, and the head of the
  // queue. Returns what is wrong, or "".
  std::string Check(const Cluster& cluster, const Cluster::Actions& actions,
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

  std::map<std::string, Seen> seen_;
  std::map<QueueKey, std::string> queued_;
  std::map<QueueKey, std::string> started_;
};

}  // namespace lockstep
