#include "server/coordinator/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/support/server_interceptor.h>

#include "grpc/health/v1/health.pb.h"
#include "proto/rpc.h"
#include "server/coordinator/access_watcher.h"
#include "server/coordinator/job_api.h"
#include "server/coordinator/local_gate.h"
#include "server/coordinator/page_routes.h"
#include "server/coordinator/services.h"
#include "server/monitor/rpc_metrics.h"
#include "server/tracking/mlflow_tracker.h"

namespace lockstep {
namespace {

constexpr int kMaxRequestBytes = 4 << 20;

// gRPC asks it before any service sees a call, so none can forget to check.
class TokenCheck final : public grpc::AuthMetadataProcessor {
 public:
  TokenCheck(std::shared_ptr<Authenticator> access, AccessWatcher& watcher,
             std::shared_ptr<RpcMetrics> metrics)
      : access_(std::move(access)),
        watcher_(watcher),
        metrics_(std::move(metrics)) {}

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
    const std::string_view method = value(":path");
    if (method.starts_with("/grpc.health.v1.Health/")) return grpc::Status::OK;
    const Role needed = LeastRoleFor(method);
    const absl::Status status =
        access_->Authorize(needed, value("authorization")).status();
    if (status.ok() && (needed == Role::kUser || needed == Role::kAdmin))
      watcher_.CatchUp();
    // The path of a refused call is any text that its caller likes.
    if (!status.ok()) metrics_->Count("refused", status.code());
    return ToGrpc(status);
  }

 private:
  const std::shared_ptr<Authenticator> access_;
  AccessWatcher& watcher_;
  const std::shared_ptr<RpcMetrics> metrics_;
};

namespace hooks = grpc::experimental;

class CallMeter final : public hooks::Interceptor {
 public:
  CallMeter(RpcMetrics& metrics, std::string method, bool unary)
      : metrics_(metrics), method_(std::move(method)), unary_(unary) {}

  void Intercept(hooks::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(
            hooks::InterceptionHookPoints::PRE_SEND_STATUS)) {
      metrics_.Count(method_, FromGrpc(batch->GetSendStatus()).code());
      if (unary_) metrics_.Time(method_, since_start_.Seconds());
    }
    batch->Proceed();
  }

 private:
  RpcMetrics& metrics_;
  const std::string method_;
  const bool unary_;
  const Stopwatch since_start_;
};

class CallMeters final : public hooks::ServerInterceptorFactoryInterface {
 public:
  explicit CallMeters(RpcMetrics& metrics) : metrics_(metrics) {}

  hooks::Interceptor* CreateServerInterceptor(
      hooks::ServerRpcInfo* call) override {
    const auto& service = *v1::GetJobRequest::descriptor()->file()->service(0);
    const std::string path = call->method() != nullptr ? call->method() : "";
    const auto* method = service.FindMethodByName(FileName(path));
    if (method == nullptr) return nullptr;
    return new CallMeter(
        metrics_, method->name(),
        !method->server_streaming() && !method->client_streaming());
  }

 private:
  RpcMetrics& metrics_;
};

std::shared_ptr<grpc::ServerCredentials> SecurityOf(
    const Credentials& credentials, AccessWatcher& watcher,
    const std::shared_ptr<RpcMetrics>& metrics) {
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs = {{credentials.key_pem, credentials.certificate_pem}};
  auto security = grpc::SslServerCredentials(tls);
  security->SetAuthMetadataProcessor(
      std::make_shared<TokenCheck>(credentials.tokens, watcher, metrics));
  return security;
}

MlflowTracker::Jobs TrackedJobsOf(Coordinator& coordinator,
                                  const Policy& policy) {
  const auto list =
      [policy](
          const Cluster& cluster) -> absl::StatusOr<std::vector<TrackedJob>> {
    std::vector<TrackedJob> jobs;
    for (const auto& [age, record] : cluster.jobs().by_age()) {
      const internal::StoredJob& stored = record->stored;
      if (stored.owes_tracking() && !stored.folder_id().empty())
        jobs.push_back({cluster.Describe(*record), stored.folder_id(),
                        policy.FoldersFor(stored)});
    }
    return jobs;
  };
  return {
      .list =
          [&coordinator, list] {
            return coordinator.Read(list).value_or(std::vector<TrackedJob>());
          },
      .finish =
          [&coordinator](const std::string& id) {
            coordinator
                .Transact([&](Coordinator::Transaction& held) {
                  return held.Apply(event::JobTracked{id});
                })
                .IgnoreError();
          }};
}

