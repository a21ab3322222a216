#include "data/chat/template_files.h"

#include "base/text_decoder.h"
#include "data/jinja/parser.h"
#include "data/jinja/value_parser.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxConfigBytes = 64 << 20;
constexpr std::string_view kTemplateSuffix = ".jinja";

absl::StatusOr<TemplateSources> ConfiguredSources(const std::string& path) {
  TemplateSources sources;
  if (!PathExists(path)) return sources;
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, kMaxConfigBytes));
  ASSIGN_OR_RETURN(const Value config, ParseValue(text, path));
  const Value& entry = config["chat_template"];
  if (!entry.Truth()) return sources;
  if (entry.is_string())
    sources[kDefaultTemplate] = {std::string(entry.text()),
                                 path + " (chat_template)"};
  for (const Value& choice : entry.items()) {
    const std::string name(choice["name"].text());
    // The name becomes a file's in an export.
    if (!choice["template"].is_string() ||
        name.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
      continue;
    sources[name] = {std::string(choice["template"].text()),
                     fmt::format("{} (chat_template {})", path, name)};
  }
  if (sources.contains(kDefaultTemplate)) return sources;
  return InvalidArgument(
      "{}: chat_template is neither a string nor a list with a template named "
      "\"default\". Choose a template with data.chat_template.",
      path);
}

}  // namespace

absl::StatusOr<TemplateSources> ReadTemplateSources(const std::string& folder) {
  TemplateSources sources;
  const std::string main_file =
      JoinPath(folder, TemplateFileName(kDefaultTemplate));
  if (PathExists(main_file)) {
    ASSIGN_OR_RETURN(sources[kDefaultTemplate], ReadTemplateFile(main_file));
  } else {
    ASSIGN_OR_RETURN(
        sources, ConfiguredSources(JoinPath(folder, "tokenizer_config.json")));
    if (sources.empty())
      return ConfiguredSources(JoinPath(folder, kProcessorTemplateName));
  }
  const std::string more = JoinPath(folder, kMoreTemplatesFolder);
  ASSIGN_OR_RETURN(const std::vector<std::string> files, ListFolder(more));
  for (const std::string& file : files) {
    if (!file.ends_with(kTemplateSuffix) || file.starts_with('.')) continue;
    ASSIGN_OR_RETURN(
        sources[file.substr(0, file.size() - kTemplateSuffix.size())],
        ReadTemplateFile(JoinPath(more, file)));
  }
  return sources;
}

absl::StatusOr<TemplateSource> ReadTemplateFile(const std::string& path) {
  ASSIGN_OR_RETURN(std::string text,
                   ReadTextFile(path, jinja::kMaxTemplateBytes));
  return TemplateSource{std::move(text), path};
}

std::string TemplateFileName(const std::string& name) {
  return name == kDefaultTemplate ? "chat_template.jinja"
                                  : fmt::format("{}/{}{}", kMoreTemplatesFolder,
                                                name, kTemplateSuffix);
}

}  // namespace lockstep
