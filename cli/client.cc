#include "cli/client.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "base/secrets.h"
#include "base/stopwatch.h"
#include "cli/terminal.h"
#include "lockstep/v1/job_service.grpc.pb.h"
#include "proto/message_io.h"
#include "proto/rpc.h"

namespace lockstep::cli {
namespace {

using Stub = v1::JobService::Stub;

constexpr std::chrono::milliseconds kRetryInterval(250);
constexpr double kSecondsToRetry = 30;
// Long enough for the coordinator's machine to reboot.
constexpr double kSecondsToAwaitReturn = 900;

bool IsOutage(const grpc::Status& status) {
  // A server that shuts down cancels its calls.
  return status.error_code() == grpc::UNAVAILABLE ||
         status.error_code() == grpc::DEADLINE_EXCEEDED ||
         status.error_code() == grpc::CANCELLED;
}

template <typename Request>
Request RequestFor(const std::string& id) {
  Request request;
  request.set_id(id);
  return request;
}

// A sweep's error starts with the name of the job at fault, and then its key.
absl::Status LocateInSweep(const std::vector<JobFile>& files,
                           const absl::Status& error) {
  const std::string message = MessageOf(error);
  const auto is_named = [&](const JobFile& file) {
    return message.starts_with(file.spec().name() + ": ");
  };
  if (std::ranges::count_if(files, is_named) != 1) return error;
  const JobFile& file = *std::ranges::find_if(files, is_named);
  const std::string& name = file.spec().name();
  return WithContext(
      name, file.Locate({error.code(), message.substr(name.size() + 2)}));
}

// A transfer is ABORTED while the coordinator's bucket is away, for some
// seconds each time. It is given up once `progress` has stayed the same for
// long.
absl::Status RepeatWhileAborted(const google::protobuf::Message& progress,
                                const std::function<absl::Status()>& attempt) {
  constexpr int kMostFruitlessTries = 60;
  std::string reached;
  std::string reason;
  for (int fruitless = 0; fruitless < kMostFruitlessTries; ++fruitless) {
    absl::Status status = attempt();
    if (!absl::IsAborted(status)) return status;
    if (const std::string now = SerializeCanonically(progress);
        std::exchange(reached, now) != now)
      fruitless = 0;
    if (status.message().empty()) continue;
    if (std::exchange(reason, MessageOf(status)).empty())
      PrintRemark(reason + " Trying again.");
    std::this_thread::sleep_for(kRetryInterval);
  }
  return Error(absl::StatusCode::kAborted, "The transfer gets no further. {}",
               reason);
}

// Messages within the coordinator's limit.
std::vector<v1::StepJobRequest> CutIntoMessages(v1::StepJobRequest whole) {
  constexpr size_t kMessageBytes = 1 << 20;
  std::vector<v1::StepJobRequest> messages(1);
  size_t bytes = 0;
  for (v1::Rollout& rollout : *whole.mutable_rollouts()) {
    const size_t size = rollout.ByteSizeLong();
    if (bytes > 0 && bytes + size > kMessageBytes) {
      messages.emplace_back();
      bytes = 0;
    }
    bytes += size;
    *messages.back().add_rollouts() = std::move(rollout);
  }
  messages.front().set_id(whole.id());
  messages.back().set_step(whole.step());
  *messages.back().mutable_figures() = whole.figures();
  return messages;
}

}  // namespace

struct Client::Connection {
  explicit Connection(Endpoint target)
      : endpoint(std::move(target)),
        channel(OpenChannel(endpoint)),
        stub(v1::JobService::NewStub(channel)) {}

  // So that a coordinator that was never there is reported at once.
  bool HasReached() {
    const gpr_timespec deadline = gpr_time_add(
        gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_seconds(20, GPR_TIMESPAN));
    while (!reached) {
      const grpc_connectivity_state state = channel->GetState(true);
      if (state == GRPC_CHANNEL_READY) {
        reached = true;
      } else if (state == GRPC_CHANNEL_TRANSIENT_FAILURE ||
                 !channel->WaitForStateChange(state, deadline)) {
        break;
      }
    }
    return reached;
  }

