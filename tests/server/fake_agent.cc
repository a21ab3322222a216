#include "tests/server/fake_agent.h"

namespace lockstep {

FakeAgent::FakeAgent(const Endpoint& coordinator,
                     const internal::AgentMessage& hello)
    : stub_(internal::ClusterService::NewStub(OpenChannel(coordinator))),
      stream_(stub_->Attach(&context_)) {
  Send(hello);
}

FakeAgent::~FakeAgent() {
  HangUp();
  Finish().IgnoreError();
}

std::optional<internal::AgentCommand> FakeAgent::Read() {
  for (internal::AgentCommand command; stream_->Read(&command);) {
    if (!command.has_acknowledged()) return command;
  }
  return std::nullopt;
}

absl::Status FakeAgent::Finish() {
  if (ending_) return *ending_;
  while (Read()) {
  }
  return ending_.emplace(FromGrpc(stream_->Finish()));
}

void FakeAgent::Send(const internal::AgentMessage& message) {
  stream_->Write(message);
}

void FakeAgent::Report(const internal::WorkerId& id,
                       internal::WorkerReport report) {
  internal::AgentMessage message;
  message.set_sequence(++sequence_);
  *report.mutable_id() = id;
  *message.mutable_report() = std::move(report);
  Send(message);
}

}  // namespace lockstep
