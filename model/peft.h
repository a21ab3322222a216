// PEFT's folders: adapter_config.json, and the names of an adapter's tensors.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

struct ModelDescription;

inline constexpr const char* kAllLinear = "all-linear";
inline constexpr int kMaxLoraRank = 1024;

inline constexpr const char* kPeftConfigName = "adapter_config.json";
inline constexpr const char* kPeftWeightsName = "adapter_model.safetensors";

// What follows a module's name.
inline constexpr std::string_view kPeftA = ".lora_A.weight";
inline constexpr std::string_view kPeftB = ".lora_B.weight";
inline constexpr std::string_view kPeftTokenRows =
    ".token_adapter.trainable_tokens_delta";

std::string PeftTensorName(const std::string& module, std::string_view suffix);

// By PEFT's rule: the target is the module's name, or its last dotted parts.
bool MatchesTarget(const std::string& target, const std::string& module);
bool IsTargeted(const v1::ModelSpec::Lora& lora, const std::string& module);

struct PeftAdapter {
  // Its targets are the modules that the folder has tensors for.
  v1::ModelSpec::Lora lora;
  std::vector<int64_t> trained_tokens;
  bool asks_for_dropout = false;
};

// Refuses, by name, every option that would make PEFT compute something else.
// `shape` is the base model's.
absl::StatusOr<PeftAdapter> ReadPeftAdapter(const std::string& folder,
                                            const v1::ModelShape& shape);

// The text of adapter_config.json.
std::string PeftConfigOf(const ModelDescription& model,
                         const v1::ModelSpec& spec);

}  // namespace lockstep
