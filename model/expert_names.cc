#include "model/expert_names.h"

#include "absl/strings/str_replace.h"

namespace lockstep {
namespace {

constexpr std::string_view kExpertsWord = ".experts.";

// "gate_proj", "up_proj", "down_proj" or "gate_up_proj".
std::string_view ProjectionOf(std::string_view module) {
  const std::string_view word = module.substr(module.rfind('.') + 1);
  if (word == "w1") return "gate_proj";
  if (word == "w2") return "down_proj";
  return word == "w3" ? "up_proj" : word;
}

std::string WithinExperts(std::string_view module, std::string_view word) {
  return ExpertsModuleOf(module).append(".").append(word);
}

}  // namespace

bool IsOfExperts(std::string_view name) {
  return name.find(kExpertsWord) != std::string_view::npos;
}

std::string WithMlpRenamed(std::string_view name) {
  return absl::StrReplaceAll(std::string(name),
                             {{".block_sparse_moe.", ".mlp."}});
}

std::string ExpertsModuleOf(std::string_view module) {
  return WithMlpRenamed(
      module.substr(0, module.find(kExpertsWord) + kExpertsWord.size() - 1));
}

std::string NameForAllExperts(std::string_view module) {
  return WithinExperts(module, module.substr(module.rfind('.') + 1));
}

std::string FusedNameOf(std::string_view module) {
  const std::string_view projection = ProjectionOf(module);
  return WithinExperts(
      module, projection == "down_proj" ? projection : kFusedGateAndUp);
}

std::vector<std::string> TargetNamesOf(const std::string& module) {
  if (!IsOfExperts(module)) return {module, WithMlpRenamed(module)};
  const std::string_view projection = ProjectionOf(module);
  if (projection == kFusedGateAndUp)
    return {module, WithinExperts(module, "gate_proj"),
            WithinExperts(module, "up_proj")};
  return {module, NameForAllExperts(module), WithinExperts(module, projection),
          FusedNameOf(module)};
}

}  // namespace lockstep
