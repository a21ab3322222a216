// libnvidia-ml.so.1 for the fake machine. It exports only the versioned names,
// so looking up an old one fails.

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include <cstdio>
#include <cstring>
#include <mutex>
#include <string>

#include "tests/harness/fake_machine.h"

namespace lockstep::harness {
namespace {

std::mutex nvml_mutex;
int nvml_users = 0;
FakeMachine nvml_machine;

template <typename Body>
nvmlReturn_t NvmlCall(bool arguments_valid, Body body) {
  const std::lock_guard lock(nvml_mutex);
  if (nvml_users == 0) return NVML_ERROR_UNINITIALIZED;
  return arguments_valid ? body() : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlDevice_t HandleOf(FakeGpu& gpu) {
  return reinterpret_cast<nvmlDevice_t>(&gpu);
}

template <typename Body>
nvmlReturn_t NvmlCallOn(nvmlDevice_t device, bool arguments_valid, Body body) {
  return NvmlCall(arguments_valid, [&] {
    for (FakeGpu& gpu : nvml_machine.gpus) {
      if (HandleOf(gpu) != device) continue;
      return gpu.lost ? NVML_ERROR_GPU_IS_LOST : body(gpu);
    }
    return NVML_ERROR_INVALID_ARGUMENT;
  });
}

nvmlReturn_t CopyText(const std::string& text, char* buffer, unsigned length) {
  if (text.size() >= length) return NVML_ERROR_INSUFFICIENT_SIZE;
  std::memcpy(buffer, text.c_str(), text.size() + 1);
  return NVML_SUCCESS;
}

nvmlReturn_t GiveHandle(FakeGpu& gpu, nvmlDevice_t* device) {
  if (gpu.lost) return NVML_ERROR_GPU_IS_LOST;
  *device = HandleOf(gpu);
  return NVML_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

nvmlReturn_t nvmlInit_v2() {
  const std::lock_guard lock(nvml_mutex);
  if (nvml_users == 0) nvml_machine = ReadFakeMachine();
  if (nvml_machine.driver.empty()) return NVML_ERROR_DRIVER_NOT_LOADED;
  ++nvml_users;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown() {
  return NvmlCall(true, [] {
    --nvml_users;
    return NVML_SUCCESS;
  });
}

const char* nvmlErrorString(nvmlReturn_t result) {
  switch (result) {
    case NVML_SUCCESS:
      return "Success";
    case NVML_ERROR_UNINITIALIZED:
      return "Uninitialized";
    case NVML_ERROR_INVALID_ARGUMENT:
      return "Invalid Argument";
    case NVML_ERROR_NOT_SUPPORTED:
      return "Not Supported";
    case NVML_ERROR_NOT_FOUND:
      return "Not Found";
    case NVML_ERROR_INSUFFICIENT_SIZE:
      return "Insufficient Size";
    case NVML_ERROR_DRIVER_NOT_LOADED:
      return "Driver Not Loaded";
    case NVML_ERROR_GPU_IS_LOST:
      return "GPU is lost";
    default:
      return "Unknown Error";
  }
}

nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned length) {
  return NvmlCall(version != nullptr, [&] {
    return CopyText(nvml_machine.driver, version, length);
  });
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int* cudaDriverVersion) {
  return NvmlCall(cudaDriverVersion != nullptr, [&] {
    *cudaDriverVersion = nvml_machine.DriverCudaVersion();
    return NVML_SUCCESS;
  });
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int* cudaDriverVersion) {
  return nvmlSystemGetCudaDriverVersion_v2(cudaDriverVersion);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* deviceCount) {
  return NvmlCall(deviceCount != nullptr, [&] {
    *deviceCount = nvml_machine.gpus.size();
    return NVML_SUCCESS;
  });
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index,
                                           nvmlDevice_t* device) {
  return NvmlCall(device != nullptr, [&] {
    if (index >= nvml_machine.gpus.size()) return NVML_ERROR_INVALID_ARGUMENT;
    return GiveHandle(nvml_machine.gpus[index], device);
  });
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* device) {
  return NvmlCall(uuid != nullptr && device != nullptr, [&] {
    for (FakeGpu& gpu : nvml_machine.gpus) {
      if (gpu.uuid == uuid) return GiveHandle(gpu, device);
    }
    return NVML_ERROR_NOT_FOUND;
  });
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid,
                               unsigned length) {
  return NvmlCallOn(device, uuid != nullptr, [&](const FakeGpu& gpu) {
    return CopyText(gpu.uuid, uuid, length);
  });
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char* name,
                               unsigned length) {
  return NvmlCallOn(device, name != nullptr, [&](const FakeGpu&) {
    return CopyText(nvml_machine.model, name, length);
  });
}

// A function in its own right: the _v2 one takes another structure.
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device,
                                     nvmlMemory_t* memory) {
  return NvmlCallOn(device, memory != nullptr, [&](const FakeGpu&) {
    *memory = {.total = nvml_machine.memory_bytes,
               .free = nvml_machine.memory_bytes};
    return NVML_SUCCESS;
  });
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int* major,
                                                int* minor) {
  return NvmlCallOn(device, major != nullptr && minor != nullptr,
                    [&](const FakeGpu&) {
                      *major = nvml_machine.major;
                      *minor = nvml_machine.minor;
                      return NVML_SUCCESS;
                    });
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t* pci) {
  return NvmlCallOn(device, pci != nullptr, [&](const FakeGpu& gpu) {
    *pci = {.bus = static_cast<uint8_t>(gpu.pci_bus),
            .pciDeviceId = 0x233010DE};
    std::snprintf(pci->busId, sizeof(pci->busId), NVML_DEVICE_PCI_BUS_ID_FMT, 0,
                  pci->bus, 0);
    std::snprintf(pci->busIdLegacy, sizeof(pci->busIdLegacy),
                  NVML_DEVICE_PCI_BUS_ID_LEGACY_FMT, 0, pci->bus, 0);
    return NVML_SUCCESS;
  });
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned* currentMode,
                                  unsigned* pendingMode) {
  return NvmlCallOn(device, currentMode != nullptr && pendingMode != nullptr,
                    [&](const FakeGpu& gpu) {
                      if (!gpu.mig && !nvml_machine.IsDatacenterGpu())
                        return NVML_ERROR_NOT_SUPPORTED;
                      *currentMode = *pendingMode =
                          gpu.mig ? NVML_DEVICE_MIG_ENABLE
                                  : NVML_DEVICE_MIG_DISABLE;
                      return NVML_SUCCESS;
                    });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace lockstep::harness
