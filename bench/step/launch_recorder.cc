#include "bench/step/launch_recorder.h"

#include <cuda_runtime_api.h>

#include <map>
#include <utility>

namespace lockstep {
namespace {

// Kernels register themselves before main.
std::map<const void*, std::string>& KernelNames() {
  static std::map<const void*, std::string> names;
  return names;
}

std::vector<RecordedLaunch> recorded_launches;

cudaError_t RecordLaunch(RecordedLaunch launch) {
  recorded_launches.push_back(std::move(launch));
  return cudaSuccess;
}

}  // namespace

std::vector<RecordedLaunch> TakeLaunches() {
  return std::exchange(recorded_launches, {});
}

}  // namespace lockstep

// The names are NVIDIA's. The rest of the runtime is the real one.
// NOLINTBEGIN(readability-*,bugprone-reserved-identifier)
extern "C" {

void __wrap___cudaRegisterFunction(void**, const char* stub, char*,
                                   const char* name) {
  lockstep::KernelNames()[stub] = name;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config,
                                       const void* stub, void**) {
  const auto count = [](dim3 size) {
    return int64_t{size.x} * size.y * size.z;
  };
  return lockstep::RecordLaunch(
      {lockstep::KernelNames().at(stub), count(config->gridDim),
       static_cast<int>(count(config->blockDim)), config->dynamicSmemBytes});
}

// Only cuTensorMapEncodeTiled is looked up.
cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char*,
                                                    void** function) {
  *function = reinterpret_cast<void*>(+[] { return 0; });
  return cudaSuccess;
}

cudaError_t __wrap_cudaFuncSetAttribute() { return cudaSuccess; }
cudaError_t __wrap_cudaMemsetAsync() { return lockstep::RecordLaunch({}); }
cudaError_t __wrap_cudaMemset2DAsync() { return lockstep::RecordLaunch({}); }
}
// NOLINTEND(readability-*,bugprone-reserved-identifier)
