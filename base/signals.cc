#include "base/signals.h"

#include <pthread.h>

#include "base/stopwatch.h"

namespace lockstep {

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  struct sigaction hang_up {};
  sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);
  return signals;
}

void BlockStopSignals() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
}

bool StopSignalPending() {
  sigset_t pending;
  sigpending(&pending);
  const sigset_t signals = StopSignals();
  sigandset(&pending, &pending, &signals);
  return sigisemptyset(&pending) == 0;
}

StopSignalListener::StopSignalListener(std::function<void(int)> on_signal)
    : thread_([notify = std::move(on_signal)](const std::stop_token& stop) {
        const sigset_t signals = StopSignals();
        Stopwatch since_last;
        for (int count = 0;;) {
          int number = 0;
          sigwait(&signals, &number);
          if (stop.stop_requested()) return;
          // `timeout` and others signal a process and then its whole group.
          if (count > 0 && (number == SIGHUP || since_last.Seconds() < 0.5))
            continue;
          since_last.Lap();
          notify(++count);
        }
      }) {}

StopSignalListener::~StopSignalListener() {
  thread_.request_stop();
  pthread_kill(thread_.native_handle(), SIGINT);
}

}  // namespace lockstep
