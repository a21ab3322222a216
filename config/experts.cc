#include "config/experts.h"

#include <algorithm>
#include <set>

#include "base/nf4.h"
#include "model/expert_names.h"
#include "model/peft.h"
#include "model/peft_experts.h"

namespace lockstep {
namespace {

// A pretrained router is balanced already, and the loss would disturb it.
constexpr double kRouterBalanceFromScratch = 0.001;

// PEFT holds an expert's gate and up as one matrix. When it fuses an adapter
// that is by expert, it loses theirs unless down has one too.
absl::Status CheckPeftCanApply(const ModelDescription& model,
                               const v1::ModelSpec& spec) {
  const bool came_fused = StartsFromFusedAdapter(model.shape);
  // Whatever made such an adapter can apply it.
  if (!spec.adapter().empty() && !came_fused) return absl::OkStatus();
  const std::set<std::string> adapted(model.inventory.adapted_modules().begin(),
                                      model.inventory.adapted_modules().end());
  std::set<std::string> fused;
  for (const std::string& module : adapted) {
    if (IsOfExperts(module)) fused.insert(FusedNameOf(module));
  }
  for (const std::string& module : model.inventory.linear_modules()) {
    if (!IsOfExperts(module) || !fused.contains(FusedNameOf(module))) continue;
    const auto is_named = [&](const char* half) {
      return IsTargeted(spec.lora(), ExpertsModuleOf(module) + half,
                        /*in_all_linear=*/true);
    };
    const bool is_pair = module.ends_with(kFusedGateAndUp);
    const char* also = spec.freeze().empty() ? "" : "and model.freeze ";
    if (is_pair ? !is_named(".0.gate_proj") || !is_named(".0.up_proj")
                : !adapted.contains(module))
      return InvalidArgument(
          "model.lora.targets {}adapt only one of gate_proj and up_proj in {}, "
          "but PEFT and vLLM apply those two only together. Name both or "
          "neither.",
          also, ExpertsModuleOf(module));
    if (!is_pair && !came_fused &&
        !fused.contains(ExpertsModuleOf(module) + ".down_proj"))
      return InvalidArgument(
          "model.lora.targets {}adapt gate_proj and up_proj in {}, but PEFT "
          "and vLLM apply those only beside down_proj. Name that too.",
          also, ExpertsModuleOf(module));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ResolveExperts(Resolution& resolution) {
  v1::JobSpec& spec = *resolution.job.mutable_spec();
  v1::TrainingSpec& training = *spec.mutable_training();
  if (Architecture::Of(resolution.job.shape()).All<ExpertsSpec>().empty()) {
    if (!training.has_router_balance()) return absl::OkStatus();
    return InvalidArgument(
        "training.router_balance is set, but the model has no experts. Remove "
        "it.");
  }
  if (!training.has_router_balance())
    training.set_router_balance(spec.model().init() ==
                                        v1::ModelSpec::INIT_RANDOM
                                    ? kRouterBalanceFromScratch
                                    : 0);
  if (training.precision() == v1::TrainingSpec::PRECISION_FP8)
    resolution.notices.emplace_back(
        "Under fp8, the experts and their routers still multiply in BF16. Only "
        "attention's projections and any dense or shared MLPs use FP8.");
  return absl::OkStatus();
}

absl::Status CheckExperts(const ModelDescription& model,
                          const v1::ModelSpec& spec) {
  if (const std::string& expert = model.inventory.singled_out_expert();
      !expert.empty()) {
    return InvalidArgument(
        "{} treat {} otherwise than expert 0, but a layer's experts all train "
        "alike. Name all of them or none.",
        !spec.has_lora()        ? "model.freeze has globs that"
        : spec.freeze().empty() ? "model.lora.targets"
                                : "model.lora.targets and model.freeze",
        expert);
  }
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.experts == 0 || parameter.storage != Storage::kNf4 ||
        parameter.cols % kNf4Block == 0)
      continue;
    return InvalidArgument(
        "model.quantize is nf4, which needs the sides of the experts' matrices "
        "to be multiples of {}, but one is {}. Remove it.",
        kNf4Block, parameter.cols);
  }
  return CheckPeftCanApply(model, spec);
}

}  // namespace lockstep
