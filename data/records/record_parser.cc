#include "data/records/record_parser.h"

#include <algorithm>

#include "base/text.h"
#include "data/jinja/python_string.h"
#include "data/jinja/value_parser.h"
#include "data/records/preference_record.h"
#include "data/records/record_flags.h"
#include "data/records/record_keys.h"
#include "data/records/record_shape.h"
#include "data/records/stored_values.h"
#include "data/records/turn_parser.h"

namespace lockstep {
namespace {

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
  ExampleBuilder(const Value& record, const FieldMap& fields, bool is_csv,
                 Findings& findings)
      : record_(record),
        keys_(record),
        fields_(fields),
        is_csv_(is_csv),
        findings_(findings) {}

  absl::StatusOr<Example> Build(RecordFormat format) {
    ASSIGN_OR_RETURN(Example example, Read(format));
    RefuseChangedMeaning(keys_, answers_, findings_);
    keys_.NoteUnused(findings_);
    return example;
  }

 private:
  absl::StatusOr<Example> Read(RecordFormat format) {
    if (format == RecordFormat::kAlpaca) return Alpaca();
    if (format == RecordFormat::kPromptCompletion) return PromptCompletion();
    if (format == RecordFormat::kMessages) return Chat("messages");
    if (format == RecordFormat::kShareGpt) return Chat("conversations");
    if (format == RecordFormat::kTokenIds) {
      ASSIGN_OR_RETURN(Tokenized tokenized, ParseTokenized(keys_));
      return tokenized;
    }
    const Field field = Find("text", fields_.text);
    // A blank cell may be an empty document, which is left out and counted.
    if (is_csv_ && field.value.kind() == Value::Kind::kNone) return Document{};
    ASSIGN_OR_RETURN(std::string text, Text(field));
    return Document{std::move(text)};
  }

  Field Find(std::string_view part, const std::optional<std::string>& mapped,
             std::string_view usual = {}) {
    std::string_view path = usual.empty() ? part : usual;
    if (mapped) path = *mapped;
    return {part, path, mapped.has_value(), keys_.Take(path)};
  }

  // Unless it is mapped, it may also go by `alias`, and be in any case.
  Field FindOptional(std::string_view part,
                     const std::optional<std::string>& mapped,
                     std::string_view alias) {
    Field field = Find(part, mapped);
    for (const std::string_view name : {part, alias}) {
      if (mapped || !IsFiller(field.value) || !keys_.Peek(name).is_string())
        continue;
      field = {part, name, false, keys_.TakeAnyCase(name)};
    }
    return field;
  }

  void RefuseBeside(std::initializer_list<std::string_view> keys,
                    std::string_view other, std::string_view advice) {
    for (const std::string_view key : keys) {
      if (!UnwrapCell(keys_.TakeAnyCase(key)).Truth()) continue;
      findings_.push_back({Finding::Kind::kRefusal,
                           fmt::format("with `{}` beside {}", key, other),
                           std::string(advice)});
    }
  }

  absl::Status Require(const Field& field) const {
    if (field.value.is_defined()) return absl::OkStatus();
    return InvalidArgument(
        "the record has no \"{}\": {}. Add it, or set fields.{} to where it "
        "is.",
        field.path, keys_.Describe(), field.part);
  }

  absl::Status RequireValue(const Field& field) const {
    RETURN_IF_ERROR(Require(field));
    if (field.value.has_value()) return absl::OkStatus();
    return InvalidArgument(
        "\"{}\" is {}: {}. Fill it in, remove the record, or set "
        "`data.bad_records: skip`.",
        field.path, is_csv_ ? "blank" : "missing", keys_.Describe());
  }

