#include "server/cluster/transition.h"

#include <algorithm>

namespace lockstep {

void Transition::Publish(v1::Job summary) {
  Add(action::JobChanged{summary.id()});
  action::TellWatchers told{summary.id()};
  *told.event.mutable_job() = std::move(summary);
  Add(std::move(told));
}

void Transition::Notify(const JobRecord& record, const std::string& notice) {
  NewJobEvent(record).set_notice(notice);
}

void Transition::NotifyLastingly(JobRecord& record, const std::string& notice) {
  // The record is stored again at every step, so it must stay small.
  constexpr int kMostKept = 40;
  Notify(record, notice);
  v1::Job& job = record.job();
  if (job.notices_size() > kMostKept ||
      std::ranges::count(job.notices(), notice) > 0)
    return;
  job.add_notices(job.notices_size() < kMostKept
                      ? notice
                      : "There are more notices. `lockstep preview` and "
                        "`lockstep logs` show them.");
}

v1::JobEvent& Transition::NewJobEvent(const JobRecord& record) {
  return std::get<action::TellWatchers>(
             actions_.emplace_back(action::TellWatchers{record.id()}))
      .event;
}

internal::AgentCommand& Transition::NewCommand(const NodeRecord& node) {
  return std::get<action::TellAgent>(
             actions_.emplace_back(action::TellAgent{node.name()}))
      .command;
}

void Transition::Changed(const NodeRecord& node) {
  actions_.emplace_back(action::NodeChanged{node.name()});
  reschedule_ = true;
}

}  // namespace lockstep
