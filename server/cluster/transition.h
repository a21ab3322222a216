#pragma once

#include <string>
#include <utility>
#include <vector>

#include "server/cluster/events.h"
#include "server/cluster/job_record.h"

namespace lockstep {

// The event that a Cluster is handling: its time, and what must follow it.
class Transition {
 public:
  explicit Transition(Seconds uptime) : now_{uptime} {}

  void Begin(const Moment& now) { now_ = now; }
  Seconds uptime() const { return now_.uptime; }
  const google::protobuf::Timestamp& time() const { return now_.time; }

  void Add(ClusterAction action) { actions_.push_back(std::move(action)); }
  // Stores the node, and reschedules.
  void Changed(const NodeRecord& node);
  // Stores the job, and tells its watchers.
  void Publish(const JobRecord& record) { Publish(record.Summary()); }
  void Publish(v1::Job summary);
  void Notify(const JobRecord& record, const std::string& notice);
  // Also keeps it for the job's status.
  void NotifyLastingly(JobRecord& record, const std::string& notice);
  v1::JobEvent& NewJobEvent(const JobRecord& record);
  internal::AgentCommand& NewCommand(const NodeRecord& node);

  void Reschedule() { reschedule_ = true; }
  // The job is published once it is known whether it waits.
  void NoteQueued(const std::string& id) { queued_.push_back(id); }

  bool TakeReschedule() { return std::exchange(reschedule_, false); }
  std::vector<std::string> TakeQueued() { return std::exchange(queued_, {}); }
  ClusterActions TakeActions() { return std::exchange(actions_, {}); }

 private:
  Moment now_;
  bool reschedule_ = false;
  std::vector<std::string> queued_;
  ClusterActions actions_;
};

}  // namespace lockstep
