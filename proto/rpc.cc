#include "proto/rpc.h"

#include <grpc/support/log.h>
#include <grpc/support/time.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_context.h>

#include "absl/synchronization/mutex.h"
#include "base/structured_logging.h"

namespace lockstep {
namespace {

grpc::ChannelArguments ClientSettings() {
  grpc::ChannelArguments arguments;
  // A machine's http_proxy is for the internet, not for its own cluster.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepAliveMilliseconds);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 200);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  arguments.SetMaxReceiveMessageSize(64 << 20);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  for (const auto& [name, value] : kFlowControl) arguments.SetInt(name, value);
  return arguments;
}

}  // namespace

void PrepareGrpc() {
  // Debian's abseil looks for deadlocks, under one global lock, at each lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  if (CurrentLogFormat() != LogFormat::kJson) return;
  gpr_set_log_function([](gpr_log_func_args* line) {
    WriteLog(line->severity == GPR_LOG_SEVERITY_ERROR ? LogLevel::kWarning
                                                      : LogLevel::kInfo,
             fmt::format("gRPC: {}", line->message));
  });
}

std::shared_ptr<grpc::Channel> OpenChannel(const Endpoint& endpoint) {
  PrepareGrpc();
  auto credentials =
      endpoint.secure()
          ? grpc::SslCredentials({.pem_root_certs = endpoint.ca_pem})
          : grpc::InsecureChannelCredentials();
  if (!endpoint.token.empty()) {
    credentials = grpc::CompositeChannelCredentials(
        credentials, grpc::AccessTokenCredentials(endpoint.token));
  }
  // Without the scheme, a host named "unix" would be taken for one.
  return grpc::CreateCustomChannel("dns:///" + endpoint.address, credentials,
                                   ClientSettings());
}

std::shared_ptr<grpc::Channel> OpenChannel(UniqueFd connection) {
  PrepareGrpc();
  return grpc::CreateCustomInsecureChannelFromFd(
      "localhost", connection.Release(), ClientSettings());
}

// From the call itself, since gRPC's record of who calls is the connection's.
std::string AuthorizationOf(const grpc::ServerContextBase& context) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

void ShutDownSoon(grpc::Server& server) {
  server.Shutdown(gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                               gpr_time_from_millis(100, GPR_TIMESPAN)));
}

void SetTimeout(grpc::ClientContext& context, std::chrono::seconds timeout) {
  context.set_deadline(
      gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                   gpr_time_from_seconds(timeout.count(), GPR_TIMESPAN)));
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()),
          status.error_message()};
}

grpc::Status ToGrpc(const absl::Status& status) {
  // The message travels in a header, and gRPC drops headers over 8 KiB.
  constexpr size_t kMaxMessageBytes = 2000;
  return {static_cast<grpc::StatusCode>(status.code()),
          MessageOf(status).substr(0, kMaxMessageBytes)};
}

}  // namespace lockstep
