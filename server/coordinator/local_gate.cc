#include "server/coordinator/local_gate.h"

#include <grpcpp/impl/server_builder_option.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>

#include "proto/rpc.h"

namespace lockstep {
namespace {

class RefusingService final : public grpc::CallbackGenericService {
 public:
  explicit RefusingService(std::string reason) : reason_(std::move(reason)) {}

  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* /*context*/) override {
    return new Call(reason_);
  }

 private:
  class Call final : public grpc::ServerGenericBidiReactor {
   public:
    explicit Call(const std::string& reason) {
      Finish({grpc::PERMISSION_DENIED, reason});
    }
    void OnDone() override { delete this; }
  };

  const std::string reason_;
};

// Reflection adds itself to every server, and takes a thread for each call.
class WithoutPlugins final : public grpc::ServerBuilderOption {
 public:
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>*
                         plugins) override {
    plugins->clear();
  }
};

std::unique_ptr<grpc::Server> StartRefusingServer(
    grpc::CallbackGenericService& refusal) {
  grpc::ServerBuilder builder;
  builder.SetOption(std::make_unique<WithoutPlugins>());
  // So a client that has since joined the group is soon judged again.
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, 5000);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_GRACE_MS, 5000);
  builder.RegisterCallbackGenericService(&refusal);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  server->GetHealthCheckService()->SetServingStatus("lockstep.v1.JobService",
                                                    true);
  return server;
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalGate>> LocalGate::Open(
    HostPort& address, LocalUsers users, grpc::Server& server) {
  ASSIGN_OR_RETURN(std::vector<UniqueFd> listeners, address.ListenOnEach());
  return std::unique_ptr<LocalGate>(
      new LocalGate(std::move(listeners), std::move(users), server));
}

LocalGate::LocalGate(std::vector<UniqueFd> listeners, LocalUsers users,
                     grpc::Server& server)
    : listeners_(std::move(listeners)),
      users_(std::move(users)),
      server_(server),
      acceptor_([this](const std::stop_token& stop) { AcceptUntil(stop); }) {}

LocalGate::~LocalGate() {
  acceptor_.request_stop();
  // This ends its poll.
  for (const UniqueFd& listener : listeners_)
    shutdown(listener.get(), SHUT_RDWR);
  acceptor_.join();
  if (refusing_server_) ShutDownSoon(*refusing_server_);
}

void LocalGate::AcceptUntil(const std::stop_token& stop) {
  std::vector<pollfd> calls;
  calls.reserve(listeners_.size());
  for (const UniqueFd& listener : listeners_)
    calls.push_back({.fd = listener.get(), .events = POLLIN});
  while (!stop.stop_requested()) {
    poll(calls.data(), calls.size(), /*timeout=*/1000);
    for (const pollfd& call : calls) {
      UniqueFd connection(
          accept4(call.fd, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (connection.valid()) {
        HandOver(std::move(connection));
      } else if (errno == EMFILE || errno == ENFILE) {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
      }
    }
  }
}

void LocalGate::HandOver(UniqueFd connection) {
  const bool is_trusted = users_.IncludesPeerOf(connection.get());
  if (!is_trusted && !refusing_server_) {
    refusal_ = std::make_unique<RefusingService>(users_.Refusal());
    refusing_server_ = StartRefusingServer(*refusal_);
  }
  SendWithoutDelay(connection);
  grpc::AddInsecureChannelFromFd(is_trusted ? &server_ : refusing_server_.get(),
                                 connection.Release());
}

}  // namespace lockstep
