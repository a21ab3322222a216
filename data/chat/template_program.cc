#include "data/chat/template_program.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "data/chat/part_check.h"

namespace lockstep {
namespace {

constexpr std::array<std::string_view, 4> kConversationInputs = {
    "messages", "tools", "documents", "add_generation_prompt"};

// The message as transformers passes it: without null fields, and with its
// reasoning under each name that templates use. Borrows from `message`.
Value ToValue(const Message& message, bool content_as_parts) {
  std::vector<Value> keys;
  std::vector<Value> values;
  keys.reserve(2 + message.fields.keys().size());
  values.reserve(keys.capacity());
  const auto add = [&](std::string_view key, const Value& value) {
    if (!value.has_value()) return;
    keys.push_back(Value::View(key));
    values.push_back(value);
  };
  Value reasoning;
  for (const std::string_view name : kReasoningKeys) {
    if (!reasoning.has_value()) reasoning = message.fields[name];
  }
  add("thinking", reasoning);
  add("role", Value::View(message.role));
  if (message.content) {
    const Value text = Value::View(*message.content);
    add("content", content_as_parts
                       ? Value::List({Value()
                                          .With("type", Value::View("text"))
                                          .With("text", text)})
                       : text);
  }
  for (size_t i = 0; i < message.fields.keys().size(); ++i) {
    add(message.fields.keys()[i].text(), message.fields.items()[i]);
  }
  add("reasoning_content", reasoning);
  return Value::Dict(std::move(keys), std::move(values));
}

bool IsTarget(const Message& message) {
  return message.trained && message.role == "assistant";
}

absl::Status CannotPlace(std::string_view name, size_t message) {
  return InvalidArgument(
      "{} does not print message {} as an assistant turn of its own, so what "
      "to train on is unclear. Check the order of the roles, or choose another "
      "template with data.chat_template.",
      name, message + 1);
}

absl::StatusOr<std::vector<Range>> ReplySpans(
    const jinja::Rendering& rendering, const std::vector<Message>& messages,
    const TurnLayout& layout, std::string_view name) {
  std::vector<Range> spans;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (!IsTarget(messages[i])) continue;
    const std::optional<Range> reply =
        layout.Reply(rendering.text, rendering.turns[i]);
    if (!reply || (!spans.empty() && reply->begin < spans.back().end)) {
      return CannotPlace(name, i);
    }
    const bool calls = messages[i].fields["tool_calls"].Truth() ||
                       messages[i].fields["tool_responses"].Truth();
    for (const Range part : calls ? layout.AroundResults(rendering.text, *reply)
                                  : std::array<Range, 2>{*reply}) {
      if (part.size() > 0) spans.push_back(part);
    }
  }
  return spans;
}

// The generation blocks, but for those in the turns of untrained messages.
absl::StatusOr<std::vector<Range>> GeneratedSpans(
    const jinja::Rendering& rendering, const std::vector<Message>& messages,
    std::string_view name) {
  std::vector<Range> skipped;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (messages[i].trained || messages[i].role != "assistant") continue;
    if (rendering.turns[i].size() == 0) return CannotPlace(name, i);
    skipped.push_back(rendering.turns[i]);
  }
  std::vector<Range> spans;
  auto turn = skipped.begin();
  for (const Range& block : rendering.generated) {
    while (turn != skipped.end() && turn->end <= block.begin) ++turn;
    const bool is_skipped = turn != skipped.end() && turn->begin < block.end;
    if (!is_skipped && block.size() > 0) spans.push_back(block);
  }
  return spans;
}

// FindLostParts accounts for these, or they only tie a result to its call.
bool IsKnownMessageKey(std::string_view key) {
  return key == "role" || key == "content" || key == "name" ||
         key == "tool_calls" || key == "tool_call_id" ||
         std::ranges::count(kReasoningKeys, key) > 0;
}

}  // namespace

absl::StatusOr<TemplateProgram> TemplateProgram::Compile(
    const TemplateSource& source, TemplateInputs inputs) {
  TemplateProgram compiled;
  ASSIGN_OR_RETURN(compiled.program_,
                   jinja::ParseProgram(source.text, source.name_for_errors));
  compiled.source_ = source.text;
  compiled.inputs_ = std::move(inputs);
  compiled.reads_tool_calls_ =
      source.text.find("tool_calls") != std::string::npos;
  absl::StatusOr<TurnLayout> layout = compiled.ProbeLayout({});
  if (!layout.ok()) {
    compiled.content_as_parts_ = true;
    absl::StatusOr<TurnLayout> of_parts = compiled.ProbeLayout({});
    // Any template can print a list as Python does, which is not reading it.
    if (of_parts.ok() &&
        of_parts->end_of_turn().find("'}]") == std::string::npos)
      layout = std::move(of_parts);
  }
  ASSIGN_OR_RETURN(compiled.layout_, std::move(layout));
  return compiled;
}

