// Where a model or tokenizer folder keeps its chat templates.
#pragma once

#include <map>
#include <string>

#include "base/status.h"

namespace lockstep {

inline constexpr const char* kDefaultTemplate = "default";
// transformers takes this one for a conversation that has tools.
inline constexpr const char* kToolUseTemplate = "tool_use";
inline constexpr const char* kMoreTemplatesFolder = "additional_chat_templates";

struct TemplateSource {
  std::string text;
  std::string name_for_errors;
};
using TemplateSources = std::map<std::string, TemplateSource>;  // By name.

// As in transformers, files win over tokenizer_config.json. Unless there are
// none, one is the default.
absl::StatusOr<TemplateSources> ReadTemplateSources(const std::string& folder);

absl::StatusOr<TemplateSource> ReadTemplateFile(const std::string& path);

// Where in a folder the template of that name goes.
std::string TemplateFileName(const std::string& name);

}  // namespace lockstep
