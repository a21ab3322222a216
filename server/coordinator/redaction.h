// A job's logs, notices and errors can quote its data, so only its owner and
// admins get them. These take such text out of a reply to anyone else.
#pragma once

#include "lockstep/v1/job_service.pb.h"
#include "server/access/access.h"

namespace lockstep {

void RedactFor(const Caller& caller, v1::Job& job);
void RedactFor(const Caller& caller, v1::ListJobsResponse& list);
void RedactFor(const Caller& caller, v1::ListNodesResponse& list);
// `owner` is its job's. A notice keeps its place, so that cursors do not jump.
void RedactFor(const Caller& caller, const std::string& owner,
               v1::JobEvent& event);

template <typename Reply>
absl::StatusOr<Reply> RedactedFor(const Caller& caller,
                                  absl::StatusOr<Reply> reply) {
  if (reply.ok()) RedactFor(caller, *reply);
  return reply;
}

}  // namespace lockstep
