// Conversations as text, exactly as transformers' apply_chat_template has them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "data/chat/template_program.h"

namespace lockstep {

// A Jinja chat template, with any twin for conversations that have tools.
// docs/data-formats.md lists the subset of Jinja and its limits.
// Threading: immutable; copies are cheap, and threads may share one.
// Errors: INVALID_ARGUMENT, naming the template and its line. Those of
// rendering do not know the record's file and line: add them as context.
class ChatTemplate {
 public:
  // Also tries the template out, so one that cannot train fails here.
  static absl::StatusOr<ChatTemplate> Parse(std::string source,
                                            std::string_view name_for_errors,
                                            const TemplateInputs& inputs);

  // The template of a model or tokenizer folder; nullopt if it has none.
  static absl::StatusOr<std::optional<ChatTemplate>> Load(
      const std::string& folder, const TemplateInputs& inputs);

  // What a job may name: "chatml", "plain" or the path of a template file.
  static absl::StatusOr<ChatTemplate> Named(const std::string& name_or_path,
                                            const TemplateInputs& inputs);

  // Of the default template.
  const std::string& source() const;
  // Of all that came with it too.
  const TemplateSources& sources() const;
  // Whether any template that may be used reads this variable.
  bool Reads(std::string_view variable) const;
  // The text that ends an assistant turn, such as "<|im_end|>". Never empty.
  const std::string& end_of_turn() const;
  // The texts at which generation stops. end_of_turn is not among them where it
  // also ends reasoning, as Harmony's "<|end|>" does. Never empty.
  std::vector<std::string> stop_texts() const;
  // What of a generated reply is the message's content. That is all of it,
  // unless the template has channels: then nullopt before the answer's begins.
  std::optional<std::string_view> AnswerIn(std::string_view reply) const;

  // Trains each assistant turn from after its header through its terminator,
  // or else the {% generation %} blocks if the template has any. Tool calls'
  // arguments take the form that the template prints rightly, and reasoning
  // goes to its channel if there is one. The findings say what did not reach
  // the text.
  absl::StatusOr<TrainingText> RenderForTraining(
      const Conversation& conversation) const;

  // apply_chat_template itself.
  absl::StatusOr<std::string> Render(const Conversation& conversation,
                                     bool add_generation_prompt) const;

 private:
  struct Compiled;

  static absl::StatusOr<ChatTemplate> Compile(TemplateSources sources,
                                              const TemplateInputs& inputs);

  explicit ChatTemplate(std::shared_ptr<const Compiled> compiled)
      : compiled_(std::move(compiled)) {}

  absl::StatusOr<const TemplateProgram*> ProgramFor(
      const Conversation& conversation) const;

  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace lockstep
