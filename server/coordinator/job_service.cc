#include "base/buckets.h"
#include "lockstep/v1/job_service.grpc.pb.h"
#include "proto/rpc.h"
#include "server/coordinator/download_api.h"
#include "server/coordinator/job_api.h"
#include "server/coordinator/redaction.h"
#include "server/coordinator/services.h"
#include "server/coordinator/step_api.h"

namespace lockstep {
namespace {

using grpc::ServerContext;

template <typename Response>
grpc::Status Reply(absl::StatusOr<Response> result, Response* response) {
  if (!result.ok()) return ToGrpc(result.status());
  *response = *std::move(result);
  return grpc::Status::OK;
}

// Sends one of a job's histories. It takes no thread and holds one page, which
// it replaces only when the caller has taken it, so a slow caller delays nobody
// else. It owns itself until gRPC is done.
template <typename Entry>
class HistoryStream final : public grpc::ServerWriteReactor<Entry>,
                            public HistoryReader {
 public:
  struct Query {
    std::string id;
    Series series;
    bool follow;
    int64_t cursor;
    std::function<absl::Status()> check_access;
    std::function<void(Entry&)> redact = [](Entry& /*entry*/) {};
  };

  static HistoryStream* Start(Coordinator& coordinator, Query query) {
    const auto stream =
        std::make_shared<HistoryStream>(coordinator, std::move(query));
    stream->self_ = stream;
    stream->Wake();
    return stream.get();
  }

  HistoryStream(Coordinator& coordinator, Query query)
      : coordinator_(coordinator), query_(std::move(query)) {}

  void Wake() override {
    const MutexLock lock(mutex_);
    if (!writing_) Advance();
  }

 private:
  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (finished_) return;
    if (sent_ == page_.size()) {
      if (const absl::Status access = query_.check_access(); !access.ok())
        return End(ToGrpc(access));
      auto page = coordinator_.ReadHistory(query_.id, query_.series,
                                           query_.follow, query_.cursor, self_);
      if (!page.ok() || page->last) return End(ToGrpc(page.status()));
      page_ = std::move(page->entries);
      sent_ = 0;
      if (page_.empty()) return;
    }
    if (!entry_.ParseFromString(page_[sent_++]))
      return End({grpc::DATA_LOSS, "The job's stored history is damaged."});
    query_.redact(entry_);
    writing_ = true;
    this->StartWrite(&entry_);
  }

  void End(const grpc::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!std::exchange(finished_, true)) this->Finish(status);
  }

  void OnWriteDone(bool ok) override {
    const MutexLock lock(mutex_);
    writing_ = false;
    ok ? Advance() : End(grpc::Status::CANCELLED);
  }

  void OnCancel() override {
    const MutexLock lock(mutex_);
    End(grpc::Status::CANCELLED);
  }

  void OnDone() override {
    const std::shared_ptr<HistoryStream> last = std::move(self_);
  }

  Coordinator& coordinator_;
  Query query_;
  std::shared_ptr<HistoryStream> self_;
  Mutex mutex_;
  std::vector<std::string> page_ ABSL_GUARDED_BY(mutex_);
  size_t sent_ ABSL_GUARDED_BY(mutex_) = 0;
  Entry entry_ ABSL_GUARDED_BY(mutex_);
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
};

template <typename Entry>
class RefusedStream final : public grpc::ServerWriteReactor<Entry> {
 public:
  explicit RefusedStream(const absl::Status& why) { this->Finish(ToGrpc(why)); }

 private:
  void OnDone() override { delete this; }
};

// The other calls wait for files, commits or steps, so they have threads.
using JobServiceBase = v1::JobService::WithCallbackMethod_WatchJob<
    v1::JobService::WithCallbackMethod_ReadLogs<v1::JobService::Service>>;

class JobService final : public JobServiceBase {
 public:
  JobService(Coordinator& coordinator, StorageApi& storage,
             std::shared_ptr<Authenticator> tokens)
      : coordinator_(coordinator),
        storage_(storage),
        api_(coordinator),
        steps_(coordinator),
        downloads_(coordinator, storage),
        tokens_(std::move(tokens)) {}

  grpc::Status CreateJob(ServerContext* context,
                         const v1::CreateJobRequest* request,
                         v1::Job* response) override {
    const absl::StatusOr<Caller> caller = CallerOf(*context);
    if (!caller.ok()) return ToGrpc(caller.status());
    return Reply(storage_.CreateJob(*caller, *request), response);
  }

  grpc::Status CreateSweep(ServerContext* context,
                           const v1::CreateSweepRequest* request,
                           v1::Sweep* response) override {
    const absl::StatusOr<Caller> caller = CallerOf(*context);
    if (!caller.ok()) return ToGrpc(caller.status());
    return Reply(storage_.CreateSweep(*caller, *request,
                                      [&] { return context->IsCancelled(); }),
                 response);
  }

  grpc::Status GetJob(ServerContext* context, const v1::GetJobRequest* request,
                      v1::Job* response) override {
    return Reply(Redacted(*context, api_.GetJob(request->id())), response);
  }

