#include "model/peft.h"

#include <algorithm>
#include <set>

#include "base/file.h"
#include "model/description.h"
#include "model/expert_names.h"
#include "model/family.h"
#include "model/peft_experts.h"
#include "model/saved_modules.h"
#include "model/wrapped_names.h"

namespace lockstep {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";

bool NamesAny(const std::string& target,
              const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [&](const std::string& name) {
    return target == name ||
           (name.size() > target.size() && name.ends_with(target) &&
            name[name.size() - target.size() - 1] == '.');
  });
}

// An option that is off is null, false, empty or "none". So one that a later
// PEFT adds is refused only if it is used.
void RefuseOtherOptions(const Json& config, const ConfigKeys& keys,
                        const v1::ModelShape& shape) {
  std::set<std::string> understood = {
      "peft_type", "task_type", "r", "lora_alpha", "use_rslora", "lora_dropout",
      "init_lora_weights", "trainable_token_indices", "modules_to_save",
      // The tensors show the outcome of these.
      "target_modules", "exclude_modules", "layers_to_transform",
      "layers_pattern", "fan_in_fan_out", "ensure_weight_tying",
      "modules_to_tie",
      // These are notes, or settings of an option that is off.
      "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
      "peft_version", "megatron_core", "qalora_group_size", "runtime_config",
      "eva_config"};
  if (shape.has_experts())
    understood.insert({"target_parameters", "rank_pattern", "alpha_pattern"});
  for (const auto& [key, value] : config.items()) {
    if (!understood.contains(key) && !value.empty() && value != false &&
        value != "none")
      keys.Refuse(key,
                  "Lockstep has only plain LoRA and rsLoRA. Merge the adapter "
                  "with PEFT, and train from that model");
  }
  const Json& start = keys["init_lora_weights"];
  if (start.is_string() && start != "gaussian" && start != "eva" &&
      start != "orthogonal")
    keys.Refuse("init_lora_weights",
                "that changes the base model too. Convert the adapter to plain "
                "LoRA with PEFT");
}

std::vector<int64_t> ReadTrainedTokens(const ConfigKeys& keys) {
  constexpr const char* kKey = "trainable_token_indices";
  // It is one list, or one for each table.
  const Json& list = keys[kKey].is_object() && !keys[kKey].empty()
                         ? keys[kKey].front()
                         : keys[kKey];
  std::vector<int64_t> ids;
  for (const Json& id : list) {
    if (id.is_number_unsigned() && id <= INT32_MAX) ids.push_back(id);
  }
  const bool alike = !keys[kKey].is_object() ||
                     std::ranges::all_of(keys[kKey], [&](const Json& other) {
                       return other == list;
                     });
  if (!alike || std::set(ids.begin(), ids.end()).size() != list.size())
    keys.Refuse(kKey,
                "it must list the same token ids for every table, once each");
  return ids;
}

// The model's tensor that `name` is a whole copy of, or "".
std::string SavedTableOf(const std::string& name, const v1::ModelShape& shape) {
  for (const std::string& module :
       {BodyNameOf(shape) + FindFamily(shape.family())->modules.tokens,
        BodyNameOf(shape) + kPerLayerTokensModule, std::string("lm_head")}) {
    for (const std::string_view suffix :
         {kPeftTable, kPeftTableUnderRows,
          std::string_view(".original_module.weight"),
          std::string_view(".modules_to_save.weight")}) {
      if (name == module + std::string(suffix)) return module + ".weight";
    }
  }
  return "";
}

