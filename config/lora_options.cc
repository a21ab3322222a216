#include "config/lora_options.h"

#include <algorithm>

#include "base/text.h"
#include "config/spec_fields.h"
#include "model/peft.h"
#include "model/saved_modules.h"
#include "output/output_record.h"

namespace lockstep {
namespace {

// Earlier releases ignored an adapter's dropout. Such a job must go on, and so
// must a branch of it.
bool BeganWithoutDropout(const v1::JobSpec& spec) {
  for (const std::string& folder :
       {spec.output_dir(), spec.branch_from().output_dir()}) {
    if (folder.empty()) continue;
    if (const auto record = ReadOutputRecord(folder).value_or(std::nullopt))
      return !record->identity().contains("model.lora.dropout");
  }
  return false;
}

std::map<std::string, std::string> AllButDropout(v1::ModelSpec::Lora lora) {
  lora.clear_dropout();
  return Flatten(lora, "");
}

absl::Status CheckSavedTensor(const std::string& key, const HfTensor& tensor,
                              const v1::ModelSpec& spec) {
  if (tensor.parameter->experts > 0)
    return InvalidArgument(
        "{} and so names {}, but experts can only have adapters. Name the "
        "other modules more fully.",
        key, tensor.name);
  for (const std::string& glob : spec.freeze()) {
    if (MatchesGlob(glob, tensor.name))
      return InvalidArgument(
          "{} and so trains {}, which model.freeze names too. Narrow one of "
          "them.",
          key, tensor.name);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status AdoptLora(const v1::ModelSpec::Lora& stored,
                       Resolution& resolution) {
  v1::JobSpec& spec = *resolution.job.mutable_spec();
  const v1::ModelSpec::Lora own = spec.model().lora();
  // A job that was resolved before has all of it.
  const bool is_resolved = !AllButDropout(own).empty();
  if (is_resolved && AllButDropout(own) != AllButDropout(stored))
    return InvalidArgument(
        "model.lora is set, but model.adapter's own config stands in for it. "
        "Remove model.lora, or all of it but dropout.");
  v1::ModelSpec::Lora& lora = *spec.mutable_model()->mutable_lora() = stored;
  if (own.has_dropout()) {
    lora.set_dropout(own.dropout());
  } else if (stored.has_dropout() &&
             (is_resolved || BeganWithoutDropout(spec))) {
    lora.clear_dropout();
    resolution.notices.emplace_back(
        "The adapter's config asks for lora_dropout, but this job began "
        "without it, and goes on so.");
  }
  return absl::OkStatus();
}

absl::Status ResolveDropout(v1::ModelSpec::Lora& lora) {
  const bool is_in_range =
      lora.dropout() >= 0 && lora.dropout() <= kMaxLoraDropout;
  if (!is_in_range)
    return InvalidArgument(
        "model.lora.dropout is {}, but must be at least 0 and at most {}.",
        lora.dropout(), kMaxLoraDropout);
  // So that it is the same job as one that leaves the key out.
  if (lora.dropout() == 0) lora.clear_dropout();
  return absl::OkStatus();
}

absl::Status CheckSavedModules(const ModelDescription& model,
                               const v1::ModelSpec& spec) {
  const std::vector<HfTensor>& tensors = model.inventory.model_tensors();
  const auto& entries = spec.lora().modules_to_save();
  for (int i = 0; i < entries.size(); ++i) {
    const std::string key =
        fmt::format("model.lora.modules_to_save[{}] is \"{}\",", i,
                    Excerpt(OneLine(entries[i]), 100));
    bool names_any = false;
    for (const HfTensor& tensor : tensors) {
      if (!SavesTensor(entries[i], tensor, model.shape.tied_head())) continue;
      names_any = true;
      RETURN_IF_ERROR(CheckSavedTensor(key, tensor, spec));
    }
    if (!names_any)
      return InvalidArgument(
          "{} which is no module with weights. Use lm_head, or the last dotted "
          "parts of a name like {}.",
          key, model.inventory.linear_modules().front());
  }
  if (!entries.empty() && model.inventory.adapted_modules().empty())
    return InvalidArgument(
        "model.lora.modules_to_save {}no target for an adapter. Narrow it, or "
        "use model.freeze without model.lora.",
        spec.freeze().empty() ? "leaves " : "and model.freeze leave ");
  return absl::OkStatus();
}

}  // namespace lockstep
