// PEFT's folders: adapter_config.json, and the names of an adapter's tensors.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "lockstep/v1/job_spec.pb.h"
#include "model/safetensors.h"

namespace lockstep {

struct ModelDescription;

inline constexpr const char* kAllLinear = "all-linear";
inline constexpr int kMaxLoraRank = 1024;
inline constexpr double kMaxLoraDropout = 0.99;

inline constexpr const char* kPeftConfigName = "adapter_config.json";
inline constexpr const char* kPeftWeightsName = "adapter_model.safetensors";

// What follows a module's name.
inline constexpr std::string_view kPeftA = ".lora_A.weight";
inline constexpr std::string_view kPeftB = ".lora_B.weight";
inline constexpr std::string_view kPeftTokenRows =
    ".token_adapter.trainable_tokens_delta";
// A whole embedding or head, without and with such rows.
inline constexpr std::string_view kPeftTable = ".weight";
inline constexpr std::string_view kPeftTableUnderRows =
    ".token_adapter.base_layer.weight";

std::string PeftTensorName(const std::string& module, std::string_view suffix);

// By PEFT's rule: the target is the module's name, or its last dotted parts.
// An expert's module has the names of TargetNamesOf.
bool MatchesTarget(const std::string& target, const std::string& module);
bool IsTargeted(const v1::ModelSpec::Lora& lora, const std::string& module,
                bool in_all_linear);

// Their last words, such as q_proj, if those name no other module of `all`.
std::set<std::string> ShortestTargets(const std::vector<std::string>& adapted,
                                      const std::vector<std::string>& all);

// "target_modules" for some of the model's modules.
std::vector<std::string> PeftTargetsOf(const std::vector<std::string>& adapted,
                                       const ModelDescription& model);

struct PeftAdapter {
  // Its targets are the modules that the folder has tensors for.
  v1::ModelSpec::Lora lora;
  // In the order of their rows in the file.
  std::vector<int64_t> trained_tokens;
  // It saves a tied embedding or head as a copy, which the other does not
  // share.
  bool unties_head = false;
  // If the experts' adapters are fused, the rank of gate and up's. Otherwise 0.
  int fused_rank = 0;

  InputFile file;
  // The language model's As, Bs, tokens' rows and other saved modules, by
  // PEFT's names today.
  StoredTensors tensors;
  // Any whole embedding and head, by the names of the model's tensors.
  StoredTensors tables;
  // Those are in neither list.
  bool adapts_vision_tower = false;
};

// Refuses, by name, every option that would make PEFT compute something else.
// `shape` is the base model's.
absl::StatusOr<PeftAdapter> ReadPeftAdapter(const std::string& folder,
                                            const v1::ModelShape& shape);

// The text of adapter_config.json.
std::string PeftConfigOf(const ModelDescription& model,
                         const v1::ModelSpec& spec);

}  // namespace lockstep
