// Speaks a worker's side of the protocol, and trains nothing. Rank 1 of a job
// that is named "crashes" dies in its first attempt.
#include <unistd.h>

#include <csignal>

#include "base/signals.h"
#include "lockstep/internal/worker_report.pb.h"
#include "proto/message_io.h"

namespace lockstep {
namespace {

using internal::WorkerOutcome;
using internal::WorkerReport;

bool Send(const WorkerReport& report) {
  return SendMessage(kWorkerLinkFd, report).ok();
}

bool MeetRankZero(int rank) {
  WorkerReport report;
  if (rank == 0) {
    report.mutable_put()->set_key("here");
    return Send(report);
  }
  report.set_get("here");
  internal::SharedValue answer;
  return Send(report) && ReceiveMessage(kWorkerLinkFd, answer);
}

WorkerOutcome::Kind Pretend(const internal::TrainTask& task) {
  if (!MeetRankZero(task.id().rank())) return WorkerOutcome::LOST_PEERS;
  const bool crashes = task.job().spec().name() == "crashes" &&
                       task.id().rank() == 1 && task.id().attempt() == 1;
  // That attempt must not finish, whichever rank is the quicker.
  const bool endless =
      task.job().spec().name() == "crashes" && task.id().attempt() == 1;
  for (int step = 1; endless || step <= task.job().spec().training().steps();
       ++step) {
    if (StopSignalPending()) return WorkerOutcome::STOPPED;
    if (crashes && step == 3) raise(SIGKILL);
    WorkerReport beat;
    beat.mutable_progress()->set_phase(internal::Progress::STEPPING);
    beat.mutable_progress()->set_beats(step);
    beat.mutable_progress()->set_batches(step);
    WorkerReport taken;
    taken.mutable_step()->set_step(step);
    if (!Send(beat) || !Send(taken)) return WorkerOutcome::LOST_PEERS;
    fmt::print(stderr, "Step {}\n", step);
    usleep(5000);
  }
  return WorkerOutcome::COMPLETED;
}

}  // namespace
}  // namespace lockstep

int main() {
  lockstep::internal::WorkerTask task;
  if (!lockstep::ReceiveMessage(lockstep::kWorkerControlFd, task)) return 2;
  lockstep::internal::WorkerOutcome outcome;
  outcome.set_kind(lockstep::Pretend(task.train()));
  return lockstep::SendMessage(lockstep::kWorkerControlFd, outcome).ok() ? 0
                                                                         : 1;
}