  grpc::Status ListJobs(ServerContext* context,
                        const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return Reply(Redacted(*context, api_.ListJobs(*request)), response);
  }

  grpc::Status CancelJob(ServerContext* context,
                         const v1::CancelJobRequest* request,
                         v1::Job* response) override {
    return Reply(Change(*context, event::Verb::kCancel, request->id()),
                 response);
  }

  grpc::Status PauseJob(ServerContext* context,
                        const v1::PauseJobRequest* request,
                        v1::Job* response) override {
    return Reply(Change(*context, event::Verb::kPause, request->id()),
                 response);
  }

  grpc::Status ResumeJob(ServerContext* context,
                         const v1::ResumeJobRequest* request,
                         v1::Job* response) override {
    return Reply(Change(*context, event::Verb::kResume, request->id()),
                 response);
  }

  grpc::Status DeleteJob(ServerContext* context,
                         const v1::DeleteJobRequest* request,
                         v1::DeleteJobResponse* /*response*/) override {
    const absl::StatusOr<Caller> caller = CallerOf(*context);
    if (!caller.ok()) return ToGrpc(caller.status());
    return ToGrpc(storage_.DeleteJob(*caller, request->id()));
  }

  grpc::Status DiagnoseJob(ServerContext* /*context*/,
                           const v1::DiagnoseJobRequest* request,
                           v1::Diagnosis* response) override {
    return Reply(api_.DiagnoseJob(request->id()), response);
  }

  grpc::Status MoveJob(ServerContext* context,
                       const v1::MoveJobRequest* request,
                       v1::Job* response) override {
    const absl::StatusOr<Caller> caller = CallerOf(*context);
    if (!caller.ok()) return ToGrpc(caller.status());
    return Reply(api_.MoveJob(*caller, {request->id(), request->node()}),
                 response);
  }

  grpc::Status TraceJob(ServerContext* context,
                        const v1::TraceJobRequest* request,
                        grpc::ServerWriter<v1::TraceChunk>* writer) override {
    const absl::StatusOr<Caller> caller = CallerOf(*context);
    if (!caller.ok()) return ToGrpc(caller.status());
    const absl::StatusOr<JobTrace> trace = api_.TraceJob(
        *caller, *request, [&] { return context->IsCancelled(); });
    if (!trace.ok()) return ToGrpc(trace.status());
    FormatTrace(*trace, [&](const std::string& piece) {
      v1::TraceChunk chunk;
      chunk.set_data(piece);
      writer->Write(chunk);
    });
    return grpc::Status::OK;
  }

  grpc::Status StepJob(ServerContext* context,
                       grpc::ServerReader<v1::StepJobRequest>* reader,
                       v1::StepMetrics* response) override {
    const absl::StatusOr<Caller> caller = CallerOf(*context);
    if (!caller.ok()) return ToGrpc(caller.status());
    const StepApi::Call call{
        .read = [&](v1::StepJobRequest& next) { return reader->Read(&next); },
        .cancelled = [&] { return context->IsCancelled(); }};
    return Reply(steps_.StepJob(*caller, call), response);
  }

  grpc::Status CreateFolder(ServerContext* context,
                            const v1::CreateFolderRequest* request,
                            v1::CreateFolderResponse* response) override {
    const absl::StatusOr<Caller> caller = CallerOf(*context);
    if (!caller.ok()) return ToGrpc(caller.status());
    auto answer = storage_.CreateFolder(*caller, *request);
    if (!answer.ok()) return EndOfTransfer(answer.status());
    return Reply(std::move(answer), response);
  }

  grpc::Status UploadFiles(ServerContext* context,
                           grpc::ServerReader<v1::UploadFilesRequest>* reader,
                           v1::UploadFilesResponse* /*response*/) override {
    const absl::StatusOr<Caller> caller = CallerOf(*context);
    if (!caller.ok()) return ToGrpc(caller.status());
    const auto check_access = RevocationCheck(*context);
    v1::UploadFilesRequest next;
    const absl::Status status =
        storage_.UploadFiles(*caller, [&](v1::FilePiece& piece) {
          if (!reader->Read(&next) || !check_access().ok()) return false;
          piece.Swap(next.mutable_piece());
          return true;
        });
    return EndOfTransfer(status.ok() ? check_access() : status);
  }

  grpc::Status DownloadModel(
      ServerContext* context, const v1::DownloadModelRequest* request,
      grpc::ServerWriter<v1::DownloadModelResponse>* writer) override {
    const absl::StatusOr<Caller> caller = CallerOf(*context);
    if (!caller.ok()) return ToGrpc(caller.status());
    const auto check_access = RevocationCheck(*context);
    const DownloadApi::Call call{
        .send =
            [&](const v1::DownloadModelResponse& message) {
              return check_access().ok() && writer->Write(message);
            },
        .cancelled = [&] { return context->IsCancelled(); }};
    const absl::Status status =
        downloads_.DownloadModel(*caller, *request, call);
    const absl::Status access = check_access();
    return EndOfTransfer(access.ok() ? status : access);
  }

