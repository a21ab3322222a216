#include "model/saved_modules.h"

#include <algorithm>
#include <set>

#include "model/description.h"
#include "model/expert_names.h"
#include "model/family.h"
#include "model/wrapped_names.h"

namespace lockstep {
namespace {

constexpr const char* kHeadModule = "lm_head";

// The module around `tensor` that `entry` names, as transformers 5 has it, or
// "".
std::string ModuleNamedBy(const std::string& entry, const std::string& tensor) {
  const std::string part = WithMlpRenamed("." + entry + ".");
  const std::string name = WithMlpRenamed("." + tensor);
  const size_t at = name.find(part);
  return at == std::string::npos ? "" : name.substr(1, at + part.size() - 2);
}

std::string EmbeddingModuleOf(const v1::ModelShape& shape) {
  return BodyNameOf(shape) + FindFamily(shape.family())->modules.tokens;
}

// The job's own names, unless PEFT would take them otherwise: for a vision
// tower's modules too, or for one module within another.
std::set<std::string> NamesForPeft(const ModelDescription& model,
                                   const v1::ModelSpec::Lora& lora) {
  std::set<std::string> entries;
  std::set<std::string> outermost;
  bool is_nested = false;
  for (const HfTensor& tensor : model.inventory.model_tensors()) {
    std::set<std::string> around;
    for (const std::string& entry : lora.modules_to_save()) {
      const std::string module = ModuleNamedBy(entry, tensor.name);
      if (module.empty()) continue;
      around.insert(module);
      entries.insert(module.ends_with(entry) ? entry : module);
    }
    if (!around.empty()) outermost.insert(*around.begin());
    is_nested |= around.size() > 1;
  }
  return is_nested || !model.shape.wrapper().empty() ? outermost : entries;
}

}  // namespace

bool SavesTensor(const std::string& entry, const HfTensor& tensor,
                 bool has_tied_head) {
  return !ModuleNamedBy(entry, tensor.name).empty() ||
         (has_tied_head && entry == kHeadModule && tensor.parameter->is_head());
}

bool IsSaved(const v1::ModelSpec::Lora& lora, const HfTensor& tensor,
             bool has_tied_head) {
  return std::ranges::any_of(lora.modules_to_save(),
                             [&](const std::string& entry) {
                               return SavesTensor(entry, tensor, has_tied_head);
                             });
}

bool SavesATable(const v1::ModelSpec::Lora& lora, const v1::ModelShape& shape) {
  return std::ranges::any_of(
      lora.modules_to_save(), [&](const std::string& entry) {
        return entry == kHeadModule ||
               !ModuleNamedBy(entry, EmbeddingModuleOf(shape) + ".weight")
                    .empty();
      });
}

bool SavesPerLayerTable(const v1::ModelSpec::Lora& lora,
                        const v1::ModelShape& shape) {
  return std::ranges::any_of(
      lora.modules_to_save(), [&](const std::string& entry) {
        return !ModuleNamedBy(entry, PerLayerTableOf(shape)).empty();
      });
}

void ReadSavedModules(const ConfigKeys& keys, const ModelDescription& base,
                      v1::ModelSpec::Lora& lora) {
  constexpr const char* kKey = "modules_to_save";
  constexpr size_t kMostEntries = 1024;
  const Json& list = keys[kKey];
  if (list.is_null()) return;
  if (!list.is_array() || list.size() > kMostEntries ||
      !std::ranges::all_of(list, &Json::is_string))
    return keys.Refuse(
        kKey, fmt::format("it must be a list of up to {} names", kMostEntries));
  for (std::string entry : list.get<std::set<std::string>>()) {
    if (!base.shape.wrapper().empty()) entry = WrappedNameOf(entry);
    if (std::ranges::any_of(
            base.inventory.model_tensors(), [&](const HfTensor& tensor) {
              return SavesTensor(entry, tensor, base.shape.tied_head());
            }))
      lora.add_modules_to_save(entry);
  }
}

void DescribeSavedModules(const ModelDescription& model,
                          const v1::ModelSpec::Lora& lora, Json& config) {
  if (lora.modules_to_save().empty()) return;
  std::set<std::string> names = NamesForPeft(model, lora);
  if (model.shape.tied_head() && SavesATable(lora, model.shape)) {
    // With both names, a PEFT that lacks this option computes the same.
    config["ensure_weight_tying"] = true;
    const std::string embedding = EmbeddingModuleOf(model.shape);
    if (std::ranges::all_of(names, [&](const std::string& name) {
          return ModuleNamedBy(name, embedding + ".weight").empty();
        }))
      names.insert(embedding);
    names.insert(kHeadModule);
  }
  config["modules_to_save"] = names;
}

}  // namespace lockstep
