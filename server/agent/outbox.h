#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>

#include "lockstep/internal/agent_messages.pb.h"

namespace lockstep {

// Reports that the coordinator has yet to acknowledge, in order. While it is
// away or behind, the oldest log lines, steps and notices make room for new
// ones of their kind. Nothing else is ever dropped.
class Outbox {
 public:
  // Returns the report's sequence.
  int64_t Add(internal::WorkerReport report);

  // The next to send on this connection, unless too many await an answer.
  std::optional<internal::AgentMessage> Next();
  bool HasNext() const;

  void Acknowledge(int64_t sequence);
  // A new connection starts again from the oldest.
  void Rewind();

  int64_t acknowledged() const { return acknowledged_; }
  bool empty() const { return reports_.empty(); }

 private:
  std::map<int64_t, internal::WorkerReport> reports_;
  std::array<std::deque<int64_t>, 4> droppable_;  // Sequences, by kind.
  std::deque<int64_t> in_flight_;
  int64_t added_ = 0;
  int64_t sent_ = 0;
  int64_t acknowledged_ = 0;
};

}  // namespace lockstep
