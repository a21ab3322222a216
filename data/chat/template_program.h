#pragma once

#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "data/chat/conversation.h"
#include "data/chat/template_files.h"
#include "data/chat/turn_layout.h"
#include "data/finding.h"

namespace lockstep {

// What a template is given besides the conversation.
struct TemplateInputs {
  // An empty one is undefined to the template.
  std::string bos;
  std::string eos;
  // A dict, or undefined. A conversation's own variables win over these.
  Value variables;
};

struct TrainingText {
  // Already holds any BOS: tokenize it with nothing added.
  std::string text;
  // Byte spans of `text`: ascending, disjoint and not empty.
  std::vector<Range> trained;
  Findings findings;
};

// One compiled template. ChatTemplate has its contract.
class TemplateProgram {
 public:
  static absl::StatusOr<TemplateProgram> Compile(const TemplateSource& source,
                                                 TemplateInputs inputs);

  const TurnLayout& layout() const { return layout_; }
  bool Reads(std::string_view variable) const {
    return program_.slots.contains(variable);
  }

  absl::StatusOr<jinja::Rendering> Run(const Conversation& conversation,
                                       bool add_generation_prompt) const;
  absl::StatusOr<TrainingText> RenderForTraining(
      const Conversation& conversation) const;

 private:
  TemplateProgram() = default;

  absl::StatusOr<jinja::Rendering> RunToEnd(
      const Conversation& conversation) const;
  absl::StatusOr<TurnLayout> ProbeLayout(const Value& variables) const;
  absl::StatusOr<std::vector<Range>> TrainedSpans(
      const Conversation& conversation,
      const jinja::Rendering& rendering) const;
  void NoteUnreadKeys(const Conversation& conversation,
                      Findings& findings) const;

  std::string source_;
  TemplateInputs inputs_;
  jinja::Program program_;
  TurnLayout layout_;
  bool reads_tool_calls_ = false;
  // A vision model's template may read content only as a list of typed parts.
  bool content_as_parts_ = false;
};

}  // namespace lockstep
