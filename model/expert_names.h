// The names of experts. Qwen3-MoE and Mixtral are published with a module for
// each, and transformers 5 fuses those into two tensors a layer, as gpt-oss
// has.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

inline constexpr std::string_view kFusedGateAndUp = "gate_up_proj";

// Both take a module's name, or a tensor's.
bool IsOfExperts(std::string_view name);
// Mixtral's "block_sparse_moe" is "mlp" in transformers 5.
std::string WithMlpRenamed(std::string_view name);

// Of "model.layers.0.block_sparse_moe.experts.3.w1", these give
// "model.layers.0.mlp.experts", then ".w1" after it, and ".gate_up_proj".
std::string ExpertsModuleOf(std::string_view module);
std::string NameForAllExperts(std::string_view module);
std::string FusedNameOf(std::string_view module);

// What a LoRA target may call a module: its own name and, for an expert's, the
// names that the other families and layouts have for it.
std::vector<std::string> TargetNamesOf(const std::string& module);

}  // namespace lockstep