  absl::StatusOr<std::string> Text(const Field& field) const {
    RETURN_IF_ERROR(RequireValue(field));
    if (field.value.is_string()) return std::string(field.value.text());
    // Unlike a fraction, an integer has only one spelling.
    if (field.value.kind() == Value::Kind::kInteger) {
      return std::to_string(field.value.integer());
    }
    RETURN_IF_ERROR(RefuseWholeTable(record_));
    return InvalidArgument(
        "\"{}\" is {}. Make it a string, or remove the record.", field.path,
        field.value.Describe());
  }

  // A mapped field must at least be null, or a misspelt path would pass.
  absl::StatusOr<std::string> OptionalText(const Field& field) const {
    if (field.is_mapped) RETURN_IF_ERROR(Require(field));
    return field.value.has_value() ? Text(field) : std::string();
  }

  absl::StatusOr<std::string> AnswerText(const Field& field) {
    ASSIGN_OR_RETURN(std::string text, Text(field));
    if (text.empty())
      findings_.push_back({Finding::Kind::kNotice,
                           "with an empty answer, which teaches the model to "
                           "say nothing"});
    return text;
  }

  // With its value as a list of messages, if it holds any.
  absl::StatusOr<Field> WithTurns(Field field) {
    RETURN_IF_ERROR(RequireValue(field));
    ASSIGN_OR_RETURN(field.value, TurnsOrText(field.value, field.path));
    is_padded_ = is_padded_ || ShowsPadding(field.value);
    return field;
  }

  absl::StatusOr<std::vector<Message>> Turns(const Field& field) {
    if (!field.value.is_list()) RETURN_IF_ERROR(RefuseWholeTable(record_));
    return ParseTurns(field.value, field.path, findings_);
  }

  // OpenAI's older `functions` lists the schemas without their wrapper.
  absl::StatusOr<Value> Tools() {
    std::vector<Value> tools;
    for (const std::string_view key : {"tools", "functions"}) {
      Value list = UnwrapCell(keys_.Peek(key));
      if (list.is_list()) {
        std::vector<Value> schemas;
        for (const Value& tool : list.items())
          schemas.push_back(UnwrapSchema(tool));
        list = Value::List(std::move(schemas));
      }
      // In a dataset about code, `functions` may be anything.
      if (key == "functions" &&
          (list.items().empty() || !list.items()[0].is_dict()))
        continue;
      keys_.TakeAnyCase(key);
      if (!list.Truth()) continue;
      if (!list.is_list() ||
          !std::ranges::all_of(list.items(), &Value::is_dict)) {
        return InvalidArgument(
            "\"{}\" is not a list of objects. List each tool's JSON schema.",
            key);
      }
      for (const Value& tool : list.items()) {
        tools.push_back(key == "tools" || tool["function"].is_dict()
                            ? tool
                            : Value()
                                  .With("type", Value::View("function"))
                                  .With("function", tool));
      }
    }
    return tools.empty() ? Value() : Value::List(std::move(tools));
  }

  absl::StatusOr<Value> Variables() {
    const Value given = UnwrapCell(keys_.TakeAnyCase("chat_template_kwargs"));
    if (!given.Truth()) return Value();
    if (!given.is_dict()) {
      return InvalidArgument(
          "\"chat_template_kwargs\" is {}. Make it an object.",
          given.Describe());
    }
    std::vector<Value> names;
    std::vector<Value> values;
    for (size_t i = 0; i < given.keys().size(); ++i) {
      if (!given.items()[i].has_value()) continue;
      names.push_back(given.keys()[i]);
      values.push_back(given.items()[i]);
    }
    return Value::Dict(std::move(names), std::move(values));
  }

