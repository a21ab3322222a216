#include "data/records/turn_parser.h"

#include <algorithm>

#include "base/text.h"
#include "data/jinja/python_string.h"
#include "data/records/record_flags.h"
#include "data/records/stored_values.h"

namespace lockstep {
namespace {

// A turn whose content is a tool call as JSON.
constexpr std::string_view kCallRole = "function_call";

constexpr std::pair<std::string_view, std::string_view> kRoles[] = {
    {"user", "user"},
    {"assistant", "assistant"},
    {"system", "system"},
    {"tool", "tool"},
    {"human", "user"},
    {"gpt", "assistant"},
    {"chatgpt", "assistant"},
    {"model", "assistant"},
    {"developer", "system"},
    {"observation", "tool"},
    {"ipython", "tool"},
    {"function", "tool"},
    {"function_response", "tool"},
    {"tool_response", "tool"},
    {"function_call", kCallRole},
    {"tool_call", kCallRole}};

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
      Excerpt(role.text()));
}

// OpenAI has a part's payload under its type's name, and LLaMA-Factory under
// "value".
std::string_view PayloadKey(const Value& part) {
  if (part["text"].has_value()) return "text";
  return part["value"].has_value() ? "value" : part["type"].text();
}

bool IsTextPart(const Value& part) {
  const std::string_view type = part["type"].text();
  return (type == "text" || type == "input_text" || type == "output_text") &&
         part[PayloadKey(part)].is_string();
}

// Reads one turn.
class TurnReader {
 public:
  TurnReader(const Value& turn, Findings& findings)
      : turn_(turn),
        findings_(findings),
        role_key_(turn["role"].has_value() ? "role" : "from"),
        content_key_(turn["content"].has_value() ? "content" : "value") {}

  absl::StatusOr<Message> Read() {
    ASSIGN_OR_RETURN(message_.role, ParseRole(turn_[role_key_]));
    RETURN_IF_ERROR(ReadContent(turn_[content_key_]));
    RETURN_IF_ERROR(ReadCalls());
    if (!turn_[content_key_].has_value() && calls_.empty()) {
      return InvalidArgument(
          "it has no content. Add a \"content\" string, or remove the "
          "message.");
    }
    ReadFlags();
    RefuseMedia(turn_, findings_);
    CollectFields();
    return std::move(message_);
  }

 private:
  // Leaves the content unset for a null, and for a tool's result as JSON.
  absl::Status ReadContent(const Value& content) {
    if (!content.has_value()) return absl::OkStatus();
    if (message_.role == kCallRole) {
      message_ = {"assistant", ""};
      return AddFunctions(content, "its content");
    }
    const bool is_text_parts = content.is_list() && content.Truth() &&
                               std::ranges::all_of(content.items(), IsTextPart);
    if (content.is_string()) {
      message_.content = content.text();
    } else if (message_.role == "tool" && !is_text_parts) {
      data_ = content;
    } else if (content.kind() == Value::Kind::kInteger) {
      message_.content = std::to_string(content.integer());
    } else if (content.is_list()) {
      message_.content.emplace();
      for (const Value& part : content.items()) RETURN_IF_ERROR(ReadPart(part));
    } else {
      return NotOnlyText(content.Describe());
    }
    return absl::OkStatus();
  }

  static absl::Status NotOnlyText(std::string_view what) {
    return InvalidArgument(
        "its content is {} and not only text. Use a string, or parts like "
        "{{\"type\": \"text\", \"text\": \"...\"}}.",
        what);
  }

  absl::Status ReadPart(const Value& part) {
    const std::string_view type = part["type"].text();
    const Value& payload = part[PayloadKey(part)];
    if (IsTextPart(part)) {
      *message_.content += payload.text();
    } else if ((type == "reasoning" || type == "thinking") &&
               payload.is_string()) {
      reasoning_ += payload.text();
    } else if (type == "tool_call") {
      RETURN_IF_ERROR(AddFunctions(payload, "its tool_call part"));
    } else if (type == "text" && !payload.has_value()) {
      return InvalidArgument(
          "its content has a part of type \"text\" with no text. Add a "
          "\"text\" string, or remove the part.");
    } else {
      return NotOnlyText(
          fmt::format("a list with a part of type \"{}\",", Excerpt(type)));
    }
    part_flags_.push_back(ReadTrainFlags(part, findings_));
    for (const Value& key : part.keys()) {
      if (key.text() == "type" || key.text() == PayloadKey(part) ||
          IsTrainFlag(key.text()) || IsFiller(part[key.text()]) ||
          findings_.size() >= kMostFindings)
        continue;
      findings_.push_back(
          {Finding::Kind::kUnusedKey,
           fmt::format("\"{}\" of a content part", Excerpt(key.text()))});
    }
    return absl::OkStatus();
  }

