#include "model/inventory.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "model/expert_names.h"
#include "model/family.h"
#include "model/peft.h"
#include "model/saved_modules.h"

namespace lockstep {
namespace {

// Whole Tensor Core tiles, and rows of 16 bytes.
constexpr int64_t kVocabMultiple = 64;
constexpr int64_t kLoraColsMultiple = 8;

// "blocks.3.qkv" of "blocks.3.qkv.weight".
std::string LayerOf(const std::string& name) {
  return name.substr(0, name.rfind('.'));
}

std::vector<Range> TrainedTokenRuns(const v1::ModelShape& shape) {
  std::vector<Range> runs;
  for (const int32_t id : shape.trained_tokens()) {
    if (runs.empty() || runs.back().end != id) runs.push_back({id, id});
    ++runs.back().end;
  }
  return runs;
}

void SizeFor(const std::vector<Module>& modules, Parameter& parameter) {
  int64_t outputs = 0;
  for (const Module& module : modules) {
    parameter.parts.push_back({outputs, outputs + module.outputs});
    outputs += module.outputs;
  }
  outputs *= parameter.matrices();
  parameter.rows = parameter.is_vector() ? 1 : outputs;
  if (parameter.is_vector()) parameter.cols = outputs;
  parameter.padded_rows = parameter.has_row_for_each_token
                              ? RoundUp(outputs, kVocabMultiple)
                              : parameter.rows;
}

// Any but the head.
bool IsInLinearLayer(const Parameter& parameter) {
  return parameter.role == ParameterRole::kLinear &&
         !parameter.has_row_for_each_token;
}

Module FusedExpertsOf(const Module& module) {
  return {.name = FusedNameOf(module.name),
          .form = Module::Form::kFusedExperts,
          .interleaving = module.interleaving};
}

}  // namespace

Inventory::Inventory(v1::ModelSpec spec, const v1::ModelShape& shape)
    : spec_(std::move(spec)),
      trained_tokens_(spec_.has_lora() ? TrainedTokenRuns(shape)
                                       : std::vector<Range>()),
      new_tokens_(Range{0, shape.added_tokens().count()}.Shifted(
          shape.added_tokens().first_id())),
      // A saved table has grown by the new tokens, so the other must too.
      adapter_holds_tables_(shape.adapter_holds_tables() ||
                            (new_tokens_.size() > 0 &&
                             (SavesATable(spec_.lora(), shape) ||
                              SavesPerLayerTable(spec_.lora(), shape)))),
      has_tied_head_(shape.tied_head()),
      stores_transposed_(FindFamily(shape.family())->stores_transposed),
      experts_in_mxfp4_(shape.experts().in_mxfp4()),
      shared_adapter_rank_(shape.experts().shared_adapter_rank()) {}

const Parameter* Inventory::Add(Parameter parameter,
                                const std::vector<Module>& modules) {
  Parameter& added = Register(std::move(parameter));
  SizeFor(modules, added);
  const bool in_linear_layer = IsInLinearLayer(added);
  std::vector<size_t> trained;
  std::vector<size_t> saved;
  for (size_t i = 0; i < modules.size(); ++i) {
    const std::vector<HfTensor> tensors =
        TensorsOf(modules[i], added, added.parts[i],
                  in_linear_layer && stores_transposed_);
    AddModelTensors(tensors);
    if (in_linear_layer) linear_modules_.push_back(modules[i].NameFor(0));
    if (added.is_constant) continue;
    if (IsSaved(spec_.lora(), tensors.front(), has_tied_head_)) {
      saved.push_back(i);
    } else if ((in_linear_layer || !spec_.has_lora()) &&
               Trains(modules[i], tensors)) {
      trained.push_back(i);
    }
  }
  if ((spec_.has_lora() ? saved : trained).size() == modules.size()) {
    AddSavedModules(added, modules, saved);
    return &added;
  }

  added.storage = FrozenStorageOf(added);
  if (!spec_.has_lora()) {
    for (const size_t i : trained) {
      const Range elements = added.ElementsOf(added.parts[i]);
      AddSlice(added, fmt::format("from_{}", elements.begin), elements);
    }
  } else if (!trained.empty()) {
    AddAdapters(added, modules, trained);
  }
  AddSavedModules(added, modules, saved);
  if (added.has_row_for_each_token) AddTokenRows(added, modules[0].name);
  return &added;
}

BufferId Inventory::Add(TokenBuffer buffer) {
  buffer.block = block_;
  buffer.of_tokenwise_branch = tokenwise_branch_ >= 0;
  buffers_.push_back(std::move(buffer));
  return {static_cast<int>(buffers_.size()) - 1};
}

void Inventory::FreezeAll() {
  for (Parameter& parameter : parameters_) {
    if (parameter.storage == Storage::kTrainable)
      parameter.storage = Storage::kFrozen;
  }
}

Parameter& Inventory::Register(Parameter parameter) {
  parameter.index = static_cast<int>(parameters_.size());
  parameter.block = block_;
  parameter.stage = stage_;
  parameter.tokenwise_branch = tokenwise_branch_;
  parameter.padded_rows = parameter.rows;
  return parameters_.emplace_back(std::move(parameter));
}

void Inventory::AddModelTensors(const std::vector<HfTensor>& tensors) {
  auto place = model_tensors_.end();
  // A bias follows its own module's weight.
  if (const std::string& name = tensors.front().name; name.ends_with(".bias"))
    place = std::ranges::find(model_tensors_.rbegin(), model_tensors_.rend(),
                              LayerOf(name) + ".weight", &HfTensor::name)
                .base();
  model_tensors_.insert(place, tensors.begin(), tensors.end());
}

bool Inventory::Trains(const Module& module,
                       const std::vector<HfTensor>& tensors) {
  const auto trains = [&](int64_t expert) {
    const HfTensor& tensor = tensors[expert];
    return !IsFrozenByName(tensor.name) &&
           (!spec_.has_lora() ||
            IsTargeted(spec_.lora(), module.NameFor(expert),
                       /*in_all_linear=*/!tensor.parameter->is_router));
  };
  const bool first_trains = trains(0);
  for (int64_t expert = 1;
       expert < std::ssize(tensors) && singled_out_expert_.empty(); ++expert) {
    if (trains(expert) != first_trains)
      singled_out_expert_ = module.NameFor(expert);
  }
  return first_trains;
}

Storage Inventory::FrozenStorageOf(const Parameter& parameter) const {
  if (!IsInLinearLayer(parameter) || parameter.is_router)
    return Storage::kFrozen;
  if (parameter.experts > 0 && experts_in_mxfp4_) return Storage::kMxfp4;
  return spec_.quantize() == v1::ModelSpec::QUANTIZE_NF4 ? Storage::kNf4
                                                         : Storage::kFrozen;
}

bool Inventory::IsFrozenByName(const std::string& tensor) const {
  return std::ranges::any_of(spec_.freeze(), [&](const std::string& glob) {
    return MatchesGlob(glob, tensor);
  });
}

Parameter& Inventory::AddSlice(Parameter& frozen, const std::string& suffix,
                               Range elements) {
  Overlay overlay{.rows = {0, 1}, .cols = elements};
  if (!frozen.is_vector()) {
    overlay.rows = {elements.begin / frozen.cols, elements.end / frozen.cols};
    overlay.cols = {0, frozen.cols};
  }
  Parameter& slice = Register({.name = frozen.name + "." + suffix,
                               .role = frozen.role,
                               .rows = frozen.matrices() * overlay.rows.size(),
                               .cols = overlay.cols.size(),
                               .experts = frozen.experts,
                               .is_multiplied = frozen.is_multiplied,
                               .slice_of = &frozen,
                               .slice_begin = elements.begin});
  overlay.parameter = &slice;
  frozen.overlays.push_back(overlay);
  return slice;
}

void Inventory::AddSavedModules(Parameter& parameter,
                                const std::vector<Module>& modules,
                                const std::vector<size_t>& saved) {
  const bool is_transposed = stores_transposed_ && IsInLinearLayer(parameter);
  for (const size_t i : saved) {
    const Parameter* trained = &parameter;
    Range outputs = parameter.parts[i];
    if (parameter.storage != Storage::kTrainable) {
      const Range elements = parameter.ElementsOf(outputs);
      trained = &AddSlice(parameter, fmt::format("from_{}", elements.begin),
                          elements);
      outputs = {0, outputs.size()};
    }
    for (HfTensor& tensor :
         TensorsOf(modules[i], *trained, outputs, is_transposed)) {
      tensor.name = PeftTensorName(WithMlpRenamed(tensor.name), "");
      adapter_tensors_.push_back(std::move(tensor));
    }
    if (has_tied_head_ && parameter.is_head())
      adapter_tensors_.push_back({PeftTensorName("lm_head", kPeftTable),
                                  &parameter,
                                  {0, parameter.size()}});
  }
}

void Inventory::AddTokenRows(Parameter& frozen, const std::string& module) {
  const auto add = [&](const std::string& suffix, Range ids) -> Parameter& {
    return AddSlice(frozen, suffix, frozen.ElementsOf(ids));
  };
  for (const Range ids : trained_tokens_)
    add(fmt::format("tokens_from_{}", ids.begin), ids).has_raised_rate = true;
  if (new_tokens_.size() > 0) add("added_tokens", new_tokens_);
  if (!spec_.has_lora()) return;
  for (const Overlay& rows : frozen.overlays)
    adapter_tensors_.push_back({PeftTensorName(module, kPeftTokenRows),
                                rows.parameter,
                                {0, rows.parameter->size()}});
  if (!adapter_holds_tables_) return;
  adapter_tensors_.push_back(
      {PeftTensorName(
           module, frozen.overlays.empty() ? kPeftTable : kPeftTableUnderRows),
       &frozen,
       {0, frozen.size()}});
}

// The modules' As are stacked below the matrix. Each B lies beside its own
// module's rows, in the columns that answer to its A.
void Inventory::AddAdapters(Parameter& frozen,
                            const std::vector<Module>& modules,
                            const std::vector<size_t>& adapted) {
  const v1::ModelSpec::Lora& lora = spec_.lora();
  // An adapter that came in PEFT's fused layout keeps it: gate and up are one
  // module, whose alpha grows with its rank.
  const bool is_fused = shared_adapter_rank_ > 0 && frozen.experts > 0;
  const bool shares_a =
      is_fused &&
      (modules.size() > 1 || modules[0].name.ends_with(kFusedGateAndUp));
  const int64_t rank = shares_a ? shared_adapter_rank_ : lora.rank();
  const int64_t stacked = shares_a ? rank : std::ssize(adapted) * rank;
  frozen.lora_cols = RoundUp(stacked, kLoraColsMultiple);
  const double alpha = lora.alpha() * (static_cast<double>(rank) / lora.rank());
  frozen.adapter_scale = static_cast<float>(
      alpha / (lora.rslora() ? std::sqrt(rank) : static_cast<double>(rank)));
  const Parameter& a = Register({.name = LayerOf(frozen.name) + ".lora_a",
                                 .role = ParameterRole::kAdapter,
                                 .rows = frozen.matrices() * stacked,
                                 .cols = frozen.cols,
                                 .experts = frozen.experts,
                                 .is_multiplied = true,
                                 .initializer = {Initializer::Kind::kUniform,
                                                 1 / std::sqrt(frozen.cols)}});
  frozen.overlays.push_back(
      {&a, Range{0, stacked}.Shifted(frozen.outputs()), {0, frozen.cols}});
  Range ranks{0, rank};
  for (const size_t i : adapted) {
    adapted_modules_.push_back(modules[i].NameFor(0));
    if (shares_a && i != adapted.front()) continue;
    const Range rows = shares_a ? Range{0, frozen.outputs()} : frozen.parts[i];
    const Parameter& b =
        Register({.name = fmt::format("{}.lora_b.{}", LayerOf(frozen.name), i),
                  .role = ParameterRole::kAdapter,
                  .rows = frozen.matrices() * rows.size(),
                  .cols = rank,
                  .experts = frozen.experts,
                  .is_multiplied = true});
    frozen.overlays.push_back({&b, rows, ranks.Shifted(frozen.cols)});
    std::ranges::move(
        AdapterTensorsOf(is_fused ? FusedExpertsOf(modules[i]) : modules[i], a,
                         ranks, b),
        std::back_inserter(adapter_tensors_));
    ranks = ranks.Shifted(rank);
  }
}

bool MatchesGlob(const std::string& glob, const std::string& tensor) {
  return fnmatch(glob.c_str(), tensor.c_str(), 0) == 0;
}

}  // namespace lockstep
