#include "lockstep/v1/job_service.grpc.pb.h"
#include "proto/rpc.h"
#include "server/coordinator/services.h"

namespace lockstep {
namespace {

using grpc::ServerContext;

grpc::Status Reply(const absl::StatusOr<v1::Job>& job, v1::Job* response) {
  if (job.ok()) *response = *job;
  return ToGrpc(job.status());
}

// Each page is written with no lock held, so a slow reader delays only itself.
template <typename Entry, typename ReadPage>
grpc::Status StreamPages(grpc::ServerWriter<Entry>& writer,
                         const ReadPage& read) {
  while (true) {
    const auto page = read();
    if (!page.ok()) return ToGrpc(page.status());
    for (const Entry& entry : page->entries) {
      if (!writer.Write(entry)) return grpc::Status::CANCELLED;
    }
    if (page->last) return grpc::Status::OK;
  }
}

class JobService final : public v1::JobService::Service {
 public:
  explicit JobService(Coordinator& coordinator) : coordinator_(coordinator) {}

  grpc::Status CreateJob(ServerContext* /*context*/,
                         const v1::CreateJobRequest* request,
                         v1::Job* response) override {
    return Reply(coordinator_.CreateJob(request->spec()), response);
  }

  grpc::Status GetJob(ServerContext* /*context*/,
                      const v1::GetJobRequest* request,
                      v1::Job* response) override {
    return Reply(coordinator_.GetJob(request->id()), response);
  }

  grpc::Status CancelJob(ServerContext* /*context*/,
                         const v1::CancelJobRequest* request,
                         v1::Job* response) override {
    return Reply(coordinator_.CancelJob(request->id()), response);
  }

  grpc::Status ListJobs(ServerContext* /*context*/,
                        const v1::ListJobsRequest* /*request*/,
                        v1::ListJobsResponse* response) override {
    for (v1::Job& job : coordinator_.ListJobs())
      *response->add_jobs() = std::move(job);
    return grpc::Status::OK;
  }

  grpc::Status ListNodes(ServerContext* /*context*/,
                         const v1::ListNodesRequest* /*request*/,
                         v1::ListNodesResponse* response) override {
    for (v1::Node& node : coordinator_.ListNodes())
      *response->add_nodes() = std::move(node);
    return grpc::Status::OK;
  }

  grpc::Status WatchJob(ServerContext* context,
                        const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::JobEvent>* writer) override {
    int64_t cursor = request->after_cursor();
    return StreamPages(*writer, [&] {
      return coordinator_.ReadEvents(request->id(), cursor,
                                     [&] { return context->IsCancelled(); });
    });
  }

  grpc::Status ReadLogs(ServerContext* context,
                        const v1::ReadLogsRequest* request,
                        grpc::ServerWriter<v1::LogLine>* writer) override {
    int64_t cursor = 0;
    return StreamPages(*writer, [&] {
      return coordinator_.ReadLogs(request->id(), cursor, request->follow(),
                                   [&] { return context->IsCancelled(); });
    });
  }

 private:
  Coordinator& coordinator_;
};

}  // namespace

std::unique_ptr<grpc::Service> CreateJobService(Coordinator& coordinator) {
  return std::make_unique<JobService>(coordinator);
}

}  // namespace lockstep