absl::StatusOr<jinja::Rendering> TemplateProgram::Run(
    const Conversation& conversation, bool add_generation_prompt) const {
  std::vector<Value> messages;
  messages.reserve(conversation.messages.size());
  for (const Message& message : conversation.messages) {
    messages.push_back(ToValue(message, content_as_parts_));
  }
  const auto token = [](const std::string& text) {
    return text.empty() ? Value() : Value::View(text);
  };
  const auto or_none = [](const Value& value) {
    return value.has_value() ? value : Value::None();
  };
  std::vector<jinja::Input> inputs = {{"bos_token", token(inputs_.bos)},
                                      {"eos_token", token(inputs_.eos)}};
  for (const Value* variables : {&inputs_.variables, &conversation.variables}) {
    for (size_t i = 0; i < variables->keys().size(); ++i) {
      const std::string_view name = variables->keys()[i].text();
      if (std::ranges::count(kConversationInputs, name) > 0) {
        return InvalidArgument(
            "`{}` comes from the record, and cannot be a template variable. "
            "Remove it.",
            name);
      }
      inputs.push_back({name, variables->items()[i]});
    }
  }
  inputs.insert(inputs.end(), {{"messages", Value::List(std::move(messages))},
                               {"tools", or_none(conversation.tools)},
                               {"documents", or_none(conversation.documents)},
                               {"add_generation_prompt",
                                Value::Bool(add_generation_prompt)}});
  return jinja::RunProgram(program_, inputs);
}

absl::StatusOr<TrainingText> TemplateProgram::RenderForTraining(
    const Conversation& conversation) const {
  const std::vector<Message>& messages = conversation.messages;
  for (size_t i = 0; i < messages.size() && !reads_tool_calls_; ++i) {
    if (IsTarget(messages[i]) && messages[i].fields["tool_calls"].Truth()) {
      return InvalidArgument(
          "message {} has tool calls, which {} would drop. Remove them, or set "
          "data.chat_template to one that prints them, such as chatml.",
          i + 1, program_.name);
    }
  }
  ASSIGN_OR_RETURN(jinja::Rendering rendering, RunToEnd(conversation));
  ASSIGN_OR_RETURN(std::vector<Range> spans,
                   TrainedSpans(conversation, rendering));
  Findings findings = FindLostParts(
      conversation, rendering.text, spans,
      [&](const Conversation& marked) -> absl::StatusOr<std::string> {
        ASSIGN_OR_RETURN(jinja::Rendering again, RunToEnd(marked));
        return std::move(again.text);
      });
  NoteUnreadKeys(conversation, findings);
  return TrainingText{std::move(rendering.text), std::move(spans),
                      std::move(findings)};
}

// With the last turn ended, or the model could not learn to stop there.
absl::StatusOr<jinja::Rendering> TemplateProgram::RunToEnd(
    const Conversation& conversation) const {
  ASSIGN_OR_RETURN(jinja::Rendering rendering, Run(conversation, false));
  const std::vector<Message>& messages = conversation.messages;
  if (layout_.is_ended_by_next_turn() && !messages.empty() &&
      messages.back().role == "assistant" &&
      !messages.back().fields["tool_calls"].Truth())
    rendering.text += layout_.end_of_turn();
  return rendering;
}

absl::StatusOr<TurnLayout> TemplateProgram::ProbeLayout(
    const Value& variables) const {
  return TurnLayout::Probe(
      [&](Conversation conversation, bool prompt) {
        conversation.variables = variables;
        return Run(conversation, prompt);
      },
      program_.name);
}

absl::StatusOr<std::vector<Range>> TemplateProgram::TrainedSpans(
    const Conversation& conversation, const jinja::Rendering& rendering) const {
  if (program_.has_generation)
    return GeneratedSpans(rendering, conversation.messages, program_.name);
  if (!conversation.variables.Truth())
    return ReplySpans(rendering, conversation.messages, layout_, program_.name);
  // A variable such as enable_thinking changes the generation prompt.
  ASSIGN_OR_RETURN(const TurnLayout layout,
                   ProbeLayout(conversation.variables));
  return ReplySpans(rendering, conversation.messages, layout, program_.name);
}

void TemplateProgram::NoteUnreadKeys(const Conversation& conversation,
                                     Findings& findings) const {
  const auto note = [&](std::string_view key, std::string_view owner) {
    Finding finding = {Finding::Kind::kUnusedKey,
                       fmt::format("\"{}\" of {}", Excerpt(key), owner)};
    if (findings.size() < kMostFindings &&
        std::ranges::count(findings, finding) == 0)
      findings.push_back(std::move(finding));
  };
  const auto is_mentioned = [&](std::string_view key) {
    return std::ranges::any_of(
        std::array{".{}", "'{}'", "\"{}\""}, [&](const char* spelling) {
          return source_.find(fmt::format(fmt::runtime(spelling), key)) !=
                 std::string::npos;
        });
  };
  for (const Message& message : conversation.messages) {
    for (const Value& key : message.fields.keys()) {
      if (!IsKnownMessageKey(key.text()) && !is_mentioned(key.text()))
        note(key.text(), "a message");
    }
  }
  for (const Value& key : conversation.variables.keys()) {
    if (!Reads(key.text())) note(key.text(), "chat_template_kwargs");
  }
}

}  // namespace lockstep
