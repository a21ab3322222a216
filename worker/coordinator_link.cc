#include "worker/coordinator_link.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <csignal>

#include "base/logging.h"
#include "base/signals.h"
#include "base/text.h"
#include "comm/gloo_communicator.h"
#include "proto/message_io.h"
#include "proto/policy_job.h"
#include "store/s3_client.h"

namespace lockstep {
namespace {

using internal::WorkerReport;

constexpr size_t kMaxQueuedReports = 10'000;
constexpr std::chrono::milliseconds kBeatInterval(200);

bool LinkIsReadable(int wait_milliseconds) {
  pollfd link{.fd = kWorkerLinkFd, .events = POLLIN};
  return poll(&link, 1, wait_milliseconds) > 0;
}

}  // namespace

CoordinatorLink::CoordinatorLink(bool on_gpu) : on_gpu_(on_gpu) {
  // A stopped process could not notice that its control socket has closed.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  progress_.set_phase(internal::Progress::PREPARING);
  sender_ = std::jthread([this] { Send(); });
}

void CoordinatorLink::Close() {
  std::unique_lock lock(mutex_);
  if (closing_) return;
  progress_.set_phase(internal::Progress::EXITING);
  queue_.push_back(NextBeat());
  closing_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, std::chrono::seconds(30), [&] { return sent_all_; });
  shutdown(kWorkerLinkFd, SHUT_WR);
}

absl::Status CoordinatorLink::Put(const std::string& key,
                                  const std::string& value) {
  WorkerReport report;
  report.mutable_put()->set_key(key);
  report.mutable_put()->set_value(value);
  Queue(std::move(report));
  return absl::OkStatus();
}

absl::StatusOr<std::string> CoordinatorLink::Get(const std::string& key) {
  WorkerReport report;
  report.set_get(key);
  Queue(std::move(report));
  internal::SharedValue answer;
  do {
    while (!LinkIsReadable(100) && !StopSignalPending()) {
    }
    if (!LinkIsReadable(0) || !ReceiveMessage(kWorkerLinkFd, answer)) {
      return absl::UnavailableError(
          "The attempt ended before the workers met.");
    }
  } while (KeepIfUnasked(answer));
  return answer.value();
}

std::vector<internal::TraceRequest> CoordinatorLink::TakeTraceRequests() {
  Poll();
  return std::exchange(trace_requests_, {});
}

void CoordinatorLink::Poll() {
  internal::SharedValue value;
  while (LinkIsReadable(0) && ReceiveMessage(kWorkerLinkFd, value))
    KeepIfUnasked(value);
}

std::optional<internal::NeededOutputs> CoordinatorLink::needed_outputs() {
  const std::lock_guard lock(mutex_);
  return needed_outputs_;
}

bool CoordinatorLink::KeepIfUnasked(const internal::SharedValue& value) {
  if (value.key() == kRolloutsKey) {
    rollout_chunk_.emplace().ParseFromString(value.value());
    return true;
  }
  if (value.key() == "needed") {
    const std::lock_guard lock(mutex_);
    needed_outputs_.emplace().ParseFromString(value.value());
    return true;
  }
  if (value.key() != "trace") return false;
  if (internal::TraceRequest request; request.ParseFromString(value.value()))
    trace_requests_.push_back(std::move(request));
  return true;
}

bool CoordinatorLink::Abandoned() {
  pollfd link{.fd = kWorkerLinkFd, .events = POLLRDHUP};
  return poll(&link, 1, 0) > 0;
}

absl::StatusOr<std::optional<internal::RolloutChunk>>
CoordinatorLink::AwaitRolloutChunk(
    std::chrono::steady_clock::time_point deadline) {
  while (!rollout_chunk_) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(
        deadline - std::chrono::steady_clock::now());
    if (left.count() <= 0 || !LinkIsReadable(static_cast<int>(left.count())))
      break;
    internal::SharedValue value;
    if (!ReceiveMessage(kWorkerLinkFd, value))
      return absl::UnavailableError("The attempt ended between two steps.");
    KeepIfUnasked(value);
  }
  return std::exchange(rollout_chunk_, std::nullopt);
}

void CoordinatorLink::RequestRollouts(const internal::RolloutRequest& request) {
  WorkerReport report;
  *report.mutable_rollout_request() = request;
  Queue(std::move(report));
}

void CoordinatorLink::ReportAnswer(const internal::StepAnswer& answer) {
  WorkerReport report;
  *report.mutable_step_answer() = answer;
  Queue(std::move(report));
}

void CoordinatorLink::ReportIdle() {
  WorkerReport report;
  report.set_idle(true);
  Queue(std::move(report));
}

void CoordinatorLink::ReportReady(int step, int total_steps) {
  WorkerReport report;
  report.mutable_ready()->set_step(step);
  report.mutable_ready()->set_total_steps(total_steps);
  Queue(std::move(report));
}