  // `given` is {name, arguments} or a list of those, perhaps as JSON text.
  absl::Status AddFunctions(const Value& given, std::string_view where) {
    const Value functions = UnwrapCell(given);
    for (const Value& function : functions.is_list() && functions.Truth()
                                     ? functions.items()
                                     : std::span(&functions, 1)) {
      if (!function["name"].is_string()) {
        return InvalidArgument(
            "{} is not a tool call. Write it as the JSON {{\"name\": \"...\", "
            "\"arguments\": {{...}}}}.",
            where);
      }
      calls_.push_back(Value()
                           .With("type", Value::View("function"))
                           .With("function", function));
    }
    return absl::OkStatus();
  }

  absl::Status ReadCalls() {
    const Value calls = UnwrapCell(turn_["tool_calls"]);
    if (calls.Truth() && !calls.is_list()) {
      return InvalidArgument("its tool_calls is {}. Make it a list.",
                             calls.Describe());
    }
    for (const Value& call : calls.items()) calls_.push_back(UnwrapCell(call));
    const Value& call = turn_["function_call"];
    const auto repeats_it = [&](const Value& other) {
      return other["function"] == call;
    };
    if (!call.Truth() || std::ranges::any_of(calls_, repeats_it))
      return absl::OkStatus();
    return AddFunctions(call, "its function_call");
  }

  void ReadFlags() {
    const std::optional<bool> own = ReadTrainFlags(turn_, findings_);
    const auto marked = [&](bool flag) {
      return std::ranges::count(part_flags_, std::optional(flag));
    };
    message_.trained = own.value_or(true);
    if (message_.role != "assistant") {
      if (own != true && marked(true) == 0) return;
      findings_.push_back({Finding::Kind::kNotice,
                           "with a message that is marked to be trained but is "
                           "not the assistant's",
                           "Only the assistant's messages are trained."});
    } else if (marked(false) > 0 && marked(false) == std::ssize(part_flags_) &&
               own != true) {
      message_.trained = false;
    } else if (marked(!message_.trained) > 0) {
      findings_.push_back(
          {Finding::Kind::kRefusal,
           "with a message that is marked to be trained only in part",
           "A message is trained whole or not at all: put `weight` on the "
           "message."});
    }
  }

  void CollectFields() {
    std::vector<Value> keys;
    std::vector<Value> values;
    const auto add = [&](Value key, Value value) {
      keys.push_back(std::move(key));
      values.push_back(std::move(value));
    };
    if (data_.has_value()) add(Value::View("content"), data_);
    for (size_t i = 0; i < turn_.keys().size(); ++i) {
      const std::string_view key = turn_.keys()[i].text();
      // Tables fill the columns that a turn lacks with null or an empty list.
      const bool is_filler = !turn_.items()[i].has_value() ||
                             (key == "tool_calls" && calls_.empty());
      if (is_filler || key == role_key_ || key == content_key_ ||
          key == "function_call" || IsTrainFlag(key))
        continue;
      add(turn_.keys()[i], turn_.items()[i]);
    }
    if (!calls_.empty())
      add(Value::View("tool_calls"), Value::List(std::move(calls_)));
    if (!reasoning_.empty()) {
      add(Value::View("reasoning_content"),
          Value::String(std::string(turn_["reasoning_content"].text()) +
                        reasoning_));
    }
    if (!keys.empty())
      message_.fields = Value::Dict(std::move(keys), std::move(values));
  }

  const Value& turn_;
  Findings& findings_;
  const std::string_view role_key_;
  const std::string_view content_key_;
  Message message_;
  Value data_;  // A tool's result that is not text.
  std::string reasoning_;
  std::vector<Value> calls_;
  std::vector<std::optional<bool>> part_flags_;
};

}  // namespace

bool IsKnownRole(const Value& role) { return ParseRole(role).ok(); }

absl::StatusOr<std::vector<Message>> ParseTurns(const Value& turns,
                                                std::string_view name,
                                                Findings& findings) {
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
    absl::StatusOr<Message> message = TurnReader(turn, findings).Read();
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
