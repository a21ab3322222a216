#include <deque>

#include "lockstep/internal/cluster_service.grpc.pb.h"
#include "proto/rpc.h"
#include "server/coordinator/services.h"

namespace lockstep {
namespace {

using AgentReactor =
    grpc::ServerBidiReactor<internal::AgentMessage, internal::AgentCommand>;

absl::Status CheckVersion(const internal::AgentMessage::Hello& hello) {
  if (hello.version() == LOCKSTEP_VERSION &&
      hello.protocol() == internal::PROTOCOL_CURRENT)
    return absl::OkStatus();
  return FailedPrecondition(
      "The agent is version {:.20} with protocol {}, and the coordinator {} "
      "with protocol {}. Install the same on both.",
      hello.version(), hello.protocol(), LOCKSTEP_VERSION,
      int{internal::PROTOCOL_CURRENT});
}

// One agent's stream. It takes no thread, and owns itself until gRPC is done.
class AgentStream final : public AgentReactor, public AgentLink {
 public:
  static AgentReactor* Start(Coordinator& coordinator, Authenticator* tokens,
                             grpc::CallbackServerContext& context) {
    const auto stream =
        std::make_shared<AgentStream>(coordinator, tokens, context);
    stream->self_ = stream;
    stream->StartRead(&stream->message_);
    return stream.get();
  }

  AgentStream(Coordinator& coordinator, Authenticator* tokens,
              grpc::CallbackServerContext& context)
      : coordinator_(coordinator),
        tokens_(tokens),
        context_(context),
        token_(BearerToken(AuthorizationOf(context))) {}

  const std::string& token() const override { return token_; }

  void Send(internal::AgentCommand command) override {
    const MutexLock lock(mutex_);
    if (finished_) return;
    // Only the latest of these matters to an agent that is not reading.
    if (outbox_.size() > 1 && outbox_.back().has_acknowledged() &&
        command.has_acknowledged())
      outbox_.pop_back();
    outbox_.push_back(std::move(command));
    if (outbox_.size() == 1) StartWrite(&outbox_.front());
  }

  void Close(const absl::Status& reason) override {
    const MutexLock lock(mutex_);
    if (std::exchange(finished_, true)) return;
    // A write to a peer that has vanished would hold the call open.
    if (!outbox_.empty()) context_.TryCancel();
    Finish(ToGrpc(reason));
  }

 private:
  void OnReadDone(bool ok) override {
    if (!ok) return Close(absl::OkStatus());
    if (!node_.empty()) {
      coordinator_.HearAgent(node_, this, std::move(message_));
    } else if (const absl::Status status = Attach(); !status.ok()) {
      return Close(status);
    }
    const MutexLock lock(mutex_);
    if (!finished_) StartRead(&message_);
  }

  absl::Status Attach() {
    // The stream may have been opened long before its Hello.
    if (tokens_ != nullptr)
      RETURN_IF_ERROR(tokens_->CheckNotRevoked(AuthorizationOf(context_)));
    RETURN_IF_ERROR(CheckVersion(message_.hello()));
    RETURN_IF_ERROR(coordinator_.AttachAgent(self_, message_));
    node_ = message_.hello().node().name();
    return absl::OkStatus();
  }

  void OnWriteDone(bool ok) override {
    const MutexLock lock(mutex_);
    if (!ok) return;  // The read fails too, and ends the call.
    outbox_.pop_front();
    if (!outbox_.empty() && !finished_) StartWrite(&outbox_.front());
  }

  void OnDone() override {
    coordinator_.DetachAgent(node_, this);
    const std::shared_ptr<AgentStream> last = std::move(self_);
  }

  Coordinator& coordinator_;
  Authenticator* const tokens_;  // Null if there are none.
  grpc::CallbackServerContext& context_;
  const std::string token_;
  std::shared_ptr<AgentStream> self_;
  std::string node_;  // Empty until it is attached.
  internal::AgentMessage message_;
  Mutex mutex_;
  std::deque<internal::AgentCommand> outbox_
      ABSL_GUARDED_BY(mutex_);  // The first is being written.
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
};

class ClusterService final : public internal::ClusterService::CallbackService {
 public:
  ClusterService(Coordinator& coordinator,
                 std::shared_ptr<Authenticator> tokens)
      : coordinator_(coordinator), tokens_(std::move(tokens)) {}

  AgentReactor* Attach(grpc::CallbackServerContext* context) override {
    return AgentStream::Start(coordinator_, tokens_.get(), *context);
  }

 private:
  Coordinator& coordinator_;
  const std::shared_ptr<Authenticator> tokens_;
};

}  // namespace

std::unique_ptr<grpc::Service> CreateClusterService(
    Coordinator& coordinator, std::shared_ptr<Authenticator> tokens) {
  return std::make_unique<ClusterService>(coordinator, std::move(tokens));
}

}  // namespace lockstep