  absl::Status NoAnswer() const {
    return Error(
        absl::StatusCode::kUnavailable,
        "No answer from a coordinator at {}. Start one with `lockstep "
        "coordinator`, or name another with --coordinator or "
        "LOCKSTEP_COORDINATOR. {}",
        endpoint.address,
        endpoint.secure()
            ? "If one is there, check that it has --credentials, that "
              "--ca-file "
              "is theirs, and that they were made for this host name."
            : "If it has --credentials, give --ca-file and --token-file.");
  }

  absl::Status LostWhileQueueing(std::string_view what,
                                 const std::string& request_id) const {
    return Error(absl::StatusCode::kUnavailable,
                 "The coordinator at {} was lost, and may or may not have the "
                 "{}. Submit it with --request-id {} to get it exactly once.",
                 endpoint.address, what, request_id);
  }

  // Every call here is safe to repeat.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(
      grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                   Response*),
      const Request& request,
      std::chrono::seconds timeout = std::chrono::seconds(20)) {
    if (!HasReached()) return NoAnswer();
    for (const Stopwatch trying; trying.Seconds() < kSecondsToRetry;
         std::this_thread::sleep_for(kRetryInterval)) {
      grpc::ClientContext context;
      SetTimeout(context, timeout);
      Response response;
      const grpc::Status status = (*stub.*method)(&context, request, &response);
      if (status.ok()) return response;
      if (!IsOutage(status)) return FromGrpc(status);
    }
    return NoAnswer();
  }

  // Repeats `attempt` after each deadline or outage.
  absl::Status Persist(
      std::chrono::seconds timeout,
      const std::function<grpc::Status(grpc::ClientContext&)>& attempt) {
    if (!HasReached()) return NoAnswer();
    Stopwatch outage;
    for (bool lost = false; !lost || outage.Seconds() < kSecondsToAwaitReturn;
         std::this_thread::sleep_for(kRetryInterval)) {
      grpc::ClientContext context;
      SetTimeout(context, timeout);
      const Stopwatch lasting;
      if (channel->GetState(false) == GRPC_CHANNEL_READY) lost = false;
      const grpc::Status status = attempt(context);
      if (!IsOutage(status)) return FromGrpc(status);
      // A call that lasted had a coordinator, so this outage is a new one.
      if (lasting.Seconds() > kSecondsToRetry) lost = false;
      if (status.error_code() == grpc::DEADLINE_EXCEEDED || lost) continue;
      lost = true;
      outage.Lap();
      PrintRemark(fmt::format(
          "Lost the coordinator at {}. Jobs go on; waiting for it to return.",
          endpoint.address));
    }
    return NoAnswer();
  }

  // Each attempt goes on from its cursor.
  template <typename Request, typename Entry>
  absl::Status Stream(std::unique_ptr<grpc::ClientReader<Entry>> (
                          Stub::*method)(grpc::ClientContext*, const Request&),
                      Request request,
                      const std::function<void(const Entry&)>& on_entry) {
    return Persist(std::chrono::minutes(10), [&](grpc::ClientContext& context) {
      const auto reader = (*stub.*method)(&context, request);
      for (Entry entry; reader->Read(&entry);) {
        request.set_after_cursor(entry.cursor());
        on_entry(entry);
      }
      return reader->Finish();
    });
  }

  const Endpoint endpoint;
  const std::shared_ptr<grpc::Channel> channel;
  const std::unique_ptr<Stub> stub;
  std::atomic<bool> reached = false;
};

Client::Client(const Endpoint& endpoint)
    : connection_(std::make_shared<Connection>(endpoint)) {}

absl::StatusOr<v1::Job> Client::CreateJob(const JobFile& file,
                                          v1::CreateJobRequest request) const {
  *request.mutable_spec() = file.spec();
  if (request.request_id().empty()) request.set_request_id(RandomHex(16));
  // The coordinator may have to fetch the model's config and tokenizer.
  auto job =
      connection_->Call(&Stub::CreateJob, request, std::chrono::minutes(10));
  if (absl::IsInvalidArgument(job.status())) return file.Locate(job.status());
  if (absl::IsUnavailable(job.status()) && connection_->reached)
    return connection_->LostWhileQueueing("job", request.request_id());
  return job;
}

