#include "server/agent/nvml.h"

#include <dlfcn.h>

#include <array>

namespace lockstep {
namespace {

// NVML's C interface, as far as we use it. The tests' stand-in is built on
// NVIDIA's own header, which holds these to it.
using NvmlHandle = void*;
constexpr int kNvmlSuccess = 0;
constexpr int kNvmlDriverNotLoaded = 9;
constexpr int kNvmlFunctionNotFound = 13;
constexpr int kNvmlVersionMismatch = 18;
constexpr unsigned kNvmlTextBytes = 96;
struct NvmlMemory {
  uint64_t total, free, used;
};
struct NvmlPci {
  std::array<char, 16> legacy_bus_id;
  unsigned domain, bus, device, device_id, subsystem_id;
  std::array<char, 32> bus_id;
};

class NvmlLibrary {
 public:
  explicit NvmlLibrary(void* library) : library_(library) {}

  template <typename... Args>
  int Call(const char* name, Args... args) const {
    const auto function =
        reinterpret_cast<int (*)(Args...)>(dlsym(library_, name));
    return function != nullptr ? function(args...) : kNvmlFunctionNotFound;
  }

  template <typename... Args>
  absl::Status Check(const char* name, Args... args) const {
    return StatusOf(name, Call(name, args...));
  }

  template <typename... Args>
  absl::StatusOr<std::string> Text(const char* name, Args... args) const {
    std::array<char, kNvmlTextBytes + 1> text{};
    RETURN_IF_ERROR(Check(name, args..., text.data(), kNvmlTextBytes));
    return text.data();
  }

  absl::Status StatusOf(const char* name, int code) const {
    if (code == kNvmlSuccess) return absl::OkStatus();
    const auto describe = reinterpret_cast<const char* (*)(int)>(
        dlsym(library_, "nvmlErrorString"));
    return FailedPrecondition("{} failed ({})", name,
                              describe != nullptr ? describe(code) : "unknown");
  }

 private:
  void* library_;
};

absl::Status Describe(const NvmlLibrary& nvml, unsigned index, NvmlGpu& gpu) {
  NvmlHandle handle = nullptr;
  RETURN_IF_ERROR(nvml.Check("nvmlDeviceGetHandleByIndex_v2", index, &handle));
  ASSIGN_OR_RETURN(gpu.uuid, nvml.Text("nvmlDeviceGetUUID", handle));
  ASSIGN_OR_RETURN(gpu.model, nvml.Text("nvmlDeviceGetName", handle));
  NvmlPci pci{};
  if (nvml.Call("nvmlDeviceGetPciInfo_v3", handle, &pci) == kNvmlSuccess) {
    gpu.pci_address =
        fmt::format("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device);
  }
  // GPUs from before MIG answer that they do not support the question.
  unsigned mig = 0;
  unsigned pending = 0;
  gpu.mig_enabled = nvml.Call("nvmlDeviceGetMigMode", handle, &mig, &pending) ==
                        kNvmlSuccess &&
                    mig != 0;
  if (gpu.mig_enabled) return absl::OkStatus();
  int major = 0;
  int minor = 0;
  RETURN_IF_ERROR(
      nvml.Check("nvmlDeviceGetCudaComputeCapability", handle, &major, &minor));
  gpu.compute_capability = 10 * major + minor;
  NvmlMemory memory{};
  RETURN_IF_ERROR(nvml.Check("nvmlDeviceGetMemoryInfo", handle, &memory));
  gpu.memory_bytes = static_cast<int64_t>(memory.total);
  return absl::OkStatus();
}

absl::StatusOr<NvmlMachine> DescribeMachine(const NvmlLibrary& nvml) {
  NvmlMachine machine;
  ASSIGN_OR_RETURN(machine.driver_version,
                   nvml.Text("nvmlSystemGetDriverVersion"));
  RETURN_IF_ERROR(
      nvml.Check("nvmlSystemGetCudaDriverVersion", &machine.cuda_version));
  unsigned count = 0;
  RETURN_IF_ERROR(nvml.Check("nvmlDeviceGetCount_v2", &count));
  for (unsigned index = 0; index < count; ++index) {
    NvmlGpu& gpu = machine.gpus.emplace_back();
    gpu.status = Describe(nvml, index, gpu);
  }
  return machine;
}

}  // namespace

absl::StatusOr<NvmlMachine> QueryNvml() {
  // Never unloaded, since NVML's own threads may outlive nvmlShutdown.
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  const NvmlLibrary nvml(library);
  const int started =
      library != nullptr ? nvml.Call("nvmlInit_v2") : kNvmlDriverNotLoaded;
  if (started == kNvmlDriverNotLoaded) {
    return FailedPrecondition(
        "No NVIDIA driver is loaded. Install one, or give the container its "
        "GPUs; `nvidia-smi` should then list them.");
  }
  if (started == kNvmlVersionMismatch) {
    return FailedPrecondition(
        "The NVIDIA driver and its libraries are of different versions, as "
        "happens after an upgrade. Reboot the machine.");
  }
  absl::StatusOr<NvmlMachine> machine =
      started == kNvmlSuccess ? DescribeMachine(nvml)
                              : nvml.StatusOf("nvmlInit_v2", started);
  if (started == kNvmlSuccess) nvml.Call("nvmlShutdown");
  if (machine.ok()) return machine;
  return FailedPrecondition("{}. See what `nvidia-smi` says.",
                            MessageOf(machine.status()));
}

}  // namespace lockstep
