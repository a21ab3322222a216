#include "server/coordinator/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "proto/rpc.h"
#include "server/coordinator/services.h"

namespace lockstep {
namespace {

class GrpcServer final : public CoordinatorServer {
 public:
  explicit GrpcServer(const HostPort& listen) : address_(listen) {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    // Otherwise a second coordinator would silently share the port.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS,
                               kKeepAliveMilliseconds);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    builder.AddChannelArgument(
        GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
        kKeepAliveMilliseconds / 2);
    builder.AddListeningPort(listen.ToString(),
                             grpc::InsecureServerCredentials(), &address_.port);
    builder.RegisterService(jobs_.get()).RegisterService(cluster_.get());
    server_ = builder.BuildAndStart();
  }

  ~GrpcServer() override {
    coordinator_.Close();
    // Agents' streams never end by themselves, so they are cut.
    if (server_)
      server_->Shutdown(std::chrono::system_clock::now() +
                        std::chrono::milliseconds(100));
  }

  bool listening() const { return server_ != nullptr; }
  const HostPort& address() const override { return address_; }

 private:
  HostPort address_;
  Coordinator coordinator_;
  std::unique_ptr<grpc::Service> jobs_ = CreateJobService(coordinator_);
  std::unique_ptr<grpc::Service> cluster_ = CreateClusterService(coordinator_);
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CoordinatorServer>> CoordinatorServer::Start(
    const HostPort& listen) {
  auto server = std::make_unique<GrpcServer>(listen);
  if (server->listening()) return server;
  return FailedPrecondition(
      "Cannot listen on {}: the port is in use, or the address is not this "
      "machine's. Choose another with --listen.",
      listen.ToString());
}

}  // namespace lockstep
