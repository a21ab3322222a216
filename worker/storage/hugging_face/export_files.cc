#include "worker/storage/hugging_face/export_files.h"

#include <algorithm>

#include "base/buckets.h"
#include "base/checksum.h"
#include "base/json.h"
#include "base/text_decoder.h"
#include "data/tokenizer/byte_tokenizer.h"

namespace lockstep {
namespace {

constexpr const char* kTokenizerConfig = "tokenizer_config.json";

void NoteSource(const std::string& path, std::string_view bytes,
                ExportFiles& files) {
  internal::StoredFile& source = files.sources.emplace_back();
  source.set_name(path);
  source.set_checksum(Checksum().Add(bytes).Hex());
}

absl::Status CopyIfPresent(const std::string& folder, const std::string& name,
                           ExportFiles& files) {
  constexpr int64_t kMaxBytes = 256 << 20;
  const std::string path = JoinPath(folder, name);
  if (folder.empty() || !PathExists(path)) return absl::OkStatus();
  ASSIGN_OR_RETURN(files.contents[name], ReadFile(path, kMaxBytes));
  NoteSource(path, files.contents[name], files);
  return absl::OkStatus();
}

absl::Status AddTokenizer(const JobData& data, const TextSettings& text,
                          ExportFiles& files) {
  if (text.tokenizer == "bytes" || (data.codec && data.codec->is_bytes) ||
      (!text.new_tokens.contents.empty() && text.TokenizerFolder().empty())) {
    files.contents["tokenizer.json"] = ByteTokenizerJson();
    files.contents[kTokenizerConfig] = ByteTokenizerConfigJson();
  }
  for (const char* name :
       {"tokenizer.json", kTokenizerConfig, "special_tokens_map.json",
        "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model"}) {
    RETURN_IF_ERROR(CopyIfPresent(text.TokenizerFolder(), name, files));
    if (text.new_tokens.contents.empty() || !files.contents.contains(name) ||
        !std::string_view(name).ends_with(".json"))
      continue;
    ASSIGN_OR_RETURN(std::string json,
                     NormalizeText(files.contents[name], name));
    ASSIGN_OR_RETURN(files.contents[name],
                     WithNewTokens(text.new_tokens, name, std::move(json)));
  }
  return absl::OkStatus();
}

absl::Status CopyTemplates(const std::string& folder, ExportFiles& files) {
  if (folder.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<std::string> names,
                   ListFolder(JoinPath(folder, kMoreTemplatesFolder)));
  for (const std::string& name : names) {
    if (name.ends_with(".jinja"))
      RETURN_IF_ERROR(
          CopyIfPresent(folder, JoinPath(kMoreTemplatesFolder, name), files));
  }
  // Processors prefer their own file, so it must not go beside a newer one.
  const std::string own = TemplateFileName(kDefaultTemplate);
  return CopyIfPresent(
      folder, PathExists(JoinPath(folder, own)) ? own : kProcessorTemplateName,
      files);
}

// Some tools read the template's file and others the config's key, so the two
// must agree.
absl::Status AddTrainedTemplates(const TemplateSources& templates,
                                 ExportFiles& files) {
  using OrderedJson = nlohmann::ordered_json;
  OrderedJson entry = OrderedJson::array();
  for (const auto& [name, source] : templates) {
    files.contents[TemplateFileName(name)] = source.text;
    if (IsAbsolutePath(source.name_for_errors))
      NoteSource(source.name_for_errors, source.text, files);
    entry.push_back({{"name", name}, {"template", source.text}});
  }
  if (templates.size() == 1) entry = templates.begin()->second.text;
  if (!files.contents.contains(kTokenizerConfig)) return absl::OkStatus();
  ASSIGN_OR_RETURN(
      const std::string text,
      NormalizeText(files.contents[kTokenizerConfig], kTokenizerConfig));
  // The tokenizer has already parsed it within the limits.
  OrderedJson config =
      OrderedJson::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!config.contains("chat_template") || config["chat_template"] == entry)
    return absl::OkStatus();
  config["chat_template"] = entry;
  files.contents[kTokenizerConfig] = config.dump(2) + "\n";
  return absl::OkStatus();
}

absl::Status AddTemplates(const JobData& data, const TextSettings& text,
                          ExportFiles& files) {
  if (data.has_chats)
    return AddTrainedTemplates(data.codec->chat->sources(), files);
  const std::string folder = text.TemplateFolder();
  if (folder.empty() || folder == text.TokenizerFolder())
    return CopyTemplates(folder, files);
  ASSIGN_OR_RETURN(const TemplateSources others, ReadTemplateSources(folder));
  return others.empty() ? absl::OkStatus() : AddTrainedTemplates(others, files);
}

// Generation stops only at the ids that this file lists, so it must list those
// that the model was trained to end with.
absl::Status AddGenerationConfig(const JobData& data, const TextSettings& text,
                                 ExportFiles& files) {
  const std::string name = "generation_config.json";
  RETURN_IF_ERROR(CopyIfPresent(text.model_dir, name, files));
  if (!data.codec) return absl::OkStatus();
  ASSIGN_OR_RETURN(Json config,
                   files.contents.contains(name)
                       ? ReadJsonObject(JoinPath(text.model_dir, name))
                       : absl::StatusOr<Json>(Json::object()));
  const Json before = config;
  const Tokenizer& tokenizer = *data.codec->tokenizer;
  std::vector<std::optional<int32_t>> stop_ids = {tokenizer.end_of_text()};
  if (data.has_chats) {
    for (const std::string& stop : data.codec->chat->stop_texts())
      stop_ids.push_back(tokenizer.IdOf(stop));
  }
  for (const std::optional<int32_t>& id : stop_ids) {
    Json ids = Member(config, "eos_token_id");
    if (ids.is_number()) ids = Json::array({ids});
    if (!id || std::find(ids.begin(), ids.end(), *id) != ids.end()) continue;
    if (!ids.is_array()) ids = Json::array();
    ids.push_back(*id);
    config["eos_token_id"] = ids;
  }
  if (config != before) files.contents[name] = config.dump(2) + "\n";
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ExportFiles> ExportFiles::Read(const JobData& data,
                                              const TextSettings& text) {
  ExportFiles files;
  RETURN_IF_ERROR(AddTokenizer(data, text, files));
  RETURN_IF_ERROR(AddTemplates(data, text, files));
  RETURN_IF_ERROR(AddGenerationConfig(data, text, files));
  // A vision tower needs these.
  for (const char* name : {"preprocessor_config.json", "processor_config.json",
                           "video_preprocessor_config.json"})
    RETURN_IF_ERROR(CopyIfPresent(text.model_dir, name, files));
  return files;
}

}  // namespace lockstep
