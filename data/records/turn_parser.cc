#include "data/records/turn_parser.h"

#include <algorithm>

#include "base/text.h"
#include "data/chat/python_string.h"

namespace lockstep {
namespace {

constexpr std::pair<std::string_view, std::string_view> kRoles[] = {
    {"user", "user"},         {"assistant", "assistant"},
    {"system", "system"},     {"tool", "tool"},
    {"human", "user"},        {"gpt", "assistant"},
    {"chatgpt", "assistant"}, {"model", "assistant"},
    {"developer", "system"},  {"observation", "tool"},
    {"ipython", "tool"}};

// An unknown role is refused, since its turns would silently go untrained.
absl::StatusOr<std::string> ParseRole(const Value& role) {
  if (!role.is_string()) {
    return InvalidArgument(
        "it has no role. Write {{\"role\": \"user\", \"content\": \"...\"}} or "
        "{{\"from\": \"human\", \"value\": \"...\"}}.");
  }
  const std::string name = ChangeCase(Strip(role.text()), LetterCase::kLower);
  for (const auto& [alias, meaning] : kRoles) {
    if (name == alias) return std::string(meaning);
  }
  return InvalidArgument(
      "the role \"{}\" is unknown. Use system, user, assistant or tool.",
      RepairUtf8(role.text().substr(0, 40)));
}

bool IsPartList(const Value& content) {
  return content.is_list() &&
         std::all_of(content.items().begin(), content.items().end(),
                     [](const Value& part) {
                       return part["type"].text() == "text" &&
                              part["text"].is_string();
                     });
}

// Leaves `message.content` unset for a null, and for a tool's result as JSON.
absl::Status ParseContent(const Value& content, Message& message) {
  const bool is_data = message.role == "tool" && content.has_value() &&
                       !(content.Truth() && IsPartList(content)) &&
                       !content.is_string();
  if (is_data || !content.has_value()) return absl::OkStatus();
  if (content.is_string()) {
    message.content = content.text();
  } else if (content.kind() == Value::Kind::kInteger) {
    message.content = std::to_string(content.integer());
  } else if (IsPartList(content)) {
    message.content.emplace();
    for (const Value& part : content.items()) {
      *message.content += part["text"].text();
    }
  } else {
    return InvalidArgument(
        "its content is {} and not only text. Use a string, or parts like "
        "{{\"type\": \"text\", \"text\": \"...\"}}.",
        content.Describe());
  }
  return absl::OkStatus();
}

absl::StatusOr<Message> ParseTurn(const Value& turn) {
  const std::string_view role_key = turn["role"].has_value() ? "role" : "from";
  const std::string_view content_key =
      turn["content"].has_value() ? "content" : "value";
  const Value& content = turn[content_key];
  const Value& calls = turn["tool_calls"];
  const Value& weight = turn["weight"];
  Message message;
  ASSIGN_OR_RETURN(message.role, ParseRole(turn[role_key]));
  RETURN_IF_ERROR(ParseContent(content, message));
  if (calls.Truth() && !calls.is_list()) {
    return InvalidArgument("its tool_calls is {}. Make it a list.",
                           calls.Describe());
  }
  if (!content.has_value() && !calls.Truth()) {
    return InvalidArgument(
        "it has no content. Add a \"content\" string, or remove the message.");
  }
  if (weight.has_value()) {
    if (weight != Value::Integer(0) && weight != Value::Integer(1)) {
      return InvalidArgument(
          "its weight is neither 0 nor 1. Use 0 to leave a turn untrained.");
    }
    message.trained = weight.Truth();
  }

  std::vector<Value> keys;
  std::vector<Value> values;
  if (content.has_value() && !message.content) {
    keys.push_back(Value::View("content"));
    values.push_back(content);
  }
  for (size_t i = 0; i < turn.keys().size(); ++i) {
    const std::string_view key = turn.keys()[i].text();
    // Tables fill the columns that a turn lacks with null or an empty list.
    const bool is_filler =
        !turn.items()[i].has_value() || (key == "tool_calls" && !calls.Truth());
    if (is_filler || key == role_key || key == content_key || key == "weight") {
      continue;
    }
    keys.push_back(turn.keys()[i]);
    values.push_back(turn.items()[i]);
  }
  if (!keys.empty()) {
    message.fields = Value::Dict(std::move(keys), std::move(values));
  }
  return message;
}

}  // namespace

absl::StatusOr<std::vector<Message>> ParseTurns(const Value& turns,
                                                std::string_view name) {
  if (!turns.is_list()) {
    return InvalidArgument("\"{}\" is {}. Make it a list of messages.", name,
                           turns.Describe());
  }
  if (turns.items().empty()) {
    return InvalidArgument("\"{}\" has no messages. Remove the record.", name);
  }
  std::vector<Message> messages;
  messages.reserve(turns.items().size());
  for (const Value& turn : turns.items()) {
    absl::StatusOr<Message> message = ParseTurn(turn);
    if (!message.ok()) {
      return WithContext(
          fmt::format("message {} of \"{}\"", messages.size() + 1, name),
          message.status());
    }
    messages.push_back(*std::move(message));
  }
  return messages;
}

}  // namespace lockstep
