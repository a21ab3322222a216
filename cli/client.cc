#include "cli/client.h"

#include "base/network.h"
#include "lockstep/v1/job_service.grpc.pb.h"
#include "proto/rpc.h"

namespace lockstep::cli {
namespace {

using Stub = v1::JobService::Stub;

template <typename Request>
Request RequestFor(const std::string& id) {
  Request request;
  request.set_id(id);
  return request;
}

}  // namespace

struct Client::Connection {
  absl::Status Explain(const grpc::Status& status) const {
    if (status.error_code() != grpc::UNAVAILABLE &&
        status.error_code() != grpc::DEADLINE_EXCEEDED)
      return FromGrpc(status);
    return Error(absl::StatusCode::kUnavailable,
                 "No answer from a coordinator at {}. Start one with `lockstep "
                 "coordinator`, or name another with "
                 "--coordinator or LOCKSTEP_COORDINATOR.",
                 address);
  }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(
      grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                   Response*),
      const Request& request,
      std::chrono::seconds timeout = std::chrono::seconds(20)) const {
    grpc::ClientContext context;
    SetTimeout(context, timeout);
    Response response;
    RETURN_IF_ERROR(Explain((*stub.*method)(&context, request, &response)));
    return response;
  }

  template <typename Entry>
  absl::Status Drain(grpc::ClientReader<Entry>& reader,
                     const std::function<void(const Entry&)>& on_entry) const {
    for (Entry entry; reader.Read(&entry);) on_entry(entry);
    return Explain(reader.Finish());
  }

  std::string address;
  std::unique_ptr<Stub> stub;
};

absl::StatusOr<Client> Client::Open(const std::string& address) {
  RETURN_IF_ERROR(HostPort::Parse(address).status());
  Client client;
  client.connection_ = std::make_shared<Connection>(
      Connection{address, v1::JobService::NewStub(OpenChannel(address))});
  return client;
}

absl::StatusOr<v1::Job> Client::CreateJob(const JobFile& file) const {
  v1::CreateJobRequest request;
  *request.mutable_spec() = file.spec();
  // The coordinator may have to fetch the model's config and tokenizer.
  auto job =
      connection_->Call(&Stub::CreateJob, request, std::chrono::minutes(10));
  if (absl::IsInvalidArgument(job.status())) return file.Locate(job.status());
  return job;
}

absl::StatusOr<v1::Job> Client::GetJob(const std::string& id) const {
  return connection_->Call(&Stub::GetJob, RequestFor<v1::GetJobRequest>(id));
}

absl::StatusOr<v1::Job> Client::CancelJob(const std::string& id) const {
  return connection_->Call(&Stub::CancelJob,
                           RequestFor<v1::CancelJobRequest>(id));
}

absl::StatusOr<v1::ListJobsResponse> Client::ListJobs() const {
  return connection_->Call(&Stub::ListJobs, {});
}

absl::StatusOr<v1::ListNodesResponse> Client::ListNodes() const {
  return connection_->Call(&Stub::ListNodes, {});
}

absl::StatusOr<v1::Job> Client::WatchJob(
    const std::string& id,
    const std::function<void(const v1::JobEvent&)>& on_event) const {
  grpc::ClientContext context;
  RETURN_IF_ERROR(
      connection_->Drain(*connection_->stub->WatchJob(
                             &context, RequestFor<v1::WatchJobRequest>(id)),
                         on_event));
  return GetJob(id);
}

absl::Status Client::ReadLogs(
    const std::string& id, bool follow,
    const std::function<void(const v1::LogLine&)>& on_line) const {
  auto request = RequestFor<v1::ReadLogsRequest>(id);
  request.set_follow(follow);
  grpc::ClientContext context;
  return connection_->Drain(*connection_->stub->ReadLogs(&context, request),
                            on_line);
}

}  // namespace lockstep::cli
