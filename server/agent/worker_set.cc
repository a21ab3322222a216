#include "server/agent/worker_set.h"

#include <algorithm>

#include "base/machine.h"
#include "base/stopwatch.h"
#include "base/structured_logging.h"
#include "base/text.h"

namespace lockstep {
namespace {

// Long enough for the rank at fault to say what went wrong.
constexpr std::chrono::seconds kAbandonGrace(2);
constexpr std::chrono::seconds kNoGrace(0);

LogContext ContextOf(const internal::WorkerId& id, const std::string& node) {
  return {id.job_id(), id.attempt(), id.rank(), node};
}

// A message over the coordinator's limit would end the connection.
void Shorten(internal::RankTrace& trace) {
  constexpr size_t kMaxBytes = 3 << 20;
  auto& spans = *trace.mutable_spans();
  if (trace.ByteSizeLong() <= kMaxBytes) return;
  std::stable_sort(spans.pointer_begin(), spans.pointer_end(),
                   [](const auto* a, const auto* b) {
                     return a->start_seconds() < b->start_seconds();
                   });
  while (trace.ByteSizeLong() > kMaxBytes) {
    const int kept = spans.size() * 9 / 10;
    spans.DeleteSubrange(kept, spans.size() - kept);
  }
}

// Copies a worker's output to our own log, but not a flood of it.
class OutputRelay {
 public:
  explicit OutputRelay(LogContext context) : context_(std::move(context)) {}

  void Relay(const std::string& line) {
    constexpr int kLinesInMinute = 100;
    if (minute_.Seconds() > 60) {
      minute_.Lap();
      lines_ = 0;
    }
    if (++lines_ <= kLinesInMinute) RelayLog(context_, line);
    if (lines_ == kLinesInMinute + 1) {
      WriteLog(LogLevel::kWarning, context_,
               "The rest of this minute's output is only in `lockstep logs`.");
    }
  }

