#include <thread>

#include "lockstep/internal/cluster_service.grpc.pb.h"
#include "proto/rpc.h"
#include "server/coordinator/services.h"

namespace lockstep {
namespace {

using grpc::ServerContext;
using AgentStream =
    grpc::ServerReaderWriter<internal::AgentCommand, internal::AgentMessage>;

class ClusterService final : public internal::ClusterService::Service {
 public:
  explicit ClusterService(Coordinator& coordinator)
      : coordinator_(coordinator) {}

  grpc::Status Attach(ServerContext* /*context*/,
                      AgentStream* stream) override {
    internal::AgentMessage message;
    if (!stream->Read(&message)) return grpc::Status::CANCELLED;
    if (message.hello().version() != LOCKSTEP_VERSION) {
      return ToGrpc(
          FailedPrecondition("The agent is version {:.20} and the coordinator "
                             "{}. Install the same on both.",
                             message.hello().version(), LOCKSTEP_VERSION));
    }
    if (const absl::Status status = coordinator_.AttachAgent(message);
        !status.ok())
      return ToGrpc(status);
    const std::string node = message.hello().node().name();
    const std::jthread commander([&](const std::stop_token& stop) {
      SendCommands(node, *stream, stop);
    });
    while (stream->Read(&message)) coordinator_.HearAgent(node, message);
    coordinator_.DetachAgent(node);
    return grpc::Status::OK;
  }

  grpc::Status PutValue(ServerContext* /*context*/,
                        const internal::PutValueRequest* request,
                        internal::Empty* /*response*/) override {
    return ToGrpc(coordinator_.PutValue(*request));
  }

  grpc::Status GetValue(ServerContext* context,
                        const internal::GetValueRequest* request,
                        internal::GetValueResponse* response) override {
    const auto value =
        coordinator_.GetValue(*request, [&] { return context->IsCancelled(); });
    if (value.ok()) response->set_value(*value);
    return ToGrpc(value.status());
  }

  grpc::Status Report(ServerContext* /*context*/,
                      grpc::ServerReader<internal::WorkerReport>* reader,
                      internal::Empty* /*response*/) override {
    for (internal::WorkerReport report; reader->Read(&report);)
      coordinator_.HearWorker(report);
    return grpc::Status::OK;
  }

 private:
  void SendCommands(const std::string& node, AgentStream& stream,
                    const std::stop_token& stop) {
    while (true) {
      const auto commands = coordinator_.TakeCommands(
          node, [&] { return stop.stop_requested(); });
      if (!commands.ok()) return;
      for (const internal::AgentCommand& command : *commands) {
        if (!stream.Write(command)) return;
      }
    }
  }

  Coordinator& coordinator_;
};

}  // namespace

std::unique_ptr<grpc::Service> CreateClusterService(Coordinator& coordinator) {
  return std::make_unique<ClusterService>(coordinator);
}

}  // namespace lockstep
