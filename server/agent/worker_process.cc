#include "server/agent/worker_process.h"

#include <unistd.h>

#include <array>
#include <csignal>

#include "base/text.h"
#include "proto/message_io.h"
#include "proto/worker_task.h"
#include "server/agent/gpus.h"

namespace lockstep {
namespace {

using internal::WorkerOutcome;

void ReadLines(int fd, const std::function<void(const std::string&)>& on_line) {
  constexpr size_t kMaxLineBytes = 4096;
  std::array<char, kMaxLineBytes> buffer{};
  std::string line;
  for (ssize_t count = 0;
       (count = read(fd, buffer.data(), buffer.size())) > 0;) {
    for (const char byte : std::string_view(buffer.data(), count)) {
      if (byte != '\n') line += byte;
      if (byte == '\n' || line.size() == kMaxLineBytes)
        on_line(RepairUtf8(std::exchange(line, {})));
    }
  }
  if (!line.empty()) on_line(RepairUtf8(line));
}

}  // namespace

absl::StatusOr<std::unique_ptr<WorkerProcess>> WorkerProcess::Start(
    const internal::WorkerTask& task) {
  std::unique_ptr<WorkerProcess> worker(new WorkerProcess);
  ASSIGN_OR_RETURN(SocketPair control, SocketPair::Create());
  SocketPair output;
  Subprocess::Options options{
      .arguments = {WorkerExecutable(GpusOf(task))},
      .descriptors = {{kWorkerControlFd, control.theirs.get()}},
      .environment = WorkerEnvironment(GpusOf(task)),
      .supervised = task.has_train()};
  if (task.has_train()) {
    ASSIGN_OR_RETURN(output, SocketPair::Create());
    options.descriptors[STDOUT_FILENO] = options.descriptors[STDERR_FILENO] =
        output.theirs.get();
    // Only so that `ps` tells workers apart.
    options.arguments.push_back(task.train().id().job_id());
    options.arguments.push_back(
        fmt::format("rank={}", task.train().id().rank()));
  }
  ASSIGN_OR_RETURN(worker->process_, Subprocess::Start(std::move(options)));
  control.theirs = {};
  worker->control_ = std::move(control.ours);
  worker->output_ = std::move(output.ours);
  // If it has died already, Wait says how.
  SendMessage(worker->control_.get(), task).IgnoreError();
  return worker;
}

void WorkerProcess::Stop(std::chrono::seconds grace, WorkerOutcome::Kind kind) {
  const auto deadline = std::chrono::steady_clock::now() + grace;
  const std::lock_guard lock(mutex_);
  process_->Signal(SIGTERM);
  if (deadline_ && *deadline_ <= deadline) return;
  deadline_ = deadline;
  kind_if_killed_ = kind;
  deadline_moved_.notify_all();
  if (!killer_.joinable())
    killer_ = std::jthread(
        [this](const std::stop_token& stop) { KillAtDeadline(stop); });
}

void WorkerProcess::KillAtDeadline(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  for (auto seen = *deadline_; deadline_moved_.wait_until(
           lock, stop, seen, [&] { return deadline_ != seen; });) {
    seen = *deadline_;
  }
  killed_ = true;
  process_->Signal(SIGKILL);
}

WorkerOutcome WorkerProcess::Wait(
    const std::function<void(const std::string&)>& on_line) {
  if (output_.valid()) ReadLines(output_.get(), on_line);
  WorkerOutcome outcome;
  const bool explained = ReceiveMessage(control_.get(), outcome);
  const ExitStatus exit = process_->Wait();
  if (explained) return outcome;
  const std::lock_guard lock(mutex_);
  outcome.set_kind(killed_ ? kind_if_killed_ : WorkerOutcome::CRASHED);
  outcome.set_message(
      killed_
          ? "Killed before it could save, so the steps since the last "
            "checkpoint are lost."
          : exit.Describe() +
                (exit.signal == SIGKILL ? ", perhaps for want of memory" : ""));
  return outcome;
}

}  // namespace lockstep
