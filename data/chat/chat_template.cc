#include "data/chat/chat_template.h"

#include <algorithm>

#include "base/file.h"
#include "data/chat/named_templates.h"
#include "data/chat/reasoning_field.h"
#include "data/chat/tool_arguments.h"

namespace lockstep {
namespace {

bool IsRefused(const absl::StatusOr<TrainingText>& text) {
  return !text.ok() ||
         std::ranges::count(text->findings, Finding::Kind::kRefusal,
                            &Finding::kind) > 0;
}

absl::StatusOr<TrainingText> RenderWithSuitedArguments(
    const TemplateProgram& program, const Conversation& conversation) {
  absl::StatusOr<TrainingText> text = program.RenderForTraining(conversation);
  const bool quoted_twice =
      text.ok() && QuotesArgumentsTwice(conversation, text->text);
  if (!IsRefused(text) && !quoted_twice) return text;
  for (const ArgumentForm form :
       {ArgumentForm::kObject, ArgumentForm::kJsonText}) {
    const std::optional<Conversation> other =
        WithArgumentsAs(form, conversation);
    if (!other) continue;
    absl::StatusOr<TrainingText> better = program.RenderForTraining(*other);
    if (IsRefused(better) || QuotesArgumentsTwice(*other, better->text))
      continue;
    return better;
  }
  if (quoted_twice) {
    text->findings.push_back({Finding::Kind::kNotice,
                              "with a tool call whose arguments the chat "
                              "template prints as a quoted string",
                              "Make the arguments a valid JSON object."});
  }
  return text;
}

}  // namespace

struct ChatTemplate::Compiled {
  TemplateSources sources;
  TemplateProgram usual;
  // An error here matters only to a conversation that has tools.
  std::optional<absl::StatusOr<TemplateProgram>> tool_use;
};

absl::StatusOr<ChatTemplate> ChatTemplate::Compile(
    TemplateSources sources, const TemplateInputs& inputs) {
  ASSIGN_OR_RETURN(
      TemplateProgram usual,
      TemplateProgram::Compile(sources.at(kDefaultTemplate), inputs));
  Compiled compiled{std::move(sources), std::move(usual)};
  if (const auto found = compiled.sources.find(kToolUseTemplate);
      found != compiled.sources.end())
    compiled.tool_use = TemplateProgram::Compile(found->second, inputs);
  return ChatTemplate(std::make_shared<const Compiled>(std::move(compiled)));
}

absl::StatusOr<ChatTemplate> ChatTemplate::Parse(
    std::string source, std::string_view name_for_errors,
    const TemplateInputs& inputs) {
  return Compile(
      {{kDefaultTemplate, {std::move(source), std::string(name_for_errors)}}},
      inputs);
}

absl::StatusOr<std::optional<ChatTemplate>> ChatTemplate::Load(
    const std::string& folder, const TemplateInputs& inputs) {
  ASSIGN_OR_RETURN(TemplateSources sources, ReadTemplateSources(folder));
  if (sources.empty()) return std::nullopt;
  ASSIGN_OR_RETURN(ChatTemplate found, Compile(std::move(sources), inputs));
  return std::optional(std::move(found));
}

absl::StatusOr<ChatTemplate> ChatTemplate::Named(
    const std::string& name_or_path, const TemplateInputs& inputs) {
  if (std::optional<std::string> source = BuiltInTemplate(name_or_path)) {
    return Parse(*std::move(source), name_or_path + " template", inputs);
  }
  if (!PathExists(name_or_path)) {
    return InvalidArgument(
        "There is no chat template \"{}\". Name chatml, plain or the path of a "
        ".jinja file.",
        name_or_path);
  }
  ASSIGN_OR_RETURN(TemplateSource source, ReadTemplateFile(name_or_path));
  return Compile({{kDefaultTemplate, std::move(source)}}, inputs);
}

const std::string& ChatTemplate::source() const {
  return sources().at(kDefaultTemplate).text;
}

const TemplateSources& ChatTemplate::sources() const {
  return compiled_->sources;
}

bool ChatTemplate::Reads(std::string_view variable) const {
  const auto& tool_use = compiled_->tool_use;
  return compiled_->usual.Reads(variable) ||
         (tool_use && tool_use->ok() && (*tool_use)->Reads(variable));
}

const std::string& ChatTemplate::end_of_turn() const {
  return compiled_->usual.layout().end_of_turn();
}

std::vector<std::string> ChatTemplate::stop_texts() const {
  return compiled_->usual.layout().stop_texts();
}

std::optional<std::string_view> ChatTemplate::AnswerIn(
    std::string_view reply) const {
  return compiled_->usual.layout().AnswerIn(reply);
}

absl::StatusOr<const TemplateProgram*> ChatTemplate::ProgramFor(
    const Conversation& conversation) const {
  const auto& tool_use = compiled_->tool_use;
  if (!tool_use || !conversation.tools.has_value()) return &compiled_->usual;
  RETURN_IF_ERROR(tool_use->status());
  return &**tool_use;
}

absl::StatusOr<TrainingText> ChatTemplate::RenderForTraining(
    const Conversation& conversation) const {
  ASSIGN_OR_RETURN(const TemplateProgram* program, ProgramFor(conversation));
  if (!program->layout().has_channels())
    return RenderWithSuitedArguments(*program, conversation);
  return RenderWithSuitedArguments(*program,
                                   WithReasoningInItsField(conversation));
}

absl::StatusOr<std::string> ChatTemplate::Render(
    const Conversation& conversation, bool add_generation_prompt) const {
  ASSIGN_OR_RETURN(const TemplateProgram* program, ProgramFor(conversation));
  ASSIGN_OR_RETURN(jinja::Rendering rendering,
                   program->Run(conversation, add_generation_prompt));
  return std::move(rendering.text);
}

}  // namespace lockstep
