#include "data/records/preference_record.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "data/records/pair_context.h"
#include "data/records/record_keys.h"
#include "data/records/record_shape.h"
#include "data/records/stored_values.h"

namespace lockstep {
namespace {

using Turns = std::vector<Value>;

Turns AsTurns(const Value& value, std::string_view role) {
  if (value.is_list()) return {value.items().begin(), value.items().end()};
  if (!value.has_value()) return {};
  return {Value().With("role", Value::View(role)).With("content", value)};
}

// What both start with, short of a space before the first difference.
size_t SharedBytes(std::string_view chosen, std::string_view rejected) {
  size_t shared = std::ranges::mismatch(chosen, rejected).in1 - chosen.begin();
  while (shared > 0 && shared < chosen.size() &&
         (chosen[shared] & 0xC0) == 0x80)
    --shared;
  return shared > 0 && chosen[shared - 1] == ' ' ? shared - 1 : shared;
}

// Whether the answer starts with the whole prompt, and goes on.
bool RepeatsPrompt(std::string_view answer, std::string_view prompt) {
  return !prompt.empty() && answer.size() > prompt.size() &&
         answer.starts_with(prompt) &&
         !(absl::ascii_isalnum(prompt.back()) &&
           absl::ascii_isalnum(answer[prompt.size()]));
}

class PreferenceSplitter {
 public:
  PreferenceSplitter(const Value& record, const FieldMap& fields,
                     Findings& findings)
      : record_(record), keys_(record), fields_(fields), findings_(findings) {}

  absl::StatusOr<AnswerRecords> Split() {
    ASSIGN_OR_RETURN(answers_[0], Answer("chosen", fields_.chosen));
    ASSIGN_OR_RETURN(answers_[1], Answer("rejected", fields_.rejected));
    for (const auto& mapped : {fields_.prompt, fields_.messages}) {
      if (mapped && !keys_.Take(*mapped).is_defined())
        return InvalidArgument(
            "the record has no \"{}\": {}. Correct the source's `fields`.",
            *mapped, keys_.Describe());
    }
    ASSIGN_OR_RETURN(const Value prompt, Prompt());
    const bool are_texts = !answers_[0].is_list() && !answers_[1].is_list();
    if (!prompt.has_value() && are_texts &&
        (fields_.instruction || record_["instruction"].has_value()))
      return Alpaca();
    return are_texts && !prompt.is_list() ? Completions(prompt) : Chats(prompt);
  }

 private:
  absl::StatusOr<AnswerRecords> Completions(Value prompt) {
    const std::string_view chosen = answers_[0].text();
    const std::string_view rejected = answers_[1].text();
    size_t cut = 0;
    if (!prompt.has_value()) {
      cut = SharedBytes(chosen, rejected);
      if (cut == 0) return NoPrompt();
      prompt = Value::String(std::string(chosen.substr(0, cut)));
      if (record_[fields_.prompt.value_or("prompt")].is_defined())
        findings_.push_back({Finding::Kind::kNotice,
                             "with an empty prompt, for which the start that "
                             "both answers share is taken"});
    } else if (RepeatsPrompt(chosen, prompt.text()) &&
               RepeatsPrompt(rejected, prompt.text())) {
      cut = prompt.text().size();
    }
    return WithPrompt(prompt,
                      {Value::String(std::string(chosen.substr(cut))),
                       Value::String(std::string(rejected.substr(cut)))});
  }

  absl::StatusOr<AnswerRecords> Chats(const Value& prompt) {
    ASSIGN_OR_RETURN(const PairOfTurns pair,
                     SeparatePrompt({AsTurns(prompt, "user"),
                                     {AsTurns(answers_[0], "assistant"),
                                      AsTurns(answers_[1], "assistant")}}));
    if (pair.prompt.empty()) return NoPrompt();
    return WithPrompt(Value::List(pair.prompt), {Value::List(pair.answers[0]),
                                                 Value::List(pair.answers[1])});
  }

