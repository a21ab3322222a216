#include "worker/cuda/fp8_outputs.h"

#include <climits>

#include "kernels/selftest/fp8_scenarios.h"
#include "plan/workload.h"
#include "worker/cuda/kernel_trial.h"
#include "worker/engine/layers/layer_kinds.h"

namespace lockstep {
namespace {

// On one multiprocessor, so that a block takes a second piece of work.
absl::Status CheckFp8Outputs(const Architecture& model,
                             cuda::CudaDevice& device) {
  constexpr int64_t kTokens = 3 * kFp8Multiple;
  const int reserved = device.collective_multiprocessors();
  device.SetCollectiveMultiprocessors(INT_MAX);
  const auto crowded = [](const Scenario& scenario) -> Scenario {
    return [scenario](Workbench& bench) {
      bench.ExpectCollectives();
      scenario(bench);
    };
  };
  std::vector<Scenario> scenarios = {
      crowded(NormsInFp8(NormKindOf(model.final_norm), kTokens, model.width))};
  for (const int64_t head_size : model.HeadSizes()) {
    if (device.attention().WritesFp8() && head_size % 8 == 0)
      scenarios.push_back(
          crowded(AttentionInFp8(kTokens, /*heads=*/2, head_size)));
  }
  absl::Status status = CheckScenarios(scenarios, {&device});
  device.SetCollectiveMultiprocessors(reserved);
  return status;
}

}  // namespace

absl::Status AllowSoundFp8Outputs(const v1::ResolvedJob& job,
                                  cuda::CudaDevice& device,
                                  Preparation& preparation) {
  const Workload work = WorkloadOf(job.spec());
  if (!work.fp8 || !work.fuses) return absl::OkStatus();
  KernelTrial trial(
      device, preparation,
      {.name = "fp8 outputs", .title = "Writing FP8 from norms and attention"});
  if (!trial.WasLeftOut()) {
    const absl::Status status = trial.Run(KernelTrial::kSelfTestSeconds, [&] {
      return CheckFp8Outputs(Architecture::Of(job.shape()), device);
    });
    RETURN_IF_ERROR(device.health().status());
    if (!status.ok()) {
      preparation.notify(fmt::format(
          "The FP8 that norms and attention write failed its self-test, so the "
          "job converts their results in passes of their own. {}.",
          MessageOf(status)));
    }
  }
  device.FuseFp8Outputs(!trial.WasLeftOut());
  return absl::OkStatus();
}

}  // namespace lockstep
