#include "worker/coordinator_link.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "base/text.h"
#include "lockstep/internal/cluster_service.grpc.pb.h"
#include "proto/rpc.h"

namespace lockstep {
namespace {

using std::chrono_literals::operator""s;
using internal::WorkerReport;

constexpr size_t kMaxQueuedReports = 10'000;

class GrpcLink final : public CoordinatorLink {
 public:
  GrpcLink(const std::string& address, internal::WorkerId id)
      : id_(std::move(id)),
        stub_(internal::ClusterService::NewStub(OpenChannel(address))),
        sender_([this] { Send(); }) {}

  ~GrpcLink() override {
    std::unique_lock lock(mutex_);
    closing_ = true;
    changed_.notify_all();
    if (!changed_.wait_for(lock, 5s, [&] { return sent_all_; }))
      stream_context_.TryCancel();
  }

  absl::Status Put(const std::string& key, const std::string& value) override {
    internal::PutValueRequest request;
    *request.mutable_id() = id_;
    request.set_key(key);
    request.set_value(value);
    internal::Empty response;
    grpc::ClientContext context;
    SetTimeout(context, 60s);
    return Explain(stub_->PutValue(&context, request, &response));
  }

  // It waits for as long as the attempt lives, since another rank may be
  // downloading a model or tokenizing a corpus.
  absl::StatusOr<std::string> Get(const std::string& key) override {
    internal::GetValueRequest request;
    *request.mutable_id() = id_;
    request.set_key(key);
    while (true) {
      internal::GetValueResponse response;
      grpc::ClientContext context;
      SetTimeout(context, 60s);
      const grpc::Status status = stub_->GetValue(&context, request, &response);
      if (status.ok()) return response.value();
      if (status.error_code() != grpc::StatusCode::DEADLINE_EXCEEDED)
        return Explain(status);
    }
  }

  void ReportReady(int step, int total_steps) override {
    WorkerReport report;
    report.mutable_ready()->set_step(step);
    report.mutable_ready()->set_total_steps(total_steps);
    Queue(std::move(report));
  }

  void ReportStep(const v1::StepMetrics& metrics) override {
    WorkerReport report;
    *report.mutable_step() = metrics;
    Queue(std::move(report));
  }

  void ReportNotice(const std::string& text) override {
    WorkerReport report;
    report.set_notice(RepairUtf8(text));
    Queue(std::move(report));
  }

 private:
  static absl::Status Explain(const grpc::Status& status) {
    if (status.ok()) return absl::OkStatus();
    return Error(absl::StatusCode::kUnavailable,
                 "Cannot meet the other workers through the coordinator: {}",
                 status.error_message());
  }

  void Queue(WorkerReport report) {
    *report.mutable_id() = id_;
    const std::lock_guard lock(mutex_);
    if (queue_.size() == kMaxQueuedReports) queue_.pop_front();
    queue_.push_back(std::move(report));
    changed_.notify_all();
  }

  void Send() {
    internal::Empty response;
    const auto writer = stub_->Report(&stream_context_, &response);
    std::unique_lock lock(mutex_);
    for (bool open = true; open;) {
      changed_.wait(lock, [&] { return closing_ || !queue_.empty(); });
      if (queue_.empty()) break;
      const WorkerReport report = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      open = writer->Write(report);
      lock.lock();
    }
    lock.unlock();
    writer->WritesDone();
    writer->Finish();
    lock.lock();
    sent_all_ = true;
    changed_.notify_all();
  }

  const internal::WorkerId id_;
  const std::unique_ptr<internal::ClusterService::Stub> stub_;
  grpc::ClientContext stream_context_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<WorkerReport> queue_;
  bool closing_ = false;
  bool sent_all_ = false;
  std::jthread sender_;
};

}  // namespace

std::unique_ptr<CoordinatorLink> CoordinatorLink::Connect(
    const std::string& address, const internal::WorkerId& id) {
  return std::make_unique<GrpcLink>(address, id);
}

}  // namespace lockstep