  AnswerRecords WithPrompt(const Value& prompt,
                           const std::array<Value, 2>& answers) {
    const Value rest = Rest().With("prompt", prompt);
    return {{rest.With("completion", answers[0]),
             rest.With("completion", answers[1])},
            {.format = RecordFormat::kPromptCompletion,
             .fields = {.system = fields_.system}}};
  }

  const Value& Take(const std::string& path) {
    taken_.push_back(
        record_[path].is_defined() ? path : path.substr(0, path.find('.')));
    return keys_.Take(path);
  }

  absl::StatusOr<Value> Answer(const std::string& part,
                               const std::optional<std::string>& mapped) {
    const std::string path = mapped.value_or(part);
    ASSIGN_OR_RETURN(Value answer, TurnsOrText(Take(path), path));
    // As a spreadsheet's cell would give it.
    if (answer.kind() == Value::Kind::kInteger)
      return Value::String(std::to_string(answer.integer()));
    if (answer.is_string() || (answer.is_list() && !answer.items().empty()))
      return answer;
    RETURN_IF_ERROR(RefuseWholeTable(record_));
    return InvalidArgument(
        "as a preference pair, the record needs text or messages in \"{}\", "
        "but {}. Add them, or set fields.{} to where they are.",
        path, keys_.Describe(), part);
  }

  // Beside two whole conversations, `messages` or a prompt that is text only
  // repeats them, perhaps in other words.
  absl::StatusOr<Value> Prompt() {
    const bool are_whole = std::ranges::all_of(answers_, IsWholeConversation);
    if (fields_.messages || fields_.prompt) {
      const std::string path =
          fields_.messages.value_or(fields_.prompt.value_or(""));
      ASSIGN_OR_RETURN(Value mapped, TurnsOrText(Take(path), path));
      if (mapped.is_list() || !are_whole) return mapped;
    }
    for (const std::string key : {"prompt", "conversations", "messages"}) {
      ASSIGN_OR_RETURN(Value value, TurnsOrText(record_[key], key));
      if (IsFiller(value) ||
          (are_whole && (key == "messages" || !value.is_list())))
        continue;
      Take(key);
      return value;
    }
    return Value();
  }

  absl::Status NoPrompt() const {
    return InvalidArgument(
        "the record has no prompt, and its answers start differently: {}. Set "
        "fields.prompt, fields.messages or fields.instruction to where it is.",
        keys_.Describe());
  }

  AnswerRecords Alpaca() {
    const Value rest = Rest();
    return {
        {rest.With("output", answers_[0]), rest.With("output", answers_[1])},
        {.format = RecordFormat::kAlpaca,
         .fields = {.instruction = fields_.instruction,
                    .input = fields_.input,
                    .system = fields_.system}}};
  }

  // The record without what has been taken, or is about to be replaced.
  Value Rest() {
    std::vector<Value> keys;
    std::vector<Value> values;
    for (size_t i = 0; i < record_.keys().size(); ++i) {
      const std::string_view key = record_.keys()[i].text();
      if (std::ranges::count(taken_, key) > 0) continue;
      const bool is_mapped = key == fields_.instruction || key == fields_.input;
      if (!is_mapped && (key == "prompt" || key == "completion" ||
                         key == "output" || key == "chosen")) {
        if (!IsFiller(record_.items()[i]))
          findings_.push_back(
              {Finding::Kind::kUnusedKey, fmt::format("\"{}\"", key)});
        continue;
      }
      keys.push_back(record_.keys()[i]);
      values.push_back(record_.items()[i]);
    }
    return Value::Dict(std::move(keys), std::move(values));
  }

  const Value& record_;
  RecordKeys keys_;
  const FieldMap& fields_;
  Findings& findings_;
  std::array<Value, 2> answers_;
  std::vector<std::string> taken_;  // The record's own keys.
};

}  // namespace

absl::StatusOr<AnswerRecords> SplitPreference(const Value& record,
                                              const FieldMap& fields,
                                              Findings& findings) {
  return PreferenceSplitter(record, fields, findings).Split();
}

}  // namespace lockstep