class GrpcServer final : public CoordinatorServer {
 public:
  GrpcServer(const Options& options, std::unique_ptr<Coordinator> coordinator)
      : address_(options.listen),
        coordinator_(std::move(coordinator)),
        admission_(*coordinator_, options.policy),
        storage_(*coordinator_, admission_, options.policy, options.state_dir),
        tokens_(options.credentials ? options.credentials->tokens : nullptr),
        jobs_(CreateJobService(*coordinator_, storage_, tokens_)),
        cluster_(CreateClusterService(*coordinator_, tokens_)) {
    if (options.mlflow)
      tracker_.emplace(*options.mlflow,
                       TrackedJobsOf(*coordinator_, options.policy));
  }

  absl::Status Listen(const Options& options) {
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
    for (const auto& [name, value] : kFlowControl)
      builder.AddChannelArgument(name, value);
    const bool is_gated = !options.credentials && address_.IsLoopback();
    if (options.credentials) {
      AccessWatcher& watcher =
          watcher_.emplace(*coordinator_, tokens_, options.policy_file);
      builder.AddListeningPort(
          address_.ToString(),
          SecurityOf(*options.credentials, watcher, calls_), &address_.port);
    } else if (!is_gated) {
      builder.AddListeningPort(address_.ToString(),
                               grpc::InsecureServerCredentials(),
                               &address_.port);
    }
    builder.RegisterService(jobs_.get()).RegisterService(cluster_.get());
    std::vector<std::unique_ptr<hooks::ServerInterceptorFactoryInterface>>
        meters;
    meters.push_back(std::make_unique<CallMeters>(*calls_));
    builder.experimental().SetInterceptorCreators(std::move(meters));
    server_ = builder.BuildAndStart();
    if (!server_) {
      return FailedPrecondition(
          "Cannot listen on {}: the port is in use, or the address is not this "
          "machine's. Choose another with --listen.",
          options.listen.ToString());
    }
    server_->GetHealthCheckService()->SetServingStatus("lockstep.v1.JobService",
                                                       true);
    if (!is_gated) return absl::OkStatus();
    RETURN_IF_ERROR(LocalUsers::CheckSupported());
    auto gate = LocalGate::Open(address_, options.local_users, *server_);
    RETURN_IF_ERROR(WithContext("--listen", gate.status()));
    gate_ = *std::move(gate);
    return absl::OkStatus();
  }

  ~GrpcServer() override {
    coordinator_->Close();
    gate_.reset();
    if (server_) ShutDownSoon(*server_);
  }

  const HostPort& address() const override { return address_; }
  absl::Status FlushTracking() override {
    return tracker_ ? tracker_->Flush() : absl::OkStatus();
  }
  void Stop() override { coordinator_->Close(); }
  absl::Status AwaitEnd() override { return coordinator_->AwaitClosed(); }

  HttpResponse ServePage(const Caller& caller,
                         const HttpRequest& request) override {
    return lockstep::ServePage(*coordinator_, caller, request);
  }
  absl::Status CheckLive(Seconds patience) override {
    return coordinator_->CheckLive(patience);
  }
  absl::Status CheckReady() override { return coordinator_->CheckReady(); }
  void Collect(MetricSet& metrics) override {
    JobApi(*coordinator_).Collect(metrics);
    calls_->Collect(metrics);
  }

 private:
  HostPort address_;
  std::shared_ptr<RpcMetrics> calls_ = std::make_shared<RpcMetrics>();
  std::unique_ptr<Coordinator> coordinator_;
  JobAdmission admission_;
  StorageApi storage_;
  std::optional<MlflowTracker> tracker_;
  std::shared_ptr<Authenticator> tokens_;
  std::optional<AccessWatcher> watcher_;
  std::unique_ptr<grpc::Service> jobs_;
  std::unique_ptr<grpc::Service> cluster_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<LocalGate> gate_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CoordinatorServer>> CoordinatorServer::Start(
    const Options& options) {
  Policy policy = options.policy;
  policy.tracks_jobs = options.mlflow.has_value();
  ASSIGN_OR_RETURN(auto coordinator,
                   Coordinator::Open(options.state_dir, policy));
  auto server = std::make_unique<GrpcServer>(options, std::move(coordinator));
  RETURN_IF_ERROR(server->Listen(options));
  return server;
}

}  // namespace lockstep
