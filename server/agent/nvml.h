// NVIDIA's management library, loaded at run time so that `lockstep` builds and
// starts on machines without it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/status.h"

namespace lockstep {

struct NvmlGpu {
  // If it is not OK, the rest may be unset.
  absl::Status status;
  std::string uuid;
  std::string model;
  // As sysfs spells it: "0000:3b:00.0".
  std::string pci_address;
  int64_t memory_bytes = 0;
  int compute_capability = 0;  // 90 for 9.0.
  bool mig_enabled = false;
};

struct NvmlMachine {
  std::string driver_version;
  int cuda_version = 0;  // The newest that the driver runs: 13000 for 13.0.
  // All of them, whatever CUDA_VISIBLE_DEVICES says, in NVML's order.
  std::vector<NvmlGpu> gpus;
};

absl::StatusOr<NvmlMachine> QueryNvml();

}  // namespace lockstep
