// lockstep-worker: one process, one task, one device. `lockstep` starts it.
#include <unistd.h>

#include <csignal>
#include <mutex>
#include <thread>

#include "base/buckets.h"
#include "base/file.h"
#include "base/logging.h"
#include "base/signals.h"
#include "proto/message_io.h"
#include "proto/worker_probe.h"
#include "store/lease.h"
#include "store/s3_buckets.h"
#include "worker/attempt.h"
#include "worker/gpu_readiness.h"
#include "worker/inference/inference.h"
#include "worker/outcome.h"
#include "worker/self_test.h"
#include "worker/storage/export_command.h"

namespace lockstep {
namespace {

using internal::WorkerTask;

// The control socket closes when the parent dies, however it dies.
void ExitWithParent(bool cleans_up) {
  std::thread([cleans_up] {
    ReadUpTo(kWorkerControlFd, 1, "").IgnoreError();
    if (cleans_up) {
      kill(getpid(), SIGTERM);
      std::this_thread::sleep_for(std::chrono::minutes(1));
    }
    _exit(1);
  }).detach();
}

int Perform(const WorkerTask& task) {
  const auto report = [&](const absl::Status& status) {
    ReleaseAllLeases();
    return ReportOutcome(OutcomeOf(WithKeptBucketError(status)),
                         task.has_train());
  };
  if (task.has_self_test())
    return report(RunSelfTest(task.self_test().only(),
                              [&] { return OpenBackend(task); }));
  if (task.has_export_model())
    return report(ExportCheckpoint(task.export_model()));
  const auto backend = OpenBackend(task);
  if (absl::IsUnavailable(backend.status()))
    return ReportOutcome(WaitForGpu(task, backend.status()),
                         /*log_failure=*/false);
  if (!backend.ok()) return report(backend.status());
  if (task.has_train()) RunAttemptAndExit(task.train(), **backend);
  Device& device = (*backend)->device();
  return report(task.has_eval() ? Evaluate(task.eval(), device)
                                : Sample(task.sample(), device));
}

// It ends the process when it gives up, so that no file that it could not see
// is taken for one that is not there.
S3Patience PatienceFor(const WorkerTask& task) {
  // The other ranks wait for 30 minutes in a collective.
  return {.limit = task.has_train() ? absl::Minutes(20) : absl::Minutes(2),
          .on_exhausted = [logs = task.has_train()](const absl::Status& error) {
            static std::once_flag reported;
            std::call_once(reported, [&] {
              _exit(ReportOutcome(OutcomeOf(error), logs));
            });
          }};
}

int Main(const std::vector<std::string>& arguments) {
  if (arguments.size() == 3 && arguments[1] == kProbeFlag)
    return ProbeGpu(arguments[2]);
  WorkerTask task;
  if (!ReceiveMessage(kWorkerControlFd, task)) {
    fmt::print(stderr,
               "lockstep-worker is started by `lockstep`, and not by hand. See "
               "`lockstep --help`.\n");
    return 2;
  }
  // An export removes what it has written before it stops.
  if (task.has_export_model()) BlockStopSignals();
  ExitWithParent(/*cleans_up=*/task.has_export_model());
  std::signal(SIGPIPE, SIG_IGN);
  SetUpLogging("worker", LogLevel::kInfo);
  EnableBuckets(PatienceFor(task));
  return Perform(task);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) { return lockstep::Main({argv, argv + argc}); }
