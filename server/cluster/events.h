#pragma once

#include <string>
#include <variant>
#include <vector>

#include "base/status.h"
#include "lockstep/internal/agent_messages.pb.h"
#include "server/cluster/policy.h"

namespace lockstep {

struct Moment {
  Seconds uptime{};
  google::protobuf::Timestamp
      time;  // It outlives the coordinator, but may jump.
};

// What goes into a Cluster.
namespace event {

struct JobSubmitted {
  std::string id;
  v1::ResolvedJob job;
  v1::JobSpec fitted;  // From FitNewJob.
  std::vector<std::string> notices;
  std::string request_id;
  std::string request_checksum;
  std::string real_output_dir;  // With links resolved.
  std::string owner;
  bool by_admin = false;
  // With this, `job` holds only the spec as it was sent.
  std::string after;
  std::string sweep;
};
// For a job whose prerequisite is met. An error fails it, unless nobody is to
// blame: it then goes on waiting.
struct JobResolved {
  std::string id;
  absl::Status status;
  v1::ResolvedJob job;
  v1::JobSpec fitted;
  std::vector<std::string> notices;
};
// MLflow has all of a job that has ended.
struct JobTracked {
  std::string id;
};
enum class Verb { kCancel, kPause, kResume, kDelete };
struct JobRequest {
  Verb verb;
  std::string id;
};
struct MoveRequest {
  std::string id;
  std::string node;  // Empty for those that are to blame.
};
struct DrainRequest {
  std::string node;
  bool undo = false;
  // Its agent's token was replaced, so it is put out once it is empty.
  bool is_revoked = false;
};
struct AgentSaid {
  std::string node;
  internal::AgentMessage message;
};
// Its connection broke. Its workers may still run.
struct AgentDisconnected {
  std::string node;
};
struct Tick {};

}  // namespace event

using ClusterEvent =
    std::variant<event::JobSubmitted, event::JobResolved, event::JobTracked,
                 event::JobRequest, event::MoveRequest, event::DrainRequest,
                 event::AgentSaid, event::AgentDisconnected, event::Tick>;

// What comes out. What is to be stored must be, before anyone is told of what
// follows it.
namespace action {

// The first four stand for whatever the record then is, or for its removal.
struct InputsChanged {
  std::string job_id;
};
struct UserChanged {
  std::string user;
};
struct JobChanged {
  std::string job_id;
};
struct NodeChanged {
  std::string node;
};
struct TellWatchers {
  std::string job_id;
  v1::JobEvent event;
};
struct KeepLogLine {
  std::string job_id;
  v1::LogLine line;
};
struct TellAgent {
  std::string node;
  internal::AgentCommand command;
};
// Its lease has ended or its token was replaced, so its connection must end.
struct DropAgent {
  std::string node;
  bool is_revoked = false;
};

}  // namespace action

using ClusterAction =
    std::variant<action::InputsChanged, action::UserChanged, action::JobChanged,
                 action::NodeChanged, action::TellWatchers, action::KeepLogLine,
                 action::TellAgent, action::DropAgent>;
using ClusterActions = std::vector<ClusterAction>;

}  // namespace lockstep
