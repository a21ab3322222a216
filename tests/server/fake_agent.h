#pragma once

#include <memory>
#include <optional>

#include "lockstep/internal/cluster_service.grpc.pb.h"
#include "proto/rpc.h"

namespace lockstep {

// An agent's connection to a real coordinator, with no workers behind it.
// Threading: one thread may read while another sends.
class FakeAgent {
 public:
  FakeAgent(const Endpoint& coordinator, const internal::AgentMessage& hello);
  ~FakeAgent();

  // The next command but for acknowledgements; none once the stream has ended.
  std::optional<internal::AgentCommand> Read();
  // Why the stream ended.
  absl::Status Finish();
  void HangUp() { context_.TryCancel(); }

  void Send(const internal::AgentMessage& message);
  void Report(const internal::WorkerId& id, internal::WorkerReport report);

 private:
  std::unique_ptr<internal::ClusterService::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<
      grpc::ClientReaderWriter<internal::AgentMessage, internal::AgentCommand>>
      stream_;
  int64_t sequence_ = 0;
  std::optional<absl::Status> ending_;
};

}  // namespace lockstep
