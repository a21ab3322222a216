// Which kernel runs each kind of grouped matmul.
#pragma once

#include <set>
#include <span>

#include "kernels/cuda/trial_bench.h"
#include "worker/backend.h"

namespace lockstep {

// Has the device use a kernel that is right for each of a job's ops: the one
// that `preparation` holds for its kind, if any. Otherwise rank 0 picks one, by
// timing the kind's first op. A Tensor Core kernel that is wrong for one op is
// used for none.
// Errors: FAILED_PRECONDITION if the plain kernel is needed, and is wrong too.
absl::Status ChooseGroupedKernels(std::span<const cuda::GroupedOp> ops,
                                  const v1::JobSpec& spec,
                                  cuda::CudaDevice& device,
                                  Preparation& preparation);

// For a task that has no dry run. While it lives, the device checks each kind
// when it first meets it, on mma.sync and failing that on the plain kernel. The
// Hopper matmul is left out, since such a task cannot start again after a fault
// or a hang. As with CheckedMatMuls, nothing may be captured meanwhile.
// Ownership: borrows the device.
class CheckedGroupedMatMuls {
 public:
  // `warn` hears if mma.sync is left out.
  CheckedGroupedMatMuls(cuda::CudaDevice& device,
                        std::function<void(const std::string&)> warn);
  ~CheckedGroupedMatMuls() { device_.grouped().BeforeEachRun(nullptr); }

 private:
  absl::Status CheckIfNew(const cuda::GroupedOp& op);

  cuda::CudaDevice& device_;
  std::function<void(const std::string&)> warn_;
  cuda::GroupedKernel best_ = cuda::GroupedKernel::kMma;
  // Each kind, with the kernel and the side of its tiles.
  std::set<std::tuple<std::string, cuda::GroupedKernel, int>> checked_;
};

}  // namespace lockstep
