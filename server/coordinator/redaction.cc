#include "server/coordinator/redaction.h"

namespace lockstep {

void RedactFor(const Caller& caller, v1::Job& job) {
  constexpr const char* kHidden = "Only its owner or an admin may see why.";
  if (caller.Owns(job.owner())) return;
  if (!job.message().empty()) job.set_message(kHidden);
  for (v1::Failure& failure : *job.mutable_failures())
    failure.set_message(kHidden);
  job.clear_notices();
}

void RedactFor(const Caller& caller, v1::ListJobsResponse& list) {
  for (v1::Job& job : *list.mutable_jobs()) RedactFor(caller, job);
}

// The reason for a quarantine quotes some job's failure.
void RedactFor(const Caller& caller, v1::ListNodesResponse& list) {
  if (caller.is_admin()) return;
  for (v1::Node& node : *list.mutable_nodes()) {
    if (!node.message().empty()) node.set_message("It keeps failing jobs.");
  }
}

void RedactFor(const Caller& caller, const std::string& owner,
               v1::JobEvent& event) {
  if (event.has_job()) RedactFor(caller, *event.mutable_job());
  if (event.has_notice() && !caller.Owns(owner))
    event.set_notice("A notice that only its owner or an admin may read.");
}

}  // namespace lockstep
