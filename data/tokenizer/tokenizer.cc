#include "data/tokenizer/tokenizer.h"

#include <array>

#include "base/file.h"
#include "base/text_decoder.h"
#include "data/tokenizer/safe_cut.h"
#include "data/tokenizer/tokenizer_json.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxFileBytes = 128 << 20;

absl::StatusOr<std::shared_ptr<const Tokenizer>> Build(
    const NamedJson& tokenizer, std::span<const NamedJson> configs) {
  ASSIGN_OR_RETURN(auto pipeline, ParsePipeline(tokenizer, configs));
  return std::make_shared<const Tokenizer>(std::move(pipeline));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Tokenizer>> Tokenizer::Load(
    const std::string& folder, const NewTokens& new_tokens) {
  const std::string path = JoinPath(folder, "tokenizer.json");
  if (!PathExists(path)) {
    return Error(absl::StatusCode::kNotFound,
                 "{} does not exist. Name a folder that holds a "
                 "tokenizer.json; transformers' save_pretrained writes one "
                 "from a tokenizer.model or a vocab.json.",
                 path);
  }
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(path, kMaxFileBytes));
  ASSIGN_OR_RETURN(text, WithNewTokens(new_tokens, path, std::move(text)));
  std::array<std::string, 2> texts;
  std::vector<NamedJson> configs;
  for (const char* name :
       {"tokenizer_config.json", "special_tokens_map.json"}) {
    const std::string config_path = JoinPath(folder, name);
    if (!PathExists(config_path)) continue;
    std::string& config = texts[configs.size()];
    ASSIGN_OR_RETURN(config, ReadTextFile(config_path, kMaxFileBytes));
    configs.push_back({config_path, config});
  }
  return Build({path, text}, configs);
}

absl::StatusOr<std::shared_ptr<const Tokenizer>> Tokenizer::Parse(
    std::string_view tokenizer_json, std::string_view config_json,
    std::string_view name_for_errors) {
  std::vector<NamedJson> configs;
  if (!config_json.empty()) {
    configs.push_back(
        {fmt::format("The config of {}", name_for_errors), config_json});
  }
  return Build({std::string(name_for_errors), tokenizer_json}, configs);
}

Tokenizer::Tokenizer(std::unique_ptr<const Pipeline> pipeline)
    : pipeline_(std::move(pipeline)) {}

Tokenizer::~Tokenizer() = default;

int32_t Tokenizer::vocab_size() const {
  return static_cast<int32_t>(pipeline_->decoded.size());
}

std::optional<int32_t> Tokenizer::end_of_text() const {
  if (pipeline_->eos_token.empty()) return std::nullopt;
  return IdOf(pipeline_->eos_token);
}

std::string Tokenizer::bos_token() const { return pipeline_->bos_token; }

std::string Tokenizer::eos_token() const { return pipeline_->eos_token; }

std::span<const int32_t> Tokenizer::prefix() const { return pipeline_->prefix; }

std::optional<int32_t> Tokenizer::IdOf(std::string_view token) const {
  const std::optional<int32_t> added = pipeline_->added_ids.Find(token);
  return added ? added : pipeline_->vocab.Find(token);
}

bool Tokenizer::IsAdded(int32_t id) const {
  return id >= 0 && id < std::ssize(pipeline_->is_added) &&
         pipeline_->is_added[id];
}

std::string Tokenizer::Decode(std::span<const int32_t> ids) const {
  std::string bytes;
  for (const int32_t id : ids) {
    if (id >= 0 && id < vocab_size()) bytes += pipeline_->decoded[id];
  }
  if (pipeline_->decoder_strips_space && bytes.starts_with(' ')) {
    bytes.erase(0, 1);
  }
  return bytes;
}

std::string Tokenizer::fingerprint() const { return pipeline_->fingerprint; }

size_t Tokenizer::SafeCut(std::string_view text, size_t from) const {
  return LastSafeCut(*pipeline_, text, from);
}

}  // namespace lockstep
