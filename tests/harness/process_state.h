// What the stand-ins share in one process, and how they report errors.
// Threading: everything inside the harness needs StateMutex() held.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/random.h"
#include "tests/harness/fake_machine.h"
#include "tests/harness/harness.h"

// Returns a status other than success, which is 0 in all of NVIDIA's libraries.
#define HARNESS_TRY(expression)                                     \
  do {                                                              \
    if (const auto failure = (expression); failure) return failure; \
  } while (false)

namespace lockstep::harness {

// In every byte, this makes a NaN of every floating-point type.
constexpr int kPoison = 0xFF;

enum class WgmmaBehaviour { kSound, kWrong, kFaults, kHangs, kSlow };

struct ProcessState {
  FakeMachine machine;
  std::vector<FakeGpu> gpus;  // By CUDA ordinal.
  Random random{1};
  bool started = false;
  bool forked_after_start = false;
  bool system_not_ready = false;
  bool eager_loading = false;
  bool supports_bias_epilogue = true;
  bool counting_traffic = false;
  int edge_blocks = 0;
  WgmmaBehaviour wgmma = WgmmaBehaviour::kSound;
  bool hung = false;           // A kernel has begun that never ends.
  int64_t microseconds = 0;    // What timed events read.
  int fastest_algorithm = -1;  // Of cuBLASLt's three; -1 if it has only one.
  int short_algorithm = -1;
  size_t cublas_version = 0;  // 0 for the header's.
  Traffic traffic;
  CallCounts calls;
  cudaError_t sticky_error = cudaSuccess;
  std::string error_text;
  // The dynamic shared memory allowed to each loaded (device, kernel).
  std::map<std::pair<int, const void*>, int> kernel_shared_bytes;
  // Each queued collective that needs a peer holds a copy of this.
  std::shared_ptr<int> collective_token = std::make_shared<int>();
};

struct ThreadState {
  const char* call = "";
  int device = 0;
  cudaError_t last_error = cudaSuccess;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  bool in_host_function = false;
};

std::mutex& StateMutex();
ProcessState& State();
inline thread_local ThreadState this_thread;

void ResetState();

// Lets other threads call in for a moment.
void PauseUnlocked();

[[gnu::format(printf, 1, 2)]] std::string Printed(const char* format, ...);

// Prints `text` and keeps it for LastErrorText().
void Explain(const std::string& text);

// Explains why the current call fails with `status`.
template <typename Status>
Status Refuse(Status status, const std::string& reason) {
  Explain(std::string(this_thread.call) + ": " + reason);
  return status;
}

// Records a failure on the device, which every later call then returns.
void Fault(cudaError_t error, const std::string& reason);

// Whether this process has a driver and a GPU, and has not faulted.
cudaError_t CheckUsable();

// Runs the body of a runtime function under the lock and notes its error.
template <typename Body>
cudaError_t RuntimeCall(Body body, const char* name = __builtin_FUNCTION()) {
  this_thread.call = name;
  if (this_thread.in_host_function) {  // Which runs with the lock held.
    return Refuse(cudaErrorNotPermitted, "called from a host function");
  }
  const std::lock_guard lock(StateMutex());
  cudaError_t error = CheckUsable();
  if (error == cudaSuccess) error = body();
  if (error != cudaSuccess && error != cudaErrorNotReady) {
    this_thread.last_error = error;
  }
  return error;
}

}  // namespace lockstep::harness
