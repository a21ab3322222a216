#pragma once

#include <functional>
#include <string>

#include "kernels/cuda/cuda_device.h"
#include "worker/backend.h"

namespace lockstep {

// Runs a kernel that the job has a fallback for, so that being wrong, faulting,
// hanging or crashing costs no more than a restart without it.
// Ownership: borrows the device and the preparation.
class KernelTrial {
 public:
  // Patience enough for scenarios that take milliseconds.
  static constexpr double kSelfTestSeconds = 30;

  struct Kernel {
    std::string name;   // As the kernel choices spell it.
    std::string title;  // "The hopper attention engine".
    // The choice that is void once the kernel has faulted, if any.
    std::string choice_key;
    // Only if the job insists on the kernel: its error, given the reason.
    std::function<absl::Status(const std::string& why)> refusal;
  };

  KernelTrial(cuda::CudaDevice& device, Preparation& preparation, Kernel kernel)
      : device_(device),
        preparation_(preparation),
        kernel_(std::move(kernel)) {}

  // Under it, the choices say why a kernel is left out. Output folders store
  // it.
  static std::string UnusableKey(const std::string& name) {
    return "unusable " + name;
  }

  bool WasLeftOut() const {
    return preparation_.choices.contains(UnusableKey(kernel_.name));
  }

  // For rank 0, before a first Run, since a kernel can also crash the process.
  absl::Status LeaveOutUntilProven();

  // Notes in the choices whether `work` succeeded. If it faults, or the host
  // waits for the GPU for longer than `timeout_seconds`, the attempt ends.
  absl::Status Run(double timeout_seconds,
                   const std::function<absl::Status()>& work);

 private:
  void EndAttempt(const std::string& why);

  cuda::CudaDevice& device_;
  Preparation& preparation_;
  const Kernel kernel_;
};

}  // namespace lockstep
