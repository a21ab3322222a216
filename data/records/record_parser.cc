#include "data/records/record_parser.h"

#include <algorithm>
#include <charconv>

#include "base/text.h"
#include "data/chat/python_string.h"
#include "data/chat/value_parser.h"
#include "data/records/turn_parser.h"

namespace lockstep {
namespace {

// A key that itself has dots in it wins over the path.
Value Follow(Value value, std::string_view path) {
  while (value.is_defined()) {
    if (value[path].is_defined()) return value[path];
    const std::string_view step = path.substr(0, path.find('.'));
    size_t index = 0;
    const auto [end, error] = std::from_chars(step.begin(), step.end(), index);
    const bool is_index = value.is_list() && error == std::errc() &&
                          end == step.end() && index < value.items().size();
    value = Value(is_index ? value.items()[index] : value[step]);
    if (step.size() == path.size()) break;
    path.remove_prefix(step.size() + 1);
  }
  return value;
}

std::string DescribeKeys(const Value& record) {
  constexpr size_t kMostKeys = 12;
  std::string list;
  for (size_t i = 0; i < std::min(kMostKeys, record.keys().size()); ++i) {
    list += fmt::format("{}\"{}\"", i == 0 ? "" : ", ",
                        RepairUtf8(record.keys()[i].text().substr(0, 40)));
    if (!record.items()[i].has_value()) list += " (null)";
  }
  if (record.keys().size() > kMostKeys) list += " and more";
  return list.empty() ? "it is empty" : "it has " + list;
}

absl::StatusOr<RecordFormat> DetectFormat(const Value& record) {
  const auto has = [&](std::string_view key) {
    return record[key].has_value();
  };
  std::vector<RecordFormat> fits;
  if (has("text")) fits.push_back(RecordFormat::kJsonText);
  if (has("messages")) fits.push_back(RecordFormat::kMessages);
  if (has("conversations")) fits.push_back(RecordFormat::kShareGpt);
  if (has("instruction") && has("output")) {
    fits.push_back(RecordFormat::kAlpaca);
  }
  if (has("prompt") && has("completion")) {
    fits.push_back(RecordFormat::kPromptCompletion);
  }
  if (fits.size() == 1) return fits[0];
  if (fits.empty()) {
    return InvalidArgument(
        "the record has no known shape: {}. It needs text, messages, "
        "conversations, instruction and output, or prompt and completion. Map "
        "other names under the source's `fields`.",
        DescribeKeys(record));
  }
  std::vector<std::string> names(fits.size());
  std::transform(fits.begin(), fits.end(), names.begin(),
                 [](RecordFormat format) { return NameOf(format); });
  return InvalidArgument(
      "the record could be {}: {}. Set the source's `format` to the one you "
      "mean.",
      ListAlternatives(names), DescribeKeys(record));
}

// One part of a record.
struct Field {
  std::string_view part;  // Its name under `fields`.
  std::string_view path;
  bool is_mapped = false;
  Value value;
};

// Reads a record's parts from where a FieldMap says they are.
class ExampleBuilder {
 public:
  ExampleBuilder(const Value& record, const FieldMap& fields)
      : record_(record), fields_(fields) {}

  absl::StatusOr<Example> Build(RecordFormat format) const {
    if (format == RecordFormat::kAlpaca) return Alpaca();
    if (format == RecordFormat::kPromptCompletion) return PromptCompletion();
    if (format == RecordFormat::kMessages) return Chat("messages");
    if (format == RecordFormat::kShareGpt) return Chat("conversations");
    ASSIGN_OR_RETURN(std::string text, Text(Find("text", fields_.text)));
    return Document{std::move(text)};
  }

 private:
  Field Find(std::string_view part, const std::optional<std::string>& mapped,
             std::string_view usual = {}) const {
    std::string_view path = usual.empty() ? part : usual;
    if (mapped) path = *mapped;
    return {part, path, mapped.has_value(), Follow(record_, path)};
  }

  absl::Status Require(const Field& field) const {
    if (field.value.is_defined()) return absl::OkStatus();
    return InvalidArgument(
        "the record has no \"{}\": {}. Add it, or set fields.{} to where it "
        "is.",
        field.path, DescribeKeys(record_), field.part);
  }

  absl::StatusOr<std::string> Text(const Field& field) const {
    RETURN_IF_ERROR(Require(field));
    if (field.value.is_string()) return std::string(field.value.text());
    // Unlike a fraction, an integer has only one spelling.
    if (field.value.kind() == Value::Kind::kInteger) {
      return std::to_string(field.value.integer());
    }
    return InvalidArgument(
        "\"{}\" is {}. Make it a string, or remove the record.", field.path,
        field.value.Describe());
  }

  // A mapped field must at least be null, or a misspelt path would pass.
  absl::StatusOr<std::string> OptionalText(const Field& field) const {
    if (field.is_mapped) RETURN_IF_ERROR(Require(field));
    return field.value.has_value() ? Text(field) : std::string();
  }

