// What every gRPC client and server here shares.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/support/status.h>

#include <chrono>
#include <memory>
#include <string>
#include <utility>

#include "base/file.h"
#include "base/status.h"
#include "proto/endpoint.h"

namespace grpc {
class Server;
class ServerContextBase;
}  // namespace grpc

namespace lockstep {

// Both ends ping at this interval, so that a vanished peer is noticed.
inline constexpr int kKeepAliveMilliseconds = 20'000;

// Both ends take these. A stream may be 4 MiB ahead of its reader, which is
// 80 MB/s at a round trip of 50 ms. Left to grow, that buffer passes 32 MiB.
inline constexpr std::pair<const char*, int> kFlowControl[] = {
    {GRPC_ARG_HTTP2_BDP_PROBE, 0},
    {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 4 << 20},
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 << 20}};

// Call before using gRPC, as OpenChannel does.
void PrepareGrpc();

// Connects on first use, over a connection of its own.
std::shared_ptr<grpc::Channel> OpenChannel(const Endpoint& endpoint);
// Without TLS, over a connection that does not block. It makes no other.
std::shared_ptr<grpc::Channel> OpenChannel(UniqueFd connection);

// A call's "authorization" metadata, or "".
std::string AuthorizationOf(const grpc::ServerContextBase& context);

// Cancels the calls that have not ended after a moment: a caller that has
// stopped reading would never let its stream end.
void ShutDownSoon(grpc::Server& server);

// On the monotonic clock, which a change of the time of day does not move.
void SetTimeout(grpc::ClientContext& context, std::chrono::seconds timeout);

absl::Status FromGrpc(const grpc::Status& status);
grpc::Status ToGrpc(const absl::Status& status);

}  // namespace lockstep
