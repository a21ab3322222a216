#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/cluster/events.h"
#include "server/cluster/job_record.h"
#include "server/monitor/trace_format.h"

namespace lockstep {

// The traces that callers wait for, at most one of a job.
// Threading: one thread at a time.
class TraceCollector {
 public:
  absl::Status Begin(const std::string& job_id, int steps);
  void End(const std::string& job_id) { captures_.erase(job_id); }

  // Call it now and then, until it gives the trace. The first `orders` that it
  // adds ask the ranks.
  absl::StatusOr<std::optional<JobTrace>> Poll(
      const JobRecord& record, Seconds uptime,
      std::vector<action::TellAgent>& orders);
  void Hear(const internal::WorkerReport& report);

 private:
  struct Capture {
    void AskRanks(const JobRecord& record,
                  std::vector<action::TellAgent>& orders);

    int steps = 0;
    int64_t request_id = 0;  // 0 until the ranks are asked.
    JobTrace trace;
    size_t bytes = 0;
    Seconds give_up_at = Seconds::max();
  };

  std::map<std::string, Capture> captures_;
};

}  // namespace lockstep