absl::StatusOr<v1::Sweep> Client::CreateSweep(
    const std::vector<JobFile>& files, v1::CreateSweepRequest request) const {
  for (const JobFile& file : files) *request.add_specs() = file.spec();
  if (request.request_id().empty()) request.set_request_id(RandomHex(16));
  // The coordinator reads each job's tokenizer and first records in turn.
  auto sweep = connection_->Call(
      &Stub::CreateSweep, request,
      std::chrono::minutes(10) + std::chrono::seconds(30) * std::ssize(files));
  if (absl::IsInvalidArgument(sweep.status()))
    return LocateInSweep(files, sweep.status());
  if (absl::IsUnavailable(sweep.status()) && connection_->reached)
    return connection_->LostWhileQueueing("sweep", request.request_id());
  if (absl::IsResourceExhausted(sweep.status()))
    return WithContext("The sweep is too large, so vary less", sweep.status());
  return sweep;
}

absl::StatusOr<v1::Job> Client::GetJob(const std::string& id) const {
  return connection_->Call(&Stub::GetJob, RequestFor<v1::GetJobRequest>(id));
}

absl::StatusOr<v1::Job> Client::CancelJob(const std::string& id) const {
  return connection_->Call(&Stub::CancelJob,
                           RequestFor<v1::CancelJobRequest>(id));
}

absl::StatusOr<v1::Job> Client::PauseJob(const std::string& id) const {
  return connection_->Call(&Stub::PauseJob,
                           RequestFor<v1::PauseJobRequest>(id));
}

absl::StatusOr<v1::Job> Client::ResumeJob(const std::string& id) const {
  return connection_->Call(&Stub::ResumeJob,
                           RequestFor<v1::ResumeJobRequest>(id));
}

absl::StatusOr<v1::DeleteJobResponse> Client::DeleteJob(
    const std::string& id) const {
  return connection_->Call(&Stub::DeleteJob,
                           RequestFor<v1::DeleteJobRequest>(id));
}

absl::StatusOr<v1::ListJobsResponse> Client::ListJobs(
    const v1::ListJobsRequest& request) const {
  return connection_->Call(&Stub::ListJobs, request);
}

absl::StatusOr<v1::ListNodesResponse> Client::ListNodes(
    bool show_absent) const {
  v1::ListNodesRequest request;
  request.set_show_absent(show_absent);
  return connection_->Call(&Stub::ListNodes, request);
}

absl::StatusOr<v1::Node> Client::DrainNode(const std::string& name,
                                           bool undo) const {
  v1::DrainNodeRequest request;
  request.set_name(name);
  request.set_undo(undo);
  return connection_->Call(&Stub::DrainNode, request);
}

absl::StatusOr<v1::ListUsageResponse> Client::ListUsage() const {
  return connection_->Call(&Stub::ListUsage, v1::ListUsageRequest());
}

absl::StatusOr<v1::ListChangesResponse> Client::ListChanges(
    int64_t after_cursor) const {
  v1::ListChangesRequest request;
  request.set_after_cursor(after_cursor);
  return connection_->Call(&Stub::ListChanges, request);
}

absl::StatusOr<v1::Diagnosis> Client::DiagnoseJob(const std::string& id) const {
  return connection_->Call(&Stub::DiagnoseJob,
                           RequestFor<v1::DiagnoseJobRequest>(id));
}

absl::StatusOr<v1::Job> Client::MoveJob(const std::string& id,
                                        const std::string& node) const {
  auto request = RequestFor<v1::MoveJobRequest>(id);
  request.set_node(node);
  return connection_->Call(&Stub::MoveJob, request);
}

