#include "model/peft_experts.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_replace.h"
#include "model/expert_names.h"
#include "model/family.h"

namespace lockstep {
namespace {

constexpr const char* kGateAndUpPattern = R"(.*\.gate_up_proj)";

bool IsRouter(const std::string& module, const v1::ModelShape& shape) {
  return module.ends_with("." + FindFamily(shape.family())->modules.router);
}

void RenameAdapter(const std::string& from, const std::string& to,
                   StoredTensors& tensors) {
  for (const std::string_view suffix : {kPeftA, kPeftB}) {
    if (tensors.contains(PeftTensorName(to, suffix))) continue;
    auto entry = tensors.extract(PeftTensorName(from, suffix));
    if (entry.empty()) continue;
    entry.key() = PeftTensorName(to, suffix);
    tensors.insert(std::move(entry));
  }
}

// PEFT wraps the experts' module once for each fused tensor, so with both, gate
// and up's is a "base_layer". Alone, only its shape tells which it is.
void NameFusedAdapters(const std::string& experts, int64_t width,
                       int64_t expert_width, StoredTensors& tensors) {
  const std::string gate_and_up =
      fmt::format("{}.{}", experts, kFusedGateAndUp);
  RenameAdapter(experts + ".base_layer", gate_and_up, tensors);
  const auto a = tensors.find(PeftTensorName(experts, kPeftA));
  const auto b = tensors.find(PeftTensorName(experts, kPeftB));
  if (a == tensors.end() || b == tensors.end()) return;
  const bool is_gate_and_up =
      !tensors.contains(PeftTensorName(gate_and_up, kPeftA)) &&
      a->second.shape.size() == 2 && b->second.shape.size() == 2 &&
      a->second.shape[1] == width && b->second.shape[0] == 2 * expert_width;
  RenameAdapter(experts, is_gate_and_up ? gate_and_up : experts + ".down_proj",
                tensors);
}

// What "rank_pattern" or "alpha_pattern" gives every layer's gate and up.
double ValueForGateAndUp(const ConfigKeys& keys, const char* key,
                         double usual) {
  const Json& patterns = keys[key];
  if (patterns.empty()) return usual;
  if (patterns.is_object() && patterns.size() == 1 &&
      patterns.front().is_number() && patterns.front() > 0) {
    const std::string pattern = absl::StrReplaceAll(
        patterns.begin().key(), {{R"(.*\.)", ""}, {R"(\.)", "."}});
    if (pattern == kFusedGateAndUp || pattern == "experts.gate_up_proj" ||
        pattern == "mlp.experts.gate_up_proj")
      return patterns.front();
  }
  keys.Refuse(key,
              "Lockstep takes one only for all the experts' gate_up_proj. "
              "Merge the adapter with PEFT, and train from that model");
  return usual;
}

int ReadFusedRank(const ConfigKeys& keys, const v1::ModelSpec::Lora& lora) {
  const double rank = ValueForGateAndUp(keys, "rank_pattern", lora.rank());
  const double alpha = ValueForGateAndUp(keys, "alpha_pattern", lora.alpha());
  if (rank != std::floor(rank) || rank > 2 * kMaxLoraRank) {
    keys.Refuse("rank_pattern",
                fmt::format("a rank must be a whole number up to {}",
                            2 * kMaxLoraRank));
    return lora.rank();
  }
  if (std::abs(alpha * lora.rank() / (lora.alpha() * rank) - 1) > 1e-9)
    keys.Refuse("alpha_pattern",
                "gate_up_proj's alpha must be to its rank as \"lora_alpha\" is "
                "to \"r\". Merge the adapter with PEFT, and train from that "
                "model");
  return static_cast<int>(rank);
}

bool HasFusedAdapters(const v1::ModelShape& shape) {
  return shape.experts().shared_adapter_rank() > 0 ||
         Module::IsFused(FindFamily(shape.family())->modules.experts_form);
}

void DescribeFusedAdapters(const ModelDescription& model, Json& config) {
  std::vector<std::string> modules;
  std::set<std::string> parameters;
  for (const std::string& module : model.inventory.adapted_modules()) {
    if (IsOfExperts(module)) {
      parameters.insert(FusedNameOf(module));
    } else if (IsRouter(module, model.shape)) {
      parameters.insert(WithMlpRenamed(module) + ".weight");
    } else {
      modules.push_back(module);
    }
  }
  config["target_modules"] = PeftTargetsOf(modules, model);
  config["target_parameters"] = parameters;
  const int rank = model.shape.experts().shared_adapter_rank();
  if (rank == 0 || config["r"] == rank) return;
  config["rank_pattern"][kGateAndUpPattern] = rank;
  config["alpha_pattern"][kGateAndUpPattern] =
      config["lora_alpha"].get<double>() * rank / config["r"].get<double>();
}

}  // namespace

void ReadExpertAdapters(const ConfigKeys& keys, const ModelDescription& base,
                        PeftAdapter& adapter) {
  if (!base.shape.has_experts()) return;
  bool is_fused = false;
  for (const std::string& module : base.inventory.linear_modules()) {
    if (IsRouter(module, base.shape))
      RenameAdapter(WithMlpRenamed(module), module, adapter.tensors);
    if (!IsOfExperts(module)) continue;
    NameFusedAdapters(ExpertsModuleOf(module), base.shape.width(),
                      base.shape.experts().width(), adapter.tensors);
    is_fused |=
        adapter.tensors.contains(PeftTensorName(FusedNameOf(module), kPeftA));
  }
  const int rank = ReadFusedRank(keys, adapter.lora);
  if (is_fused) adapter.fused_rank = rank;
}

bool Adapts(const PeftAdapter& adapter, const std::string& module) {
  return adapter.tensors.contains(PeftTensorName(module, kPeftA)) ||
         (IsOfExperts(module) && adapter.tensors.contains(PeftTensorName(
                                     FusedNameOf(module), kPeftA)));
}

std::vector<HfTensor> StoredAdapterTensors(const ModelDescription& model) {
  std::vector<HfTensor> tensors = model.inventory.adapter_tensors();
  if (!HasFusedAdapters(model.shape)) return tensors;
  std::set<std::string> names;
  for (const HfTensor& tensor : tensors) names.insert(tensor.name);
  for (HfTensor& tensor : tensors) {
    const bool has_both = names.contains(absl::StrReplaceAll(
        tensor.name, {{".experts.gate_up_proj.", ".experts.down_proj."}}));
    absl::StrReplaceAll({{".experts.gate_up_proj.",
                          has_both ? ".experts.base_layer." : ".experts."},
                         {".experts.down_proj.", ".experts."}},
                        &tensor.name);
  }
  return tensors;
}

void DescribeExpertAdapters(const ModelDescription& model, Json& config) {
  const std::vector<std::string>& adapted = model.inventory.adapted_modules();
  if (!model.shape.has_experts() ||
      std::ranges::none_of(adapted, [&](const std::string& module) {
        return IsOfExperts(module) || IsRouter(module, model.shape);
      }))
    return;
  config["lora_dropout"] = 0.0;  // PEFT refuses any other for a parameter.
  if (HasFusedAdapters(model.shape))
    return DescribeFusedAdapters(model, config);
  // To fuse gate and up, PEFT doubles their rank and alpha, which would change
  // rsLoRA's scale. This is the same scale in plain LoRA's terms.
  if (config["use_rslora"] == true) {
    config["use_rslora"] = false;
    config["lora_alpha"] = config["lora_alpha"].get<double>() *
                           std::sqrt(config["r"].get<double>());
  }
}

}  // namespace lockstep
