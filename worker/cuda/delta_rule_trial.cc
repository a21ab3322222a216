#include "worker/cuda/delta_rule_trial.h"

#include "kernels/selftest/linear_attention_scenarios.h"
#include "worker/cuda/kernel_trial.h"

namespace lockstep {
namespace {

std::string DeltaRuleWarning(const absl::Status& failure) {
  return fmt::format(
      "The delta rule failed its self-test on Tensor Cores, so it runs on "
      "slower kernels. {}.",
      MessageOf(failure));
}

}  // namespace

absl::Status TryDeltaRuleOnTensorCores(
    const std::vector<GatedDeltaSpec>& layers, DType compute,
    cuda::CudaDevice& device, Preparation& preparation) {
  if (layers.empty() || compute != DType::kBF16) return absl::OkStatus();
  KernelTrial trial(
      device, preparation,
      {.name = "delta rule mma", .title = "The delta rule on Tensor Cores"});
  if (!trial.WasLeftOut()) {
    device.UseTensorCoresForDeltaRule(true);
    std::vector<Scenario> scenarios;
    scenarios.reserve(layers.size());
    for (const GatedDeltaSpec& layer : layers) {
      scenarios.push_back(
          DeltaRuleSelfTest(compute, layer.key_size, layer.value_size));
    }
    // Twice, to see that the bits repeat.
    const absl::Status status = trial.Run(KernelTrial::kSelfTestSeconds, [&] {
      return CheckScenarios(scenarios, {&device, &device});
    });
    RETURN_IF_ERROR(device.health().status());
    if (!status.ok()) preparation.notify(DeltaRuleWarning(status));
  }
  device.UseTensorCoresForDeltaRule(!trial.WasLeftOut());
  return absl::OkStatus();
}

void CheckDeltaRuleAtFirstUse(
    cuda::CudaDevice& device,
    const std::function<void(const std::string&)>& warn) {
  device.BeforeFirstDeltaRule([&device, warn](const DeltaRuleForward& op) {
    if (op.q.dtype != DType::kBF16) return;
    const absl::Status status = CheckScenarios(
        {DeltaRuleSelfTest(op.q.dtype, op.key_size, op.shape().value_size)},
        {&device});
    // A fault sticks to the device, and its streams report it.
    if (status.ok() || !device.health().ok()) return;
    warn(DeltaRuleWarning(status));
    device.UseTensorCoresForDeltaRule(false);
  });
}

}  // namespace lockstep
