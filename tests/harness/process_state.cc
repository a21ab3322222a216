#include "tests/harness/process_state.h"

#include <pthread.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "base/environment.h"

namespace lockstep::harness {
namespace {

ProcessState StateFromEnvironment() {
  ProcessState state{.machine = ReadFakeMachine()};
  state.gpus = state.machine.VisibleGpus();
  const std::string seed = Variable({"LOCKSTEP_HARNESS_SEED"});
  if (!seed.empty()) {
    state.random = Random(std::strtoull(seed.c_str(), nullptr, 10));
  }
  state.system_not_ready =
      access(Variable({"LOCKSTEP_HARNESS_NOT_READY"}).c_str(), F_OK) == 0;
  state.eager_loading = Variable({"CUDA_MODULE_LOADING"}) == "EAGER";
  state.supports_bias_epilogue =
      Variable({"LOCKSTEP_HARNESS_NO_BIAS_EPILOGUE"}).empty();
  const std::string fastest = Variable({"LOCKSTEP_HARNESS_FASTEST_ALGORITHM"});
  if (!fastest.empty()) state.fastest_algorithm = std::atoi(fastest.c_str());
  const std::string faulty = Variable({"LOCKSTEP_HARNESS_SHORT_ALGORITHM"});
  if (!faulty.empty()) state.short_algorithm = std::atoi(faulty.c_str());
  state.cublas_version =
      std::atoi(Variable({"LOCKSTEP_HARNESS_CUBLAS_VERSION"}).c_str());
  const std::string wgmma = Variable({"LOCKSTEP_HARNESS_WGMMA"});
  if (wgmma == "wrong") state.wgmma = WgmmaBehaviour::kWrong;
  if (wgmma == "faults") state.wgmma = WgmmaBehaviour::kFaults;
  if (wgmma == "hangs") state.wgmma = WgmmaBehaviour::kHangs;
  if (wgmma == "slow") state.wgmma = WgmmaBehaviour::kSlow;
  return state;
}

}  // namespace

std::mutex& StateMutex() {
  static std::mutex mutex;
  return mutex;
}

ProcessState& State() {
  // Never destroyed, as are the other tables: static objects may call in.
  static ProcessState* state = [] {
    pthread_atfork(nullptr, nullptr,
                   [] { State().forked_after_start = State().started; });
    return new ProcessState(StateFromEnvironment());
  }();
  return *state;
}

void ResetState() {
  State() = StateFromEnvironment();
  this_thread = {};
}

void PauseUnlocked() {
  StateMutex().unlock();
  usleep(100);
  StateMutex().lock();
}

std::string Printed(const char* format, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof(text), format, arguments);
  va_end(arguments);
  return text;
}

void Explain(const std::string& text) {
  State().error_text = text;
  std::fprintf(stderr, "harness: %s\n", text.c_str());
}

void Fault(cudaError_t error, const std::string& reason) {
  if (State().sticky_error != cudaSuccess) return;
  State().sticky_error = error;
  Explain(reason);
}

cudaError_t CheckUsable() {
  ProcessState& state = State();
  if (state.forked_after_start) {
    return Refuse(cudaErrorInitializationError,
                  "this process was forked after CUDA had started");
  }
  if (state.machine.DriverCudaVersion() / 1000 < CUDART_VERSION / 1000) {
    return cudaErrorInsufficientDriver;
  }
  if (state.system_not_ready) return cudaErrorSystemNotReady;
  if (state.gpus.empty()) return cudaErrorNoDevice;
  state.started = true;
  return state.sticky_error;
}

}  // namespace lockstep::harness
