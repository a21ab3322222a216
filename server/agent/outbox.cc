#include "server/agent/outbox.h"

#include <algorithm>

namespace lockstep {
namespace {

// It bounds what one agent can pile up in the coordinator's next commit.
constexpr size_t kMaxInFlight = 1024;
constexpr std::array<size_t, 4> kMostKept = {4'000, 40'000, 1'000, 10'000};

// An index into kMostKept, or none for a report that must arrive.
std::optional<int> DroppableKind(const internal::WorkerReport& report) {
  if (report.has_output_line()) return 0;
  // Only rank 0's steps become a job's history.
  if (report.has_step()) return report.id().rank() == 0 ? 1 : 2;
  if ((report.has_notice() && !report.lasting()) ||
      report.has_checkpoint_step())
    return 3;
  return std::nullopt;
}

}  // namespace

int64_t Outbox::Add(internal::WorkerReport report) {
  ++added_;
  if (const std::optional<int> kind = DroppableKind(report)) {
    std::deque<int64_t>& kept = droppable_[*kind];
    kept.push_back(added_);
    if (kept.size() > kMostKept[*kind]) {
      reports_.erase(kept.front());
      kept.pop_front();
    }
  }
  reports_.emplace(added_, std::move(report));
  return added_;
}

bool Outbox::HasNext() const {
  return in_flight_.size() < kMaxInFlight &&
         reports_.upper_bound(sent_) != reports_.end();
}

std::optional<internal::AgentMessage> Outbox::Next() {
  if (!HasNext()) return std::nullopt;
  const auto& [sequence, report] = *reports_.upper_bound(sent_);
  in_flight_.push_back(sent_ = sequence);
  internal::AgentMessage message;
  message.set_sequence(sequence);
  *message.mutable_report() = report;
  return message;
}

void Outbox::Acknowledge(int64_t sequence) {
  acknowledged_ = std::max(acknowledged_, sequence);
  reports_.erase(reports_.begin(), reports_.upper_bound(sequence));
  const auto trim = [&](std::deque<int64_t>& sequences) {
    sequences.erase(sequences.begin(),
                    std::ranges::upper_bound(sequences, sequence));
  };
  trim(in_flight_);
  std::ranges::for_each(droppable_, trim);
}

void Outbox::Rewind() {
  sent_ = 0;
  in_flight_.clear();
}

}  // namespace lockstep