  absl::StatusOr<std::vector<Message>> Turns(const Field& field) const {
    RETURN_IF_ERROR(Require(field));
    return ParseTurns(field.value, field.path);
  }

  absl::StatusOr<Value> Tools() const {
    Value tools = record_["tools"];
    // Tables store schemas as JSON text, since they differ from row to row.
    if (tools.is_string() && tools.Truth()) {
      tools = ParseValue(tools.text(), "tools").value_or(tools);
    }
    if (!tools.Truth()) return Value();
    if (tools.is_list() &&
        std::all_of(tools.items().begin(), tools.items().end(),
                    [](const Value& tool) { return tool.is_dict(); })) {
      return tools;
    }
    return InvalidArgument(
        "\"tools\" is not a list of objects. List each tool's JSON schema.");
  }

  // Adds the record's system prompt and tools.
  absl::StatusOr<Example> Complete(std::vector<Message> messages) const {
    const Field field = Find("system", fields_.system);
    ASSIGN_OR_RETURN(std::string system, OptionalText(field));
    if (!system.empty() && messages.front().role != "system") {
      messages.insert(messages.begin(), {"system", std::move(system)});
    } else if (!system.empty() && messages.front().content != system) {
      return InvalidArgument(
          "\"{}\" differs from the record's system message. Keep only one.",
          field.path);
    }
    ASSIGN_OR_RETURN(Value tools, Tools());
    return Conversation{std::move(messages), std::move(tools)};
  }

  absl::StatusOr<Example> Chat(std::string_view usual_name) const {
    ASSIGN_OR_RETURN(std::vector<Message> messages,
                     Turns(Find("messages", fields_.messages, usual_name)));
    return Complete(std::move(messages));
  }

  // The exchanges that some Alpaca sets put before the instruction.
  absl::StatusOr<std::vector<Message>> History() const {
    const Value& history = record_["history"];
    std::vector<Message> messages;
    for (const Value& exchange : history.items()) {
      const std::span<const Value> pair = exchange.items();
      if (!exchange.is_list() || pair.size() != 2 || !pair[0].is_string() ||
          !pair[1].is_string()) {
        return InvalidArgument(
            "\"history\" must list [\"question\", \"answer\"] pairs. Rewrite "
            "or remove it.");
      }
      messages.push_back({"user", std::string(pair[0].text())});
      messages.push_back({"assistant", std::string(pair[1].text())});
    }
    return messages;
  }

  absl::StatusOr<Example> Alpaca() const {
    ASSIGN_OR_RETURN(std::string request,
                     Text(Find("instruction", fields_.instruction)));
    ASSIGN_OR_RETURN(const std::string input,
                     OptionalText(Find("input", fields_.input)));
    ASSIGN_OR_RETURN(std::string output, Text(Find("output", fields_.output)));
    if (!Strip(input).empty()) {
      request.append(request.empty() ? "" : "\n\n").append(input);
    }
    ASSIGN_OR_RETURN(std::vector<Message> messages, History());
    messages.push_back({"user", std::move(request)});
    messages.push_back({"assistant", std::move(output)});
    return Complete(std::move(messages));
  }

  absl::StatusOr<Example> PromptCompletion() const {
    const Field prompt = Find("prompt", fields_.prompt);
    const Field completion = Find("completion", fields_.completion);
    if (prompt.value.is_list() || completion.value.is_list()) {
      ASSIGN_OR_RETURN(std::vector<Message> messages, Turns(prompt));
      ASSIGN_OR_RETURN(std::vector<Message> replies, Turns(completion));
      for (Message& message : messages) message.trained = false;
      std::move(replies.begin(), replies.end(), std::back_inserter(messages));
      return Complete(std::move(messages));
    }
    if (fields_.system) {
      return InvalidArgument(
          "a prompt that is a string has no place for fields.system. Map "
          "instruction and output instead, which use the chat template.");
    }
    Completion pair;
    ASSIGN_OR_RETURN(pair.prompt, Text(prompt));
    ASSIGN_OR_RETURN(pair.completion, Text(completion));
    return pair;
  }

  const Value& record_;
  const FieldMap& fields_;
};

absl::StatusOr<Example> ToExample(const Value& record,
                                  const RecordOptions& options) {
  ASSIGN_OR_RETURN(RecordFormat format, ImpliedFormat(options));
  if (format == RecordFormat::kAuto) {
    ASSIGN_OR_RETURN(format, DetectFormat(record));
  }
  return ExampleBuilder(record, options.fields).Build(format);
}

}  // namespace

absl::StatusOr<Example> ParseRecord(const RawRecord& record,
                                    const RecordOptions& options,
                                    std::string_view path) {
  if (record.is_plain_text) return Document{record.bytes};
  ASSIGN_OR_RETURN(const Value value,
                   ParseValue(record.bytes, path, record.line));
  absl::StatusOr<Example> example = ToExample(value, options);
  if (example.ok()) return example;
  return WithContext(fmt::format("{}:{}", path, record.line), example.status());
}

}  // namespace lockstep