absl::Status Client::TraceJob(
    const std::string& id, int steps,
    const std::function<void(std::string_view)>& on_piece) const {
  if (!connection_->HasReached()) return connection_->NoAnswer();
  auto request = RequestFor<v1::TraceJobRequest>(id);
  request.set_steps(steps);
  grpc::ClientContext context;
  // A hundred steps on a CPU can take hours.
  SetTimeout(context, std::chrono::hours(24));
  const auto reader = connection_->stub->TraceJob(&context, request);
  for (v1::TraceChunk chunk; reader->Read(&chunk);) on_piece(chunk.data());
  const grpc::Status status = reader->Finish();
  return IsOutage(status) ? connection_->NoAnswer() : FromGrpc(status);
}

absl::StatusOr<std::string> Client::UploadFolder(
    const v1::CreateFolderRequest& request,
    const std::function<absl::Status(const v1::CreateFolderResponse&,
                                     const SendPiece&)>& send_missing) const {
  v1::CreateFolderResponse answer;
  const auto ask_and_send = [&]() -> absl::Status {
    // It may have to copy a whole model.
    RETURN_IF_ERROR(connection_->Persist(
        std::chrono::hours(24), [&](grpc::ClientContext& context) {
          return connection_->stub->CreateFolder(&context, request, &answer);
        }));
    if (!answer.id().empty()) return absl::OkStatus();
    grpc::ClientContext context;
    // Asking again renews the coordinator's hold on what has arrived.
    SetTimeout(context, std::chrono::hours(6));
    v1::UploadFilesResponse response;
    const auto writer = connection_->stub->UploadFiles(&context, &response);
    const absl::Status sent =
        send_missing(answer, [&](const v1::UploadFilesRequest& message) {
          return writer->Write(message);
        });
    writer->WritesDone();
    const grpc::Status status = writer->Finish();
    if (!sent.ok()) return absl::FailedPreconditionError(sent.message());
    return status.ok() || IsOutage(status) ? absl::AbortedError("")
                                           : FromGrpc(status);
  };
  RETURN_IF_ERROR(RepeatWhileAborted(answer, ask_and_send));
  return answer.id();
}

absl::Status Client::DownloadModel(
    const v1::DownloadModelRequest& request,
    const std::function<absl::Status(v1::DownloadModelResponse&)>& take) const {
  absl::Status taken;
  const auto receive = [&](grpc::ClientContext& context) {
    const auto reader = connection_->stub->DownloadModel(&context, request);
    for (v1::DownloadModelResponse message;
         taken.ok() && reader->Read(&message);)
      taken = take(message);
    if (!taken.ok()) context.TryCancel();
    const grpc::Status status = reader->Finish();
    return taken.ok() ? status : grpc::Status::OK;
  };
  RETURN_IF_ERROR(RepeatWhileAborted(request, [&] {
    return connection_->Persist(std::chrono::hours(24), receive);
  }));
  return taken;
}

absl::StatusOr<v1::StepMetrics> Client::StepJob(
    v1::StepJobRequest request) const {
  const std::vector<v1::StepJobRequest> messages =
      CutIntoMessages(std::move(request));
  v1::StepMetrics metrics;
  RETURN_IF_ERROR(connection_->Persist(
      std::chrono::hours(1), [&](grpc::ClientContext& context) {
        const auto writer = connection_->stub->StepJob(&context, &metrics);
        for (const v1::StepJobRequest& message : messages) {
          if (!writer->Write(message)) break;
        }
        writer->WritesDone();
        return writer->Finish();
      }));
  return metrics;
}

absl::StatusOr<v1::Job> Client::WatchJob(
    const std::string& id, int64_t after_cursor,
    const std::function<void(const v1::JobEvent&)>& on_event) const {
  auto request = RequestFor<v1::WatchJobRequest>(id);
  request.set_after_cursor(after_cursor);
  RETURN_IF_ERROR(connection_->Stream(&Stub::WatchJob, request, on_event));
  return GetJob(id);
}

absl::Status Client::ReadLogs(
    const std::string& id, int64_t after_cursor, bool follow,
    const std::function<void(const v1::LogLine&)>& on_line) const {
  auto request = RequestFor<v1::ReadLogsRequest>(id);
  request.set_after_cursor(after_cursor);
  request.set_follow(follow);
  return connection_->Stream(&Stub::ReadLogs, request, on_line);
}

}  // namespace lockstep::cli