  // Adds what the record has for the template besides its messages.
  absl::StatusOr<Example> Complete(std::vector<Message> messages) {
    const Field field = FindOptional("system", fields_.system, "system_prompt");
    ASSIGN_OR_RETURN(std::string system, OptionalText(field));
    if (!system.empty() && messages.front().role != "system") {
      messages.insert(messages.begin(), {"system", std::move(system)});
    } else if (!system.empty() && messages.front().content != system) {
      return InvalidArgument(
          "\"{}\" differs from the record's system message. Keep only one.",
          field.path);
    }
    Conversation conversation = {std::move(messages)};
    ASSIGN_OR_RETURN(conversation.tools, Tools());
    ASSIGN_OR_RETURN(conversation.variables, Variables());
    if (UnwrapCell(keys_.Peek("documents")).is_list()) {
      conversation.documents = UnwrapCell(keys_.TakeAnyCase("documents"));
    }
    RefuseBeside({"history"}, "a list of messages",
                 "Make it the first messages of that list.");
    if (is_padded_ || ShowsPadding(conversation.tools)) {
      conversation.tools = WithoutNullMembers(conversation.tools);
      conversation.documents = WithoutNullMembers(conversation.documents);
      for (Message& message : conversation.messages)
        message.fields = WithoutNullMembers(message.fields);
    }
    return conversation;
  }

  absl::StatusOr<Example> Chat(std::string_view usual_name) {
    const Field field = Find("messages", fields_.messages, usual_name);
    answers_ = field.value;
    ASSIGN_OR_RETURN(const Field listed, WithTurns(field));
    ASSIGN_OR_RETURN(std::vector<Message> messages, Turns(listed));
    return Complete(std::move(messages));
  }

