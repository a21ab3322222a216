#include "worker/cuda/stale_choices.h"

#include "worker/cuda/attention_choice.h"
#include "worker/cuda/kernel_trial.h"
#include "worker/cuda/matmul_choice.h"

namespace lockstep {
namespace {

// Records `now`, and returns what it replaces if that was something else.
std::optional<std::string> ReplaceFact(KernelChoices& choices,
                                       const std::string& key,
                                       const std::string& now) {
  const std::string before = std::exchange(choices[key], now);
  return before.empty() || before == now ? std::nullopt : std::optional(before);
}

}  // namespace

void ForgetStaleChoices(const cuda::CudaDevice& device,
                        const std::string& cudnn_version,
                        Preparation& preparation) {
  // Output folders store these keys.
  constexpr const char* kModelKey = "gpu_model";
  KernelChoices& choices = preparation.choices;
  if (const auto before = ReplaceFact(choices, kModelKey, device.model())) {
    choices = {{kModelKey, device.model()}};
    preparation.notify(
        fmt::format("The job last ran on {}, and now on {}, so results will "
                    "differ in their rounding.",
                    *before, device.model()));
  }
  const auto has_changed = [&](const std::string& library,
                               const std::string& version) {
    const auto before = ReplaceFact(choices, "version " + library, version);
    if (before) {
      preparation.notify(fmt::format(
          "The job last ran with {} {}, and now with {}. Its kernels are "
          "picked again, so results may differ in their rounding.",
          library, *before, version));
    }
    return before.has_value();
  };
  if (has_changed("cublaslt", cuda::MatMulEngine::CublasVersion())) {
    std::erase_if(choices, [](const auto& choice) {
      return choice.first.starts_with(kMatMulPrefix);
    });
  }
  if (has_changed("cudnn", cudnn_version)) {
    std::erase_if(choices, [](const auto& choice) {
      return choice.first.starts_with(kAttentionKey) ||
             choice.first.starts_with(KernelTrial::UnusableKey("cudnn"));
    });
  }
}

}  // namespace lockstep
