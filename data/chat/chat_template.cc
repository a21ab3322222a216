#include "data/chat/chat_template.h"

#include <algorithm>

#include "base/file.h"
#include "base/text.h"
#include "data/chat/interpreter.h"
#include "data/chat/named_templates.h"
#include "data/chat/turn_layout.h"
#include "data/chat/value_parser.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxConfigBytes = 64 << 20;

// The message as transformers passes it: without null fields, and with its
// reasoning under each name that templates use. Borrows from `message`.
Value ToValue(const Message& message) {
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
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (!reasoning.has_value()) reasoning = message.fields[name];
  }
  add("thinking", reasoning);
  add("role", Value::View(message.role));
  if (message.content) add("content", Value::View(*message.content));
  for (size_t i = 0; i < message.fields.keys().size(); ++i) {
    add(message.fields.keys()[i].text(), message.fields.items()[i]);
  }
  add("reasoning_content", reasoning);
  return Value::Dict(std::move(keys), std::move(values));
}

absl::StatusOr<jinja::Rendering> Run(const jinja::Program& program,
                                     const SpecialTokens& tokens,
                                     const Conversation& conversation,
                                     bool add_generation_prompt) {
  std::vector<Value> messages;
  messages.reserve(conversation.messages.size());
  for (const Message& message : conversation.messages) {
    messages.push_back(ToValue(message));
  }
  const auto token = [](const std::string& text) {
    return text.empty() ? Value() : Value::View(text);
  };
  const Value& tools = conversation.tools;
  const jinja::Input inputs[] = {
      {"messages", Value::List(std::move(messages))},
      {"tools", tools.has_value() ? tools : Value::None()},
      {"documents", Value::None()},
      {"add_generation_prompt", Value::Bool(add_generation_prompt)},
      {"bos_token", token(tokens.bos)},
      {"eos_token", token(tokens.eos)}};
  return jinja::RunProgram(program, inputs);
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
    if (reply->size() > 0) spans.push_back(*reply);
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

absl::StatusOr<ChatTemplate> ParseFile(const std::string& path,
                                       SpecialTokens tokens) {
  ASSIGN_OR_RETURN(std::string source,
                   ReadTextFile(path, jinja::kMaxTemplateBytes));
  return ChatTemplate::Parse(std::move(source), path, std::move(tokens));
}

// The source in a tokenizer_config.json, which may list several by name.
absl::StatusOr<std::optional<std::string>> ConfiguredSource(
    const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, kMaxConfigBytes));
  ASSIGN_OR_RETURN(const Value config, ParseValue(text, path));
  const Value& entry = config["chat_template"];
  if (!entry.Truth()) return std::nullopt;
  if (entry.is_string()) return std::string(entry.text());
  for (const Value& choice : entry.items()) {
    if (choice["name"].text() == "default" && choice["template"].is_string()) {
      return std::string(choice["template"].text());
    }
  }
  return InvalidArgument(
      "{}: chat_template is neither a string nor a list with a template named "
      "\"default\". Choose a template with data.chat_template.",
      path);
}

}  // namespace

struct ChatTemplate::Compiled {
  std::string source;
  SpecialTokens tokens;
  jinja::Program program;
  TurnLayout layout;
  bool reads_tool_calls = false;
};

absl::StatusOr<ChatTemplate> ChatTemplate::Parse(
    std::string source, std::string_view name_for_errors,
    SpecialTokens tokens) {
  ASSIGN_OR_RETURN(jinja::Program program,
                   jinja::ParseProgram(source, name_for_errors));
  const auto render = [&](const Conversation& conversation, bool prompt) {
    return Run(program, tokens, conversation, prompt);
  };
  ASSIGN_OR_RETURN(TurnLayout layout,
                   TurnLayout::Probe(render, name_for_errors));
  const bool reads_tool_calls = source.find("tool_calls") != std::string::npos;
  return ChatTemplate(std::make_shared<const Compiled>(
      Compiled{std::move(source), std::move(tokens), std::move(program),
               std::move(layout), reads_tool_calls}));
}

absl::StatusOr<std::optional<ChatTemplate>> ChatTemplate::Load(
    const std::string& folder, SpecialTokens tokens) {
  const std::string file = JoinPath(folder, "chat_template.jinja");
  if (PathExists(file)) {
    ASSIGN_OR_RETURN(ChatTemplate found, ParseFile(file, std::move(tokens)));
    return std::optional(std::move(found));
  }
  const std::string config = JoinPath(folder, "tokenizer_config.json");
  if (!PathExists(config)) return std::nullopt;
  ASSIGN_OR_RETURN(std::optional<std::string> source, ConfiguredSource(config));
  if (!source) return std::nullopt;
  ASSIGN_OR_RETURN(ChatTemplate found,
                   Parse(*std::move(source), config + " (chat_template)",
                         std::move(tokens)));
  return std::optional(std::move(found));
}

absl::StatusOr<ChatTemplate> ChatTemplate::Named(
    const std::string& name_or_path, SpecialTokens tokens) {
  if (std::optional<std::string> source = BuiltInTemplate(name_or_path)) {
    return Parse(*std::move(source), name_or_path + " template",
                 std::move(tokens));
  }
  if (!PathExists(name_or_path)) {
    return InvalidArgument(
        "There is no chat template \"{}\". Name chatml, plain or the path of a "
        ".jinja file.",
        name_or_path);
  }
  return ParseFile(name_or_path, std::move(tokens));
}

const std::string& ChatTemplate::source() const { return compiled_->source; }

const std::string& ChatTemplate::end_of_turn() const {
  return compiled_->layout.end_of_turn();
}

absl::StatusOr<TrainingText> ChatTemplate::RenderForTraining(
    const Conversation& conversation) const {
  const jinja::Program& program = compiled_->program;
  const std::vector<Message>& messages = conversation.messages;
  for (size_t i = 0; i < messages.size() && !compiled_->reads_tool_calls; ++i) {
    if (messages[i].fields["tool_calls"].Truth()) {
      return InvalidArgument(
          "message {} has tool calls, which {} would drop. Remove them, or set "
          "data.chat_template to one that prints them, such as chatml.",
          i + 1, program.name);
    }
  }
  ASSIGN_OR_RETURN(jinja::Rendering rendering,
                   Run(program, compiled_->tokens, conversation, false));
  ASSIGN_OR_RETURN(
      std::vector<Range> spans,
      program.has_generation
          ? GeneratedSpans(rendering, messages, program.name)
          : ReplySpans(rendering, messages, compiled_->layout, program.name));
  return TrainingText{std::move(rendering.text), std::move(spans)};
}

absl::StatusOr<std::string> ChatTemplate::RenderPrompt(
    std::string_view user_message) const {
  return Render({{{"user", std::string(user_message)}}}, true);
}

absl::StatusOr<std::string> ChatTemplate::Render(
    const Conversation& conversation, bool add_generation_prompt) const {
  ASSIGN_OR_RETURN(jinja::Rendering rendering,
                   Run(compiled_->program, compiled_->tokens, conversation,
                       add_generation_prompt));
  return std::move(rendering.text);
}

}  // namespace lockstep
