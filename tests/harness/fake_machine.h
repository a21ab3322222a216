// The machine that the runtime and NVML both describe: see harness.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::harness {

struct FakeGpu {
  std::array<uint8_t, 16> uuid_bytes{};
  std::string uuid;  // "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx"
  int pci_bus = 0;
  bool lost = false;
  bool mig = false;
};

struct FakeMachine {
  std::string model = "NVIDIA H100 80GB HBM3";
  int major = 9;
  int minor = 0;
  size_t memory_bytes = size_t{80} << 30;
  int sm_count = 4;
  std::string driver = "580.65.06";  // Empty if there is none.
  std::string host;
  std::vector<FakeGpu> gpus;  // In PCI order.

  // The newest CUDA that the driver runs, as 1000 * major + 10 * minor, or 0.
  int DriverCudaVersion() const;
  // Whether it is of the kind with MIG and 2,048 threads an SM.
  bool IsDatacenterGpu() const { return MaxSharedBytes() > 99 << 10; }
  // The most shared memory that a block can opt in to.
  int MaxSharedBytes() const;
  // The GPUs that CUDA shows this process, by ordinal.
  std::vector<FakeGpu> VisibleGpus() const;
};

// Parses LOCKSTEP_HARNESS_MACHINE. A mistake in it ends the process.
FakeMachine ReadFakeMachine();

}  // namespace lockstep::harness
