#pragma once

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server.h>

#include <memory>
#include <thread>
#include <vector>

#include "server/access/local_users.h"

namespace lockstep {

// The loopback port of a gRPC server that has no tokens. The server gets only
// the connections of trusted users, so no RPC can forget to check. The others
// reach a second server, which answers health checks and refuses all else.
// Ownership: borrows `server`, which must be running until this is destroyed.
class LocalGate {
 public:
  // Port 0 in `address` becomes the one that it got.
  static absl::StatusOr<std::unique_ptr<LocalGate>> Open(HostPort& address,
                                                         LocalUsers users,
                                                         grpc::Server& server);
  LocalGate(const LocalGate&) = delete;
  ~LocalGate();

 private:
  LocalGate(std::vector<UniqueFd> listeners, LocalUsers users,
            grpc::Server& server);

  void AcceptUntil(const std::stop_token& stop);
  void HandOver(UniqueFd connection);

  const std::vector<UniqueFd> listeners_;
  const LocalUsers users_;
  grpc::Server& server_;
  // Made when they are first needed.
  std::unique_ptr<grpc::CallbackGenericService> refusal_;
  std::unique_ptr<grpc::Server> refusing_server_;
  std::jthread acceptor_;
};

}  // namespace lockstep