absl::Status ReadPeftTensors(const std::string& folder,
                             const v1::ModelShape& shape,
                             PeftAdapter& adapter) {
  ASSIGN_OR_RETURN(const SafetensorsFile weights,
                   SafetensorsFile::Open(JoinPath(folder, kPeftWeightsName)));
  adapter.file = weights.file;
  const bool is_wrapped = !shape.wrapper().empty();
  for (const auto& [stored_name, tensor] : weights.tensors) {
    if (!stored_name.starts_with(kPeftPrefix)) {
      adapter.tensors.emplace(stored_name, tensor);
      continue;
    }
    std::string name = stored_name.substr(kPeftPrefix.size());
    name = is_wrapped ? WrappedNameOf(name) : UnwrappedNameOf(name);
    if (name.find(".lora_") == std::string::npos) name = WithMlpRenamed(name);
    if (const std::string table = SavedTableOf(name, shape); !table.empty()) {
      // Where a saved table is there with its original, it comes last.
      adapter.tables.insert_or_assign(table, tensor);
    } else if (is_wrapped && !name.starts_with(BodyNameOf(shape)) &&
               !name.starts_with("lm_head.")) {
      adapter.adapts_vision_tower = true;
    } else if (!shape.tied_head() ||
               name != "lm_head" + std::string(kPeftTokenRows)) {
      // A tied head's rows would be the embedding's again.
      adapter.tensors.emplace(PeftTensorName(name, ""), tensor);
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string PeftTensorName(const std::string& module, std::string_view suffix) {
  return fmt::format("{}{}{}", kPeftPrefix, module, suffix);
}

bool MatchesTarget(const std::string& target, const std::string& module) {
  return target == kAllLinear || NamesAny(target, TargetNamesOf(module));
}

bool IsTargeted(const v1::ModelSpec::Lora& lora, const std::string& module,
                bool in_all_linear) {
  const std::vector<std::string> names = TargetNamesOf(module);
  return std::ranges::any_of(lora.targets(), [&](const std::string& target) {
    return target == kAllLinear ? in_all_linear : NamesAny(target, names);
  });
}

std::set<std::string> ShortestTargets(const std::vector<std::string>& adapted,
                                      const std::vector<std::string>& all) {
  const auto last_word = [](const std::string& name) {
    return name.substr(name.rfind('.') + 1);
  };
  std::set<std::string> words;
  std::set<std::string> names;
  for (const std::string& module : adapted) {
    words.insert(last_word(module));
    names.insert(IsOfExperts(module) ? NameForAllExperts(module)
                                     : WithMlpRenamed(module));
  }
  const auto named = std::ranges::count_if(all, [&](const std::string& module) {
    return std::ranges::any_of(words, [&](const std::string& word) {
      return MatchesTarget(word, module);
    });
  });
  return named == std::ssize(adapted) ? words : names;
}

std::vector<std::string> PeftTargetsOf(const std::vector<std::string>& adapted,
                                       const ModelDescription& model) {
  // A short name would match a vision tower's modules too.
  if (!model.shape.wrapper().empty()) return adapted;
  const std::set<std::string> targets =
      ShortestTargets(adapted, model.inventory.linear_modules());
  return {targets.begin(), targets.end()};
}

absl::StatusOr<PeftAdapter> ReadPeftAdapter(const std::string& folder,
                                            const v1::ModelShape& shape) {
  for (const char* name : {kPeftConfigName, kPeftWeightsName}) {
    if (PathExists(JoinPath(folder, name))) continue;
    return InvalidArgument(
        "{} holds no {}. Name a folder that PEFT's save_pretrained or Lockstep "
        "wrote.",
        folder, name);
  }
  const std::string path = JoinPath(folder, kPeftConfigName);
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(path));
  absl::Status status;
  const ConfigKeys keys(config, status);
  keys.RequireDefault("peft_type", "LORA");
  keys.RequireDefault("task_type", "CAUSAL_LM");
  RefuseOtherOptions(config, keys, shape);
  PeftAdapter adapter{.trained_tokens = ReadTrainedTokens(keys)};
  const double dropout = keys.Number("lora_dropout", 0);
  if (dropout < 0 || dropout > kMaxLoraDropout)
    keys.Refuse("lora_dropout",
                fmt::format("it must be from 0 to {}", kMaxLoraDropout));
  if (dropout > 0) adapter.lora.set_dropout(dropout);
  adapter.lora.set_rank(keys.Integer("r", 8, 1, kMaxLoraRank));
  adapter.lora.set_alpha(
      keys["lora_alpha"].is_null() ? 8 : keys.Positive("lora_alpha"));
  adapter.lora.set_rslora(keys.Flag("use_rslora", false));
  RETURN_IF_ERROR(WithContext(path, status));

  RETURN_IF_ERROR(ReadPeftTensors(folder, shape, adapter));
  if (!adapter.trained_tokens.empty() &&
      std::ranges::none_of(adapter.tensors, [](const auto& entry) {
        return entry.first.ends_with(kPeftTokenRows);
      }))
    keys.Refuse("trainable_token_indices",
                "the weights have no rows for those tokens. Use the config "
                "that came with them");
  const ModelDescription base(shape);
  ReadExpertAdapters(keys, base, adapter);
  ReadSavedModules(keys, base, adapter.lora);
  for (const HfTensor& tensor : base.inventory.model_tensors()) {
    if (!IsSaved(adapter.lora, tensor, /*has_tied_head=*/false) ||
        tensor.parameter->experts > 0 || adapter.tables.contains(tensor.name) ||
        adapter.tensors.contains(
            PeftTensorName(WithMlpRenamed(tensor.name), "")))
      continue;
    keys.Refuse(
        "modules_to_save",
        fmt::format(
            "the weights have no {}. Use the config that came with them",
            tensor.name));
  }
  if (SavesATable(adapter.lora, shape) && adapter.tables.empty())
    keys.Refuse("modules_to_save",
                "the weights have no embedding or head. Use the config that "
                "came with them");
  adapter.unties_head = SavesATable(adapter.lora, shape) &&
                        !keys.Flag("ensure_weight_tying", false);
  RETURN_IF_ERROR(WithContext(path, status));
  std::vector<std::string> adapted;
  for (const std::string& module : base.inventory.linear_modules()) {
    if (Adapts(adapter, module)) adapted.push_back(module);
  }
  if (adapted.empty()) {
    return InvalidArgument(
        "{} has no adapter for any layer of this model. Use the model that it "
        "was trained on.",
        adapter.file.path());
  }
  for (const std::string& target :
       ShortestTargets(adapted, base.inventory.linear_modules()))
    adapter.lora.add_targets(target);
  return adapter;
}

std::string PeftConfigOf(const ModelDescription& model,
                         const v1::ModelSpec& spec) {
  const Inventory& inventory = model.inventory;
  const std::string& hub = spec.hub();
  const size_t at = hub.find('@');
  Json config = {
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", hub.substr(0, at) + spec.path()},
      {"revision", at == std::string::npos ? Json() : Json(hub.substr(at + 1))},
      {"inference_mode", true},
      {"r", spec.lora().rank()},
      {"lora_alpha", spec.lora().alpha()},
      {"lora_dropout", spec.lora().dropout()},
      {"use_rslora", spec.lora().rslora()},
      {"bias", "none"},
      {"fan_in_fan_out", FindFamily(model.shape.family())->stores_transposed},
      {"target_modules", PeftTargetsOf(inventory.adapted_modules(), model)}};
  // Some readers want a whole number.
  if (const auto whole = static_cast<int64_t>(spec.lora().alpha());
      config["lora_alpha"] == whole)
    config["lora_alpha"] = whole;
  std::vector<int> ids(model.shape.trained_tokens().begin(),
                       model.shape.trained_tokens().end());
  for (int i = 0; i < model.shape.added_tokens().count(); ++i)
    ids.push_back(model.shape.added_tokens().first_id() + i);
  if (!model.embedding.tokens->overlays.empty())
    config["trainable_token_indices"]
          [FindFamily(model.shape.family())->modules.tokens] = ids;
  if (const PerLayerEmbedding& per_layer = model.embedding.per_layer;
      per_layer.present() && !per_layer.table->overlays.empty())
    config["trainable_token_indices"][kPerLayerTokensModule] = ids;
  if (!model.shape.tied_head() && !model.head.weight->overlays.empty())
    config["trainable_token_indices"]["lm_head"] = ids;
  DescribeSavedModules(model, spec.lora(), config);
  DescribeExpertAdapters(model, config);
  return config.dump(2) + "\n";
}

}  // namespace lockstep