  grpc::Status ListNodes(ServerContext* context,
                         const v1::ListNodesRequest* request,
                         v1::ListNodesResponse* response) override {
    return Reply(Redacted(*context, api_.ListNodes(request->show_absent())),
                 response);
  }

  grpc::Status DrainNode(ServerContext* context,
                         const v1::DrainNodeRequest* request,
                         v1::Node* response) override {
    const absl::StatusOr<Caller> caller = CallerOf(*context, Role::kAdmin);
    if (!caller.ok()) return ToGrpc(caller.status());
    return Reply(api_.DrainNode(*caller, {request->name(), request->undo()}),
                 response);
  }

  grpc::Status ListUsage(ServerContext* /*context*/,
                         const v1::ListUsageRequest* /*request*/,
                         v1::ListUsageResponse* response) override {
    return Reply(api_.ListUsage(), response);
  }

  grpc::Status ListChanges(ServerContext* /*context*/,
                           const v1::ListChangesRequest* request,
                           v1::ListChangesResponse* response) override {
    return Reply(coordinator_.ReadChanges(request->after_cursor()), response);
  }

  using JobServiceBase::WatchJob;
  grpc::ServerWriteReactor<v1::JobEvent>* WatchJob(
      grpc::CallbackServerContext* context,
      const v1::WatchJobRequest* request) override {
    const absl::StatusOr<Visit> visit = VisitTo(*context, request->id());
    if (!visit.ok()) return new RefusedStream<v1::JobEvent>(visit.status());
    return HistoryStream<v1::JobEvent>::Start(
        coordinator_,
        {request->id(), kEvents, /*follow=*/true, request->after_cursor(),
         RevocationCheck(*context), [visit = *visit](v1::JobEvent& event) {
           RedactFor(visit.caller, visit.owner, event);
         }});
  }

  using JobServiceBase::ReadLogs;
  grpc::ServerWriteReactor<v1::LogLine>* ReadLogs(
      grpc::CallbackServerContext* context,
      const v1::ReadLogsRequest* request) override {
    const absl::StatusOr<Visit> visit = VisitTo(*context, request->id());
    const absl::Status allowed =
        visit.ok() ? visit->caller.CheckOwns(request->id(), visit->owner,
                                             "read the logs of")
                   : visit.status();
    if (!allowed.ok()) return new RefusedStream<v1::LogLine>(allowed);
    return HistoryStream<v1::LogLine>::Start(
        coordinator_, {request->id(), kLogLines, request->follow(),
                       request->after_cursor(), RevocationCheck(*context)});
  }

 private:
  // Who asks about a job, and whose it is.
  struct Visit {
    Caller caller;
    std::string owner;
  };

  absl::StatusOr<Caller> CallerOf(const grpc::ServerContextBase& context,
                                  Role needed = Role::kUser) const {
    if (!tokens_) return Caller();
    return tokens_->Authorize(needed, AuthorizationOf(context));
  }

  absl::StatusOr<Visit> VisitTo(const grpc::ServerContextBase& context,
                                const std::string& id) const {
    ASSIGN_OR_RETURN(Caller caller, CallerOf(context, Role::kReader));
    ASSIGN_OR_RETURN(const v1::Job job, api_.GetJob(id));
    return Visit{std::move(caller), job.owner()};
  }

  template <typename Response>
  absl::StatusOr<Response> Redacted(const ServerContext& context,
                                    absl::StatusOr<Response> response) const {
    ASSIGN_OR_RETURN(const Caller caller, CallerOf(context, Role::kReader));
    return RedactedFor(caller, std::move(response));
  }

  std::function<absl::Status()> RevocationCheck(
      const grpc::ServerContextBase& context) const {
    return [tokens = tokens_, authorization = AuthorizationOf(context)] {
      return tokens ? tokens->CheckNotRevoked(authorization) : absl::OkStatus();
    };
  }

  // A client would take a bucket's UNAVAILABLE for the loss of the coordinator.
  grpc::Status EndOfTransfer(const absl::Status& result) const {
    const absl::Status status = WithKeptBucketError(result);
    if (!absl::IsUnavailable(status) || !coordinator_.CheckReady().ok())
      return ToGrpc(status);
    return ToGrpc(absl::AbortedError(status.message()));
  }

  absl::StatusOr<v1::Job> Change(const ServerContext& context, event::Verb verb,
                                 const std::string& id) {
    ASSIGN_OR_RETURN(const Caller caller, CallerOf(context));
    return api_.ChangeJob(caller, {verb, id});
  }

  Coordinator& coordinator_;
  StorageApi& storage_;
  const JobApi api_;
  StepApi steps_;
  DownloadApi downloads_;
  const std::shared_ptr<Authenticator> tokens_;
};

}  // namespace

std::unique_ptr<grpc::Service> CreateJobService(
    Coordinator& coordinator, StorageApi& storage,
    std::shared_ptr<Authenticator> tokens) {
  return std::make_unique<JobService>(coordinator, storage, std::move(tokens));
}

}  // namespace lockstep