void CoordinatorLink::ReportStep(const v1::StepMetrics& metrics) {
  WorkerReport report;
  *report.mutable_step() = metrics;
  Queue(std::move(report));
}

void CoordinatorLink::ReportCheckpoint(int step) {
  WorkerReport report;
  report.set_checkpoint_step(step);
  Queue(std::move(report));
}

void CoordinatorLink::ReportTrace(internal::RankTrace trace) {
  WorkerReport report;
  *report.mutable_trace() = std::move(trace);
  Queue(std::move(report));
}

void CoordinatorLink::Notify(const std::string& text) {
  LogInfo("{}", text);
  WorkerReport report;
  report.set_notice(RepairUtf8(text));
  Queue(std::move(report));
}

void CoordinatorLink::Warn(const std::string& text) {
  LogWarning("{}", text);
  WorkerReport report;
  report.set_notice(RepairUtf8(text));
  report.set_lasting(true);
  Queue(std::move(report));
}

void CoordinatorLink::ReportLateValidation(double loss) {
  WorkerReport report;
  report.set_late_validation_loss(loss);
  Queue(std::move(report));
}

void CoordinatorLink::ReportBest(int step, double loss) {
  WorkerReport report;
  report.mutable_best()->set_step(step);
  report.mutable_best()->set_loss(loss);
  Queue(std::move(report));
}

void CoordinatorLink::ReportSize(const v1::JobSpec& sized) {
  WorkerReport report;
  *report.mutable_sized_spec() = sized;
  Queue(std::move(report));
}

void CoordinatorLink::ReportFolder(const std::string& folder_id) {
  WorkerReport report;
  report.set_folder_id(folder_id);
  Queue(std::move(report));
}

void CoordinatorLink::Enter(internal::Progress::Phase phase) {
  const std::lock_guard lock(mutex_);
  progress_.set_phase(phase);
}

void CoordinatorLink::BeginBatch() {
  const std::lock_guard lock(mutex_);
  progress_.set_phase(internal::Progress::STEPPING);
  progress_.set_batches(progress_.batches() + 1);
}

void CoordinatorLink::NoteStepSeconds(double seconds) {
  const std::lock_guard lock(mutex_);
  progress_.set_longest_step_seconds(
      std::max(progress_.longest_step_seconds(), seconds));
}

CoordinatorLink::Usage CoordinatorLink::MeasureUsage() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const auto seconds = [](const timeval& time) {
    return static_cast<double>(time.tv_sec) +
           1e-6 * static_cast<double>(time.tv_usec);
  };
  constexpr int kBlocksInPage = 8;
  return {seconds(usage.ru_utime) + seconds(usage.ru_stime),
          usage.ru_minflt + usage.ru_majflt +
              (usage.ru_inblock + usage.ru_oublock) / kBlocksInPage};
}

void CoordinatorLink::Queue(WorkerReport report) {
  const std::lock_guard lock(mutex_);
  if (queue_.size() >= kMaxQueuedReports) queue_.pop_front();
  queue_.push_back(std::move(report));
  changed_.notify_all();
}

void CoordinatorLink::Send() {
  std::unique_lock lock(mutex_);
  auto beat_at = std::chrono::steady_clock::now();
  for (bool open = true; open && !(closing_ && queue_.empty());) {
    changed_.wait_until(lock, beat_at, [&] { return !queue_.empty(); });
    if (!closing_ && beat_at <= std::chrono::steady_clock::now()) {
      beat_at = std::chrono::steady_clock::now() + kBeatInterval;
      queue_.push_front(NextBeat());
    }
    if (queue_.empty()) continue;
    const WorkerReport report = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    open = SendMessage(kWorkerLinkFd, report).ok();
    lock.lock();
  }
  sent_all_ = true;
  changed_.notify_all();
}

WorkerReport CoordinatorLink::NextBeat() {
  // Above what these beats use themselves.
  constexpr double kLeastCpuSeconds = 0.005;
  constexpr int64_t kLeastPages = 16;
  const Usage before = std::exchange(usage_, MeasureUsage());
  // A worker spins while it waits for its GPU, so that proves nothing.
  const bool computing =
      usage_.cpu_seconds - before.cpu_seconds > kLeastCpuSeconds &&
      (!on_gpu_ || progress_.phase() == internal::Progress::PREPARING);
  const int64_t s3_before = std::exchange(s3_activity_, S3Activity());
  if (computing || s3_activity_ != s3_before ||
      usage_.pages - before.pages > kLeastPages)
    progress_.set_work(progress_.work() + 1);
  progress_.set_beats(progress_.beats() + 1);
  progress_.set_collectives(GlooCollectivesEntered());
  WorkerReport report;
  *report.mutable_progress() = progress_;
  return report;
}

}  // namespace lockstep
