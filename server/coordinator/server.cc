#include "server/coordinator/server.h"

#include <grpc/support/time.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "grpc/health/v1/health.pb.h"
#include "proto/rpc.h"
#include "server/coordinator/services.h"

namespace lockstep {
namespace {

constexpr int kMaxRequestBytes = 4 << 20;

// gRPC asks it before any service sees a call, so none can forget to check.
class TokenCheck final : public grpc::AuthMetadataProcessor {
 public:
  explicit TokenCheck(AccessList access) : access_(std::move(access)) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& metadata,
                       grpc::AuthContext* /*context*/,
                       OutputMetadata* /*consumed*/,
                       OutputMetadata* /*response*/) override {
    const auto value = [&](const char* key) {
      const auto found = metadata.find(key);
      return found == metadata.end()
                 ? std::string_view()
                 : std::string_view(found->second.data(), found->second.size());
    };
    return ToGrpc(access_.Authorize(value(":path"), value("authorization")));
  }

 private:
  const AccessList access_;
};

std::shared_ptr<grpc::ServerCredentials> SecurityOf(
    const std::optional<Credentials>& credentials) {
  if (!credentials) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs = {
      {credentials->key_pem, credentials->certificate_pem}};
  auto security = grpc::SslServerCredentials(tls);
  security->SetAuthMetadataProcessor(
      std::make_shared<TokenCheck>(credentials->access));
  return security;
}

class GrpcServer final : public CoordinatorServer {
 public:
  GrpcServer(const Options& options, std::unique_ptr<Coordinator> coordinator)
      : address_(options.listen), coordinator_(std::move(coordinator)) {
    PrepareGrpc();
    grpc::EnableDefaultHealthCheckService(true);
    grpc::health::v1::HealthCheckRequest::descriptor();  // Links it in.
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
    builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
    builder.AddListeningPort(options.listen.ToString(),
                             SecurityOf(options.credentials), &address_.port);
    builder.RegisterService(jobs_.get()).RegisterService(cluster_.get());
    server_ = builder.BuildAndStart();
    if (server_)
      server_->GetHealthCheckService()->SetServingStatus(
          "lockstep.v1.JobService", true);
  }

  ~GrpcServer() override {
    coordinator_->Close();
    // A caller that has stopped reading would never let its stream end.
    if (server_) {
      server_->Shutdown(gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                                     gpr_time_from_millis(100, GPR_TIMESPAN)));
    }
  }

  bool listening() const { return server_ != nullptr; }
  const HostPort& address() const override { return address_; }
  void Stop() override { coordinator_->Close(); }
  absl::Status AwaitEnd() override { return coordinator_->AwaitClosed(); }

 private:
  HostPort address_;
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<grpc::Service> jobs_ = CreateJobService(*coordinator_);
  std::unique_ptr<grpc::Service> cluster_ = CreateClusterService(*coordinator_);
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CoordinatorServer>> CoordinatorServer::Start(
    const Options& options) {
  ASSIGN_OR_RETURN(auto coordinator,
                   Coordinator::Open(options.state_dir, options.policy));
  auto server = std::make_unique<GrpcServer>(options, std::move(coordinator));
  if (server->listening()) return server;
  return FailedPrecondition(
      "Cannot listen on {}: the port is in use, or the address is not this "
      "machine's. Choose another with --listen.",
      options.listen.ToString());
}

}  // namespace lockstep
