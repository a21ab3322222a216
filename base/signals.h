// SIGINT, SIGTERM and SIGHUP as requests to stop. They stay blocked in every
// thread and are collected on purpose, so there are no handlers and no
// interrupted calls.
#pragma once

#include <csignal>
#include <functional>
#include <thread>

namespace lockstep {

// Without SIGHUP if that is ignored, as under nohup.
sigset_t StopSignals();

// Call before starting any thread. Also ignores SIGPIPE, so that a closed peer
// is an error and not the end of the process.
void BlockStopSignals();

// Whether a stop signal has arrived that no listener took.
bool StopSignalPending();

// Calls `on_signal` on its own thread with 1 for the first stop signal, 2 for
// the second and so on, until it is destroyed. Signals that come together count
// as one, and a hang-up never counts as a second.
class StopSignalListener {
 public:
  explicit StopSignalListener(std::function<void(int count)> on_signal);
  ~StopSignalListener();

 private:
  std::jthread thread_;
};

}  // namespace lockstep
