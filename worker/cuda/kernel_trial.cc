#include "worker/cuda/kernel_trial.h"

#include <condition_variable>
#include <thread>

#include "base/stopwatch.h"

namespace lockstep {
namespace {

// Until it is destroyed, it calls `on_hang` if the host waits too long for the
// GPU.
std::jthread WatchForHang(const cuda::Health& health, double timeout_seconds,
                          std::function<void()> on_hang) {
  return std::jthread([&health, timeout_seconds, on_hang = std::move(on_hang)](
                          const std::stop_token& stop) {
    // For a hang on the host. Loading cuDNN from a cold disk and compiling is
    // slow.
    constexpr double kHostSeconds = 120;
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    for (const Stopwatch total; !stop.stop_requested();
         never.wait_for(lock, stop, std::chrono::milliseconds(100),
                        [] { return false; })) {
      if (health.Waited() > std::chrono::duration<double>(timeout_seconds) ||
          total.Seconds() > kHostSeconds + 10 * timeout_seconds)
        return on_hang();
    }
  });
}

}  // namespace

absl::Status KernelTrial::LeaveOutUntilProven() {
  preparation_.choices[UnusableKey(kernel_.name)] =
      "the worker died in its trial";
  return preparation_.keep(preparation_.choices);
}

absl::Status KernelTrial::Run(double timeout_seconds,
                              const std::function<absl::Status()>& work) {
  absl::Status status;
  {
    const std::jthread watchdog =
        WatchForHang(device_.health(), timeout_seconds,
                     [&] { EndAttempt("it hung in its trial"); });
    status = work();
  }
  // A fault may first show as a refused launch, before the device is asked.
  if (!status.ok())
    device_.CreateStream(StreamRole::kTransfer)->Synchronize().IgnoreError();
  if (!device_.health().ok()) {
    EndAttempt(fmt::format("it faulted in its trial ({})",
                           MessageOf(device_.health().status())));
  } else if (status.ok()) {
    preparation_.choices.erase(UnusableKey(kernel_.name));
  } else {
    preparation_.choices[UnusableKey(kernel_.name)] = MessageOf(status);
  }
  return status;
}

// Only a new process can use the GPU again.
void KernelTrial::EndAttempt(const std::string& why) {
  using internal::WorkerOutcome;
  WorkerOutcome outcome;
  outcome.set_message(fmt::format("{} is left out: {}.", kernel_.title, why));
  preparation_.choices[UnusableKey(kernel_.name)] = why;
  preparation_.choices.erase(kernel_.choice_key);
  if (!preparation_.decides) {
    // It worked on rank 0's GPU, so this node is in doubt.
    outcome.set_kind(WorkerOutcome::FAULTED);
    outcome.set_message(
        fmt::format("{} works on rank 0, but here {}.", kernel_.title, why));
  } else if (kernel_.refusal) {
    outcome.set_kind(WorkerOutcome::FAILED);
    outcome.set_message(MessageOf(kernel_.refusal(why)));
  } else {
    // Such a restart is not counted, so the record must make it the last.
    outcome.set_kind(preparation_.keep(preparation_.choices).ok()
                         ? WorkerOutcome::INTERRUPTED
                         : WorkerOutcome::FAULTED);
    preparation_.notify(outcome.message() +
                        " The workers start again without it.");
  }
  preparation_.end_attempt(outcome);
}

}  // namespace lockstep
