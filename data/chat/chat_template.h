// Conversations as text, exactly as transformers' apply_chat_template has them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "base/status.h"
#include "data/chat/conversation.h"

namespace lockstep {

// An empty one is undefined to the template.
struct SpecialTokens {
  std::string bos;
  std::string eos;
};

struct TrainingText {
  // Already holds any BOS: tokenize it with nothing added.
  std::string text;
  // Byte spans of `text`: ascending, disjoint and not empty.
  std::vector<Range> trained;
};

// A Jinja chat template. docs/data-formats.md lists the subset and its limits.
// Threading: immutable; copies are cheap, and threads may share one.
// Errors: INVALID_ARGUMENT, naming the template and its line. Those of
// rendering do not know the record's file and line: add them as context.
class ChatTemplate {
 public:
  // Also tries the template out, so one that cannot train fails here.
  static absl::StatusOr<ChatTemplate> Parse(std::string source,
                                            std::string_view name_for_errors,
                                            SpecialTokens tokens);

  // The template of a model or tokenizer folder, where chat_template.jinja wins
  // over tokenizer_config.json; nullopt if it has none.
  static absl::StatusOr<std::optional<ChatTemplate>> Load(
      const std::string& folder, SpecialTokens tokens);

  // What a job may name: "chatml", "plain" or the path of a template file.
  static absl::StatusOr<ChatTemplate> Named(const std::string& name_or_path,
                                            SpecialTokens tokens);

  const std::string& source() const;
  // The text that ends an assistant turn, such as "<|im_end|>". Never empty.
  const std::string& end_of_turn() const;

  // Trains each assistant turn from after its header through its terminator,
  // or else the {% generation %} blocks if the template has any. Refuses tool
  // calls if the template never reads them.
  absl::StatusOr<TrainingText> RenderForTraining(
      const Conversation& conversation) const;

  // One user turn and the generation prompt, for sampling.
  absl::StatusOr<std::string> RenderPrompt(std::string_view user_message) const;

  // apply_chat_template itself.
  absl::StatusOr<std::string> Render(const Conversation& conversation,
                                     bool add_generation_prompt) const;

 private:
  struct Compiled;

  explicit ChatTemplate(std::shared_ptr<const Compiled> compiled)
      : compiled_(std::move(compiled)) {}

  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace lockstep
