#include "worker/cuda/dropout_trial.h"

#include "kernels/selftest/dropout_scenarios.h"
#include "plan/workload.h"
#include "worker/cuda/kernel_trial.h"

namespace lockstep {

absl::Status TryDropoutOnTensorCores(const v1::ResolvedJob& job,
                                     cuda::CudaDevice& device,
                                     Preparation& preparation) {
  const v1::ModelSpec::Lora& lora = job.spec().model().lora();
  const DType compute = ComputeType(job.spec().training().precision());
  if (lora.dropout() == 0 || compute == DType::kF32) return absl::OkStatus();
  KernelTrial trial(
      device, preparation,
      {.name = "dropout mma", .title = "LoRA's dropout on Tensor Cores"});
  if (!trial.WasLeftOut()) {
    device.UseTensorCoresForDropout(true);
    // Experts' fused gate and up have a rank of their own, so a rank that the
    // Tensor Cores take is always tried.
    const absl::Status status = trial.Run(KernelTrial::kSelfTestSeconds, [&] {
      return CheckScenarios(DropoutSelfTest(compute, RoundUp(lora.rank(), 4)),
                            {&device});
    });
    RETURN_IF_ERROR(device.health().status());
    if (!status.ok()) {
      preparation.notify(
          fmt::format("LoRA's dropout failed its self-test on Tensor Cores, so "
                      "the job runs it on slower kernels. {}.",
                      MessageOf(status)));
    }
  }
  device.UseTensorCoresForDropout(!trial.WasLeftOut());
  return absl::OkStatus();
}

}  // namespace lockstep