 private:
  const LogContext context_;
  Stopwatch minute_;
  int64_t lines_ = 0;
};

}  // namespace

using internal::AgentCommand;
using internal::AgentMessage;
using internal::WorkerOutcome;
using internal::WorkerReport;

void WorkerSet::Obey(const AgentCommand& command) {
  if (command.has_start()) {
    Start(command.start());
  } else if (command.has_stop()) {
    Stop(command.stop());
  } else if (command.has_delivery()) {
    Worker* worker = FindRunning(command.delivery().id());
    if (worker == nullptr) return;
    const internal::SharedValue& value = command.delivery().value();
    const bool awaited =
        worker->unanswered_get && worker->unanswered_get->get() == value.key();
    if (awaited) worker->unanswered_get.reset();
    if (awaited || command.delivery().unasked())
      worker->process->Deliver(value);
  } else if (command.has_acknowledged()) {
    outbox_.Acknowledge(command.acknowledged());
    workers_.remove_if([&](const Worker& worker) {
      return worker.exit_sequence > 0 &&
             worker.exit_sequence <= outbox_.acknowledged();
    });
  }
}

void WorkerSet::Leave(bool at_once) {
  leaving_ = true;
  for (const Worker& worker : workers_) {
    if (worker.exit_sequence == 0)
      worker.process->Stop(at_once ? kNoGrace : options_.stop_grace);
  }
}

void WorkerSet::Introduce(AgentMessage::Hello& hello) {
  hello.set_leaving(leaving_);
  outbox_.Rewind();
  meetings_.clear();
  for (const Worker& worker : workers_) {
    *hello.add_workers() = worker.held;
    meetings_.insert(meetings_.end(), worker.puts.begin(), worker.puts.end());
    if (worker.unanswered_get) meetings_.push_back(*worker.unanswered_get);
  }
}

AgentMessage WorkerSet::Heartbeat() const {
  AgentMessage message;
  message.mutable_heartbeat()->set_leaving(leaving_);
  for (const Worker& worker : workers_) {
    if (worker.exit_sequence > 0) continue;
    WorkerReport& report = *message.mutable_heartbeat()->add_workers();
    *report.mutable_id() = worker.held.id();
    *report.mutable_progress() = worker.progress;
  }
  return message;
}

std::optional<AgentMessage> WorkerSet::TakeMessage() {
  if (meetings_.empty()) return outbox_.Next();
  AgentMessage message;
  *message.mutable_report() = std::move(meetings_.front());
  meetings_.pop_front();
  return message;
}

bool WorkerSet::idle() const {
  return std::ranges::all_of(
      workers_, [](const Worker& worker) { return worker.exit_sequence > 0; });
}

WorkerSet::Worker* WorkerSet::FindRunning(const internal::WorkerId& id) {
  for (Worker& worker : workers_) {
    const internal::WorkerId& its = worker.held.id();
    if (worker.exit_sequence == 0 && its.job_id() == id.job_id() &&
        its.attempt() == id.attempt() && its.rank() == id.rank())
      return &worker;
  }
  return nullptr;
}

void WorkerSet::Start(const internal::TrainTask& assignment) {
  internal::WorkerTask task;
  internal::TrainTask& train = *task.mutable_train() = assignment;
  const v1::ResourcesSpec& resources = train.job().spec().resources();
  const internal::GpuAssignment& gpus = train.gpus();
  const auto sharers = static_cast<int>(
      gpus.gpus().empty() ? options_.cpu_slots
                          : std::max<size_t>(1, options_.gpus.usable.size()));
  train.set_address(options_.advertise_address);
  train.set_threads(resources.has_threads()
                        ? resources.threads()
                        : std::max(1, UsableCores() / sharers));
  Worker& worker = workers_.emplace_back();
  *worker.held.mutable_id() = train.id();
  if (!gpus.gpus().empty())
    worker.held.set_gpu(gpus.gpus(gpus.local_rank()).uuid());

  auto process = leaving_ ? absl::CancelledError("Its node is shutting down.")
                          : WorkerProcess::Start(task);
  if (!process.ok()) {
    WorkerOutcome outcome;
    outcome.set_kind(leaving_ ? WorkerOutcome::INTERRUPTED
                              : WorkerOutcome::UNABLE);
    outcome.set_message(RepairUtf8(MessageOf(process.status())));
    return ReportExit(worker, outcome);
  }
  worker.process = *std::move(process);
  WriteLog(
      LogLevel::kInfo, ContextOf(train.id(), options_.name),
      fmt::format("Started rank {} of {} as process {}.", train.id().rank(),
                  train.id().job_id(), worker.process->pid()));
  WorkerReport report;
  report.set_started_pid(worker.process->pid());
  Hear(worker, std::move(report));
  worker.monitor = std::jthread([this, &worker] { Monitor(worker); });
}

void WorkerSet::Stop(const AgentCommand::StopWorker& order) {
  const Worker* worker = FindRunning(order.id());
  if (worker == nullptr) return;
  if (order.manner() == AgentCommand::StopWorker::SAVE)
    return worker->process->Stop(options_.stop_grace);
  worker->process->Abandon(order.manner() == AgentCommand::StopWorker::KILL
                               ? kNoGrace
                               : kAbandonGrace);
}

void WorkerSet::Monitor(Worker& worker) {
  OutputRelay output(ContextOf(worker.held.id(), options_.name));
  const WorkerOutcome outcome = worker.process->Wait([&](WorkerReport report) {
    if (options_.logs_output && report.has_output_line())
      output.Relay(report.output_line());
    if (report.has_trace()) Shorten(*report.mutable_trace());
    const std::lock_guard lock(mutex_);
    Hear(worker, std::move(report));
  });
  const std::lock_guard lock(mutex_);
  ReportExit(worker, outcome);
}

void WorkerSet::Hear(Worker& worker, WorkerReport report) {
  if (report.has_progress()) {
    worker.progress = report.progress();
    return;
  }
  *report.mutable_id() = worker.held.id();
  if (report.has_put()) {
    meetings_.push_back(worker.puts.emplace_back(std::move(report)));
  } else if (report.has_get()) {
    meetings_.push_back(worker.unanswered_get.emplace(std::move(report)));
  } else if (report.has_rollout_request()) {
    // It repeats this for as long as the coordinator is away.
    std::erase_if(meetings_, [&](const WorkerReport& earlier) {
      return earlier.has_rollout_request() &&
             earlier.id().job_id() == report.id().job_id();
    });
    meetings_.push_back(std::move(report));
  } else if (report.has_trace() || report.has_step_answer()) {
    // Not worth keeping for a coordinator that is away.
    meetings_.push_back(std::move(report));
  } else {
    outbox_.Add(std::move(report));
  }
  changed_.notify_all();
}

void WorkerSet::ReportExit(Worker& worker, const WorkerOutcome& outcome) {
  const internal::WorkerId& id = worker.held.id();
  WriteLog(
      LogLevel::kInfo, ContextOf(id, options_.name),
      fmt::format("Rank {} of {} ended as {}. {}", id.rank(), id.job_id(),
                  WorkerOutcome::Kind_Name(outcome.kind()), outcome.message()));
  WorkerReport report;
  *report.mutable_id() = id;
  *report.mutable_exited() = outcome;
  worker.exit_sequence = outbox_.Add(std::move(report));
  changed_.notify_all();
}

}  // namespace lockstep
