#include "config/adaptation.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "config/spec_fields.h"
#include "model/description.h"
#include "model/peft.h"

namespace lockstep {
namespace {

constexpr int kMostNamePatterns = 1024;
constexpr int kMostAddedTokens = 1 << 16;
constexpr size_t kMostTokenBytes = 256;

absl::Status CheckListSizes(const v1::ModelSpec& model) {
  for (const auto& [key, size, most] :
       {std::tuple{"model.freeze", model.freeze_size(), kMostNamePatterns},
        {"model.lora.targets", model.lora().targets_size(), kMostNamePatterns},
        {"model.add_tokens", model.add_tokens_size(), kMostAddedTokens}}) {
    if (size > most)
      return InvalidArgument("{} has {} entries, but may have {}. Shorten it.",
                             key, size, most);
  }
  return absl::OkStatus();
}

// Each token's id, by its spelling in tokenizer.json.
absl::StatusOr<std::map<std::string, int64_t>> ReadVocabulary(
    const Resolution& resolution) {
  const v1::JobSpec& spec = resolution.job.spec();
  const std::string& named = spec.data().tokenizer();
  const std::string path =
      JoinPath(named.empty() ? resolution.model_dir : named, "tokenizer.json");
  const bool exists = path.starts_with('/') && PathExists(path);
  std::map<std::string, int64_t> ids;
  if (named == "bytes" || (named.empty() && !exists &&
                           spec.model().init() == v1::ModelSpec::INIT_RANDOM)) {
    for (int byte = 0; byte < 256; ++byte)
      ids[std::string(1, static_cast<char>(byte))] = byte;
    return ids;
  }
  if (!exists) {
    return InvalidArgument(
        "model.add_tokens needs a tokenizer to add to, and {} does not exist. "
        "Set data.tokenizer.",
        path);
  }
  ASSIGN_OR_RETURN(const Json tokenizer, ReadJsonObject(path));
  for (const auto& [token, id] :
       Member(Member(tokenizer, "model"), "vocab").items()) {
    if (id.is_number_unsigned()) ids[token] = id;
  }
  for (const Json& token : Member(tokenizer, "added_tokens")) {
    if (Member(token, "content").is_string() &&
        Member(token, "id").is_number_unsigned())
      ids[token["content"]] = token["id"];
  }
  return ids;
}

absl::Status ResolveAddedTokens(Resolution& resolution) {
  const auto& tokens = resolution.job.spec().model().add_tokens();
  if (tokens.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(auto ids, ReadVocabulary(resolution));
  v1::ModelShape& shape = *resolution.job.mutable_shape();
  int64_t last_id = -1;
  for (const auto& [token, id] : ids) last_id = std::max(last_id, id);
  if (last_id < 0 || last_id >= shape.vocab_size()) {
    return InvalidArgument(
        "model.add_tokens needs the model's own tokenizer, but this one's ids "
        "go up to {}, and the model has {}. Set data.tokenizer.",
        last_id, shape.vocab_size());
  }
  const auto first_id = static_cast<int>(last_id + 1);
  for (int i = 0; i < tokens.size(); ++i) {
    if (tokens[i].empty() || tokens[i].size() > kMostTokenBytes)
      return InvalidArgument(
          "model.add_tokens[{}] must have from 1 to {} bytes.", i,
          kMostTokenBytes);
    if (const auto [known, is_new] = ids.emplace(tokens[i], first_id + i);
        !is_new) {
      return InvalidArgument(
          "model.add_tokens[{}] is \"{}\", which is already token {}. Remove "
          "it.",
          i, OneLine(tokens[i]), known->second);
    }
  }
  v1::ModelShape::AddedTokens& added = *shape.mutable_added_tokens();
  added.set_first_id(first_id);
  added.set_count(tokens.size());
  added.set_stored_vocab_size(shape.vocab_size());
  shape.set_vocab_size(std::max(shape.vocab_size(), first_id + tokens.size()));
  return absl::OkStatus();
}

absl::Status ResolveAdapter(Resolution& resolution) {
  v1::ModelSpec& model = *resolution.job.mutable_spec()->mutable_model();
  const v1::ModelShape& shape = resolution.job.shape();
  const absl::StatusOr<PeftAdapter> adapter =
      ReadPeftAdapter(model.adapter(), shape);
  if (!adapter.ok())
    return InvalidArgument("model.adapter: {}", MessageOf(adapter.status()));
  // A job that was resolved before has both.
  if (model.has_lora() &&
      Flatten(model.lora(), "") != Flatten(adapter->lora, ""))
    return InvalidArgument(
        "model.lora is set, but model.adapter's own config stands in for it. "
        "Remove model.lora.");
  *model.mutable_lora() = adapter->lora;
  std::vector<int64_t> added(shape.added_tokens().count());
  std::iota(added.begin(), added.end(), shape.added_tokens().first_id());
  if (added != adapter->trained_tokens) {
    return InvalidArgument(
        "model.adapter has rows for {} tokens (\"trainable_token_indices\"), "
        "which are not the {} that this job adds. Give model.add_tokens as the "
        "adapter's job had it, or start from its merged model.",
        adapter->trained_tokens.size(), added.size());
  }
  if (adapter->asks_for_dropout)
    resolution.notices.emplace_back(
        "The adapter's config asks for lora_dropout; Lockstep trains without "
        "it.");
  return absl::OkStatus();
}

// A name that matches nothing would otherwise train something else in silence.
absl::Status CheckNames(const v1::ResolvedJob& job) {
  const v1::ModelSpec& spec = job.spec().model();
  const ModelDescription model(job);
  const std::vector<HfTensor>& tensors = model.inventory.model_tensors();
  for (int i = 0; i < spec.freeze_size(); ++i) {
    const std::string& glob = spec.freeze(i);
    if (std::ranges::any_of(tensors, [&](const HfTensor& tensor) {
          return MatchesGlob(glob, tensor.name);
        }))
      continue;
    return InvalidArgument(
        "model.freeze[{}] is \"{}\", which matches no tensor. Their names are "
        "like {} and {}.{}",
        i, Excerpt(OneLine(glob), 100), tensors.front().name,
        model.inventory.linear_modules().front() + ".weight",
        job.shape().tied_head() && glob.starts_with("lm_head")
            ? " This model's head is its embedding, so name that."
            : "");
  }
  const std::vector<std::string>& modules = model.inventory.linear_modules();
  for (int i = 0; i < spec.lora().targets_size(); ++i) {
    const std::string& target = spec.lora().targets(i);
    if (std::ranges::any_of(modules, [&](const std::string& module) {
          return MatchesTarget(target, module);
        }))
      continue;
    std::set<std::string> words = {kAllLinear};
    for (const std::string& module : modules)
      words.insert(module.substr(module.rfind('.') + 1));
    return InvalidArgument(
        "model.lora.targets[{}] is \"{}\", which is no linear layer of a "
        "block. Use {}.",
        i, Excerpt(OneLine(target), 100),
        ListAlternatives({words.begin(), words.end()}));
  }
  if (spec.has_lora() ? model.inventory.adapted_modules().empty()
                      : model.TrainedParameterCount() == 0)
    return InvalidArgument("model.freeze leaves {} to train. Narrow it.",
                           spec.has_lora() ? "no adapter" : "nothing");
  return absl::OkStatus();
}

}  // namespace

absl::Status ResolveAdaptation(Resolution& resolution) {
  v1::ModelSpec& model = *resolution.job.mutable_spec()->mutable_model();
  RETURN_IF_ERROR(CheckListSizes(model));
  RETURN_IF_ERROR(ResolveAddedTokens(resolution));
  if (!model.adapter().empty()) {
    RETURN_IF_ERROR(ResolveAdapter(resolution));
  } else if (model.has_lora()) {
    v1::ModelSpec::Lora lora = DefaultLora();
    if (!model.lora().targets().empty()) lora.clear_targets();
    lora.MergeFrom(model.lora());
    *model.mutable_lora() = lora;
  }
  if (model.quantize() == v1::ModelSpec::QUANTIZE_NF4 && !model.has_lora()) {
    return InvalidArgument(
        "model.quantize is nf4, but 4-bit weights cannot train. Add `lora: "
        "{{}}` under model, or remove it.");
  }
  return CheckNames(resolution.job);
}

v1::ModelSpec::Lora DefaultLora() {
  v1::ModelSpec::Lora lora;
  lora.set_rank(16);
  lora.set_alpha(32);
  lora.add_targets(kAllLinear);
  lora.set_rslora(false);
  return lora;
}

}  // namespace lockstep
