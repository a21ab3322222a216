#include "config/adaptation.h"

#include <algorithm>
#include <set>

#include "base/buckets.h"
#include "base/checksum.h"
#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "config/experts.h"
#include "config/lora_options.h"
#include "model/description.h"
#include "model/family.h"
#include "model/peft.h"
#include "output/saved_job.h"

namespace lockstep {
namespace {

constexpr int kMostNamePatterns = 1024;
constexpr int kMostAddedTokens = 1 << 16;
constexpr size_t kMostTokenBytes = 256;

absl::Status CheckListSizes(const v1::ModelSpec& model) {
  for (const auto& [key, size, most] :
       {std::tuple{"model.freeze", model.freeze_size(), kMostNamePatterns},
        {"model.lora.targets", model.lora().targets_size(), kMostNamePatterns},
        {"model.lora.modules_to_save", model.lora().modules_to_save_size(),
         kMostNamePatterns},
        {"model.add_tokens", model.add_tokens_size(), kMostAddedTokens}}) {
    if (size > most)
      return InvalidArgument("{} has {} entries, but may have {}. Shorten it.",
                             key, size, most);
  }
  return absl::OkStatus();
}

struct Vocabulary {
  // Each token's id, by its spelling in tokenizer.json.
  std::map<std::string, int64_t> ids;
  int64_t last_ordinary_id = -1;  // Apart from the added tokens.
};

absl::StatusOr<Vocabulary> ReadVocabulary(const Resolution& resolution) {
  const v1::JobSpec& spec = resolution.job.spec();
  const std::string& named = spec.data().tokenizer();
  const std::string path =
      JoinPath(named.empty() ? resolution.model_dir : named, "tokenizer.json");
  const bool exists = IsAbsolutePath(path) && PathExists(path);
  Vocabulary vocabulary;
  auto& [ids, last_ordinary_id] = vocabulary;
  if (named == "bytes" || (named.empty() && !exists &&
                           spec.model().init() == v1::ModelSpec::INIT_RANDOM)) {
    for (int byte = 0; byte < 256; ++byte)
      ids[std::string(1, static_cast<char>(byte))] = byte;
    last_ordinary_id = 255;
    return vocabulary;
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
    if (!id.is_number_unsigned()) continue;
    ids[token] = id;
    last_ordinary_id = std::max(last_ordinary_id, ids[token]);
  }
  for (const Json& token : Member(tokenizer, "added_tokens")) {
    if (Member(token, "content").is_string() &&
        Member(token, "id").is_number_unsigned())
      ids[token["content"]] = token["id"];
  }
  return vocabulary;
}

absl::Status ResolveAddedTokens(Resolution& resolution) {
  const auto& tokens = resolution.job.spec().model().add_tokens();
  if (tokens.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(Vocabulary vocabulary, ReadVocabulary(resolution));
  std::map<std::string, int64_t>& ids = vocabulary.ids;
  v1::ModelShape& shape = *resolution.job.mutable_shape();
  int64_t last_id = -1;
  for (const auto& [token, id] : ids) last_id = std::max(last_id, id);
  // An added token may have no row, as Gemma 3 1B's image token has none.
  if (last_id < 0 || vocabulary.last_ordinary_id >= shape.vocab_size() ||
      last_id >= shape.vocab_size() + kMostAddedTokens) {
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

// Whether the job `merged`, which exported the model in `model_dir`, trained
// this adapter, or one that it came from or led to.
bool IsOfSameTraining(const PeftAdapter& adapter, const std::string& model_dir,
                      const v1::JobSpec& merged) {
  const std::string folder = RealPath(ParentFolder(adapter.file.path()));
  const std::string& start = merged.model().adapter();
  if (!start.empty() && RealPath(start) == folder) return true;
  if (const auto trained = ExportedJob(ParentFolder(folder))) {
    const bool has_same_base =
        trained->model().path() == merged.model().path() &&
        trained->model().hub() == merged.model().hub();
    if (has_same_base &&
        (trained->output_dir() == merged.output_dir() ||
         IsAtOrUnder(trained->model().adapter(), merged.output_dir())))
      return true;
  }
  // It may have been copied elsewhere.
  const absl::StatusOr<InputFile> own = InputFile::Open(
      JoinPath(JoinPath(model_dir, "adapter"), kPeftWeightsName));
  return own.ok() && own->size() == adapter.file.size() &&
         ChecksumOf(*own, own->whole()) ==
             ChecksumOf(adapter.file, adapter.file.whole());
}

absl::Status CheckNotMerged(const PeftAdapter& adapter,
                            const std::string& model_dir) {
  if (model_dir.empty()) return absl::OkStatus();
  const std::optional<v1::JobSpec> merged = ExportedJob(model_dir);
  if (!merged || !merged->model().has_lora() ||
      !IsOfSameTraining(adapter, model_dir, *merged))
    return absl::OkStatus();
  const v1::ModelSpec& base = merged->model();
  return InvalidArgument(
      "model.adapter is already merged into {}, so it would be applied twice. "
      "Use it with its base model, {}, or use that folder without it.",
      model_dir, OneLine(base.path() + base.hub() + base.preset()));
}

// PEFT saves the whole embedding and head once they have been resized. They
// take the place of the model's, and the adapter's tokenizer goes with them.
absl::Status ResolveSavedTables(const PeftAdapter& adapter,
                                Resolution& resolution) {
  if (adapter.tables.empty()) return absl::OkStatus();
  v1::JobSpec& spec = *resolution.job.mutable_spec();
  v1::ModelShape& shape = *resolution.job.mutable_shape();
  const auto& [name, table] = *adapter.tables.begin();
  const Architecture model = Architecture::Of(shape);
  const PerLayerEmbeddingSpec& per_layer = model.embedding.per_layer;
  const int64_t cols = name == PerLayerTableOf(shape)
                           ? per_layer.blocks * per_layer.width
                           : model.width;
  if (spec.model().init() == v1::ModelSpec::INIT_RANDOM ||
      table.shape.size() != 2 || table.shape[1] != cols || table.shape[0] < 1 ||
      table.shape[0] > shape.vocab_size() + kMostAddedTokens) {
    return InvalidArgument(
        "model.adapter holds a {} that is not for this model. Use the "
        "pretrained model that it was trained on.",
        name);
  }
  shape.set_vocab_size(static_cast<int>(table.shape[0]));
  shape.set_adapter_holds_tables(true);
  if (adapter.unties_head) shape.set_tied_head(false);
  const std::string& folder = spec.model().adapter();
  if (spec.model().add_tokens().empty() ||
      !PathExists(JoinPath(folder, "tokenizer.json")))
    return absl::OkStatus();
  if (spec.data().tokenizer().empty())
    spec.mutable_data()->set_tokenizer(folder);
  ASSIGN_OR_RETURN(const Vocabulary vocabulary, ReadVocabulary(resolution));
  // The job that trained the adapter has added them.
  if (std::ranges::all_of(spec.model().add_tokens(), [&](const auto& token) {
        return vocabulary.ids.contains(token);
      }))
    spec.mutable_model()->clear_add_tokens();
  return absl::OkStatus();
}

absl::Status ResolveTrainedTokens(const PeftAdapter& adapter,
                                  v1::ModelShape& shape) {
  const v1::ModelShape::AddedTokens& added = shape.added_tokens();
  const int first_added =
      added.count() > 0 ? added.first_id() : shape.vocab_size();
  const std::set<int64_t> ids(adapter.trained_tokens.begin(),
                              adapter.trained_tokens.end());
  const auto own_end = ids.lower_bound(first_added);
  const int64_t beyond = std::distance(own_end, ids.end());
  if (beyond > 0 &&
      (beyond != added.count() || *ids.rbegin() >= first_added + beyond)) {
    return InvalidArgument(
        "model.adapter has rows for {} new tokens "
        "(\"trainable_token_indices\"), which are not the {} that this job "
        "adds. Give model.add_tokens as the adapter's job had it, or start "
        "from its merged model.",
        beyond, added.count());
  }
  for (auto id = ids.begin(); id != own_end; ++id)
    shape.add_trained_tokens(static_cast<int32_t>(*id));
  return absl::OkStatus();
}

absl::Status ResolveAdapter(Resolution& resolution) {
  const v1::ModelSpec& model = resolution.job.spec().model();
  const absl::StatusOr<PeftAdapter> adapter =
      ReadPeftAdapter(model.adapter(), resolution.job.shape());
  if (!adapter.ok())
    return InvalidArgument("model.adapter: {}", MessageOf(adapter.status()));
  RETURN_IF_ERROR(CheckNotMerged(*adapter, resolution.model_dir));
  RETURN_IF_ERROR(AdoptLora(adapter->lora, resolution));
  if (adapter->fused_rank > 0)
    resolution.job.mutable_shape()->mutable_experts()->set_shared_adapter_rank(
        adapter->fused_rank);
  RETURN_IF_ERROR(ResolveSavedTables(*adapter, resolution));
  RETURN_IF_ERROR(ResolveAddedTokens(resolution));
  RETURN_IF_ERROR(
      ResolveTrainedTokens(*adapter, *resolution.job.mutable_shape()));
  if (adapter->adapts_vision_tower)
    resolution.notices.emplace_back(
        "The adapter also has tensors for the vision tower, which text does "
        "not reach. The job's adapter and model leave them out.");
  return absl::OkStatus();
}

// A name that matches nothing would otherwise train something else in silence.
absl::Status CheckNames(const v1::ResolvedJob& job) {
  const v1::ModelSpec& spec = job.spec().model();
  const ModelDescription model(job);
  RETURN_IF_ERROR(CheckSavedModules(model, spec));
  RETURN_IF_ERROR(CheckExperts(model, spec));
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
  RETURN_IF_ERROR(model.adapter().empty() ? ResolveAddedTokens(resolution)
                                          : ResolveAdapter(resolution));
  if (model.adapter().empty() && model.has_lora()) {
    v1::ModelSpec::Lora lora = DefaultLora();
    if (!model.lora().targets().empty()) lora.clear_targets();
    lora.MergeFrom(model.lora());
    *model.mutable_lora() = lora;
  }
  if (model.has_lora()) RETURN_IF_ERROR(ResolveDropout(*model.mutable_lora()));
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