  // The exchanges that some Alpaca sets put before the instruction.
  absl::StatusOr<std::vector<Message>> History() {
    const Value history = UnwrapCell(keys_.TakeAnyCase("history"));
    std::vector<Message> messages;
    for (const Value& exchange : history.is_list() || !history.Truth()
                                     ? history.items()
                                     : std::span(&history, 1)) {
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

  absl::StatusOr<Example> Alpaca() {
    const Field instruction = Find("instruction", fields_.instruction);
    const Field context = FindOptional("input", fields_.input, "context");
    // The input alone may be the question.
    ASSIGN_OR_RETURN(std::string request,
                     instruction.value.is_defined() && context.value.Truth()
                         ? OptionalText(instruction)
                         : Text(instruction));
    const Field answer = Find("output", fields_.output);
    answers_ = answer.value;
    ASSIGN_OR_RETURN(std::string output, AnswerText(answer));
    ASSIGN_OR_RETURN(const std::string input, OptionalText(context));
    if (!fields_.input)
      RefuseBeside({"context"},
                   "an instruction that cannot take it as its input",
                   "Set fields.input to the one text that belongs after the "
                   "instruction.");
    if (!Strip(input).empty()) {
      request.append(request.empty() ? "" : "\n\n").append(input);
    }
    ASSIGN_OR_RETURN(std::vector<Message> messages, History());
    messages.push_back({"user", std::move(request)});
    messages.push_back({"assistant", std::move(output)});
    return Complete(std::move(messages));
  }

  // Beside messages, text is one message of `role`.
  absl::StatusOr<std::vector<Message>> TurnsOrOne(const Field& field,
                                                  const Field& other,
                                                  const char* role) {
    if (field.value.is_list() || other.value.items().empty() ||
        !other.value.items()[0].Truth())
      return Turns(field);
    ASSIGN_OR_RETURN(std::string text, Text(field));
    return std::vector<Message>{{role, std::move(text)}};
  }

  absl::StatusOr<Example> PromptCompletion() {
    ASSIGN_OR_RETURN(const Field prompt,
                     WithTurns(Find("prompt", fields_.prompt)));
    const Field answer = Find("completion", fields_.completion);
    answers_ = answer.value;
    ASSIGN_OR_RETURN(const Field completion, WithTurns(answer));
    if (prompt.value.is_list() || completion.value.is_list()) {
      ASSIGN_OR_RETURN(std::vector<Message> messages,
                       TurnsOrOne(prompt, completion, "user"));
      ASSIGN_OR_RETURN(std::vector<Message> replies,
                       TurnsOrOne(completion, prompt, "assistant"));
      // The completion may be the whole conversation.
      const auto repeated = std::ranges::search(replies, messages);
      if (replies.front().role != "assistant" &&
          repeated.end() != replies.end()) {
        messages.assign(replies.begin(), repeated.end());
        replies.erase(replies.begin(), repeated.end());
      }
      for (Message& message : messages) message.trained = false;
      std::move(replies.begin(), replies.end(), std::back_inserter(messages));
      return Complete(std::move(messages));
    }
    if (fields_.system) {
      return InvalidArgument(
          "a prompt that is a string has no place for fields.system. Map "
          "instruction and output instead, which use the chat template.");
    }
    RefuseBeside(
        {"system", "system_prompt", "history", "tools", "functions"},
        "a prompt that is a string, which has no place for it",
        "Put it in the prompt, or map the prompt and completion as "
        "fields.instruction and fields.output, which use the chat template.");
    Completion pair;
    ASSIGN_OR_RETURN(pair.prompt, Text(prompt));
    ASSIGN_OR_RETURN(pair.completion, AnswerText(completion));
    return pair;
  }

  const Value& record_;
  RecordKeys keys_;
  const FieldMap& fields_;
  const bool is_csv_;
  Findings& findings_;
  bool is_padded_ = false;  // Its nulls are a table's, and not its own.
  Value answers_;  // What the trained text of a chat or completion came from.
};

absl::StatusOr<Example> ToExample(const Value& record,
                                  const RecordOptions& options, bool is_csv,
                                  Findings& findings) {
  ASSIGN_OR_RETURN(RecordFormat format, ImpliedFormat(options));
  if (format == RecordFormat::kAuto) {
    ASSIGN_OR_RETURN(format, DetectFormat(record));
  }
  return ExampleBuilder(record, options.fields, is_csv, findings).Build(format);
}

absl::StatusOr<std::vector<Example>> ToPair(const Value& record,
                                            const FieldMap& fields, bool is_csv,
                                            Findings& findings) {
  ASSIGN_OR_RETURN(const AnswerRecords split,
                   SplitPreference(record, fields, findings));
  std::vector<Example> pair;
  for (const Value& answer : split.records) {
    ASSIGN_OR_RETURN(pair.emplace_back(),
                     ToExample(answer, split.options, is_csv, findings));
  }
  return pair;
}

absl::StatusOr<Value> ParseJsonRecord(const RawRecord& record,
                                      const std::string& path,
                                      Findings& findings) {
  RETURN_IF_ERROR(record.damage);
  std::string repeated_key;
  ASSIGN_OR_RETURN(Value value,
                   ParseValue(record.bytes, path, record.line, &repeated_key));
  if (!repeated_key.empty())
    findings.push_back({Finding::Kind::kUnusedKey,
                        fmt::format("all but the last \"{}\" of an object",
                                    Excerpt(repeated_key))});
  return value;
}

}  // namespace

absl::StatusOr<Example> ParseRecord(const RawRecord& record,
                                    const RecordOptions& options,
                                    const std::string& path,
                                    Findings& findings) {
  if (record.is_plain_text) return Document{record.bytes};
  ASSIGN_OR_RETURN(const Value value, ParseJsonRecord(record, path, findings));
  absl::StatusOr<Example> example =
      ToExample(value, options, record.is_csv, findings);
  if (example.ok()) return example;
  return WithContext(PlaceOfRecord(path, record.line), example.status());
}

absl::StatusOr<std::vector<Example>> ParsePair(const RawRecord& record,
                                               const FieldMap& fields,
                                               const std::string& path,
                                               Findings& findings) {
  ASSIGN_OR_RETURN(const Value value, ParseJsonRecord(record, path, findings));
  absl::StatusOr<std::vector<Example>> pair =
      ToPair(value, fields, record.is_csv, findings);
  if (pair.ok()) return pair;
  return WithContext(PlaceOfRecord(path, record.line), pair.status());
}

}  // namespace lockstep
