#include "data/records/preference_record.h"

#include <algorithm>

#include "data/chat/value_parser.h"
#include "data/records/record_keys.h"

namespace lockstep {
namespace {

using Turns = std::vector<Value>;

bool IsTurn(const Value& value) {
  return value.is_dict() &&
         (value["role"].is_defined() || value["from"].is_defined());
}

// A table's cell may hold messages as JSON.
Value TurnsOrText(const Value& value) {
  const Value inner = UnwrapJson(value);
  if (IsTurn(inner)) return Value::List({inner});
  return inner.is_list() && !inner.items().empty() && IsTurn(inner.items()[0])
             ? inner
             : value;
}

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

class PreferenceSplitter {
 public:
  PreferenceSplitter(const Value& record, const FieldMap& fields,
                     Findings& findings)
      : record_(record), keys_(record), fields_(fields), findings_(findings) {}

  absl::StatusOr<AnswerRecords> Split() {
    ASSIGN_OR_RETURN(answers_[0], Answer("chosen", fields_.chosen));
    ASSIGN_OR_RETURN(answers_[1], Answer("rejected", fields_.rejected));
    if (answers_[0] == answers_[1])
      findings_.push_back(
          {Finding::Kind::kNotice,
           "whose two answers are the same, which teaches nothing"});
    for (const auto& mapped : {fields_.prompt, fields_.messages}) {
      if (mapped && !keys_.Take(*mapped).is_defined())
        return InvalidArgument(
            "the record has no \"{}\": {}. Correct the source's `fields`.",
            *mapped, keys_.Describe());
    }
    const size_t shared = SharedTurns();
    const Value prompt = Prompt(shared > 0);
    const bool are_texts = !answers_[0].is_list() && !answers_[1].is_list();
    if (!prompt.has_value() && are_texts &&
        (fields_.instruction || record_["instruction"].has_value()))
      return Alpaca();
    AnswerRecords split{.options = {.format = RecordFormat::kPromptCompletion,
                                    .fields = {.system = fields_.system}}};
    if (are_texts && !prompt.is_list()) {
      const size_t cut = prompt.has_value() ? 0
                                            : SharedBytes(answers_[0].text(),
                                                          answers_[1].text());
      if (!prompt.has_value() && cut == 0) return NoPrompt();
      const Value start =
          prompt.has_value()
              ? prompt
              : Value::String(std::string(answers_[0].text().substr(0, cut)));
      const Value rest = Rest();
      for (size_t i = 0; i < 2; ++i)
        split.records.at(i) =
            rest.With("prompt", start)
                .With("completion", Value::String(std::string(
                                        answers_.at(i).text().substr(cut))));
      return split;
    }
    Turns context = AsTurns(prompt, "user");
    context.insert(context.end(), answers_[0].items().begin(),
                   answers_[0].items().begin() + static_cast<int64_t>(shared));
    if (context.empty()) return NoPrompt();
    const Value rest = Rest();
    for (size_t i = 0; i < 2; ++i) {
      const Turns turns = AsTurns(answers_.at(i), "assistant");
      split.records.at(i) =
          rest.With("prompt", Value::List(context))
              .With("completion",
                    Value::List({turns.begin() + static_cast<int64_t>(shared),
                                 turns.end()}));
    }
    return split;
  }

 private:
  const Value& Take(const std::string& path) {
    taken_.push_back(
        record_[path].is_defined() ? path : path.substr(0, path.find('.')));
    return keys_.Take(path);
  }

  absl::StatusOr<Value> Answer(const std::string& part,
                               const std::optional<std::string>& mapped) {
    Value answer = TurnsOrText(Take(mapped.value_or(part)));
    if (answer.is_string() || (answer.is_list() && !answer.items().empty()))
      return answer;
    return InvalidArgument(
        "under `objective: dpo` the record needs text or messages in \"{}\", "
        "but {}. Add them, or set fields.{} to where they are.",
        mapped.value_or(part), keys_.Describe(), part);
  }

  // Answers may be whole conversations, whose last turns differ.
  size_t SharedTurns() const {
    if (!answers_[0].is_list() || !answers_[1].is_list()) return 0;
    const auto chosen =
        answers_[0].items().first(answers_[0].items().size() - 1);
    const auto rejected =
        answers_[1].items().first(answers_[1].items().size() - 1);
    return std::mismatch(chosen.begin(), chosen.end(), rejected.begin(),
                         rejected.end())
               .first -
           chosen.begin();
  }

  // Beside whole conversations, `messages` or a prompt that is text only
  // repeats them.
  Value Prompt(bool answers_have_one) {
    if (fields_.messages || fields_.prompt) {
      const Value mapped = TurnsOrText(
          Take(fields_.messages.value_or(fields_.prompt.value_or(""))));
      if (mapped.is_list() || !answers_have_one) return mapped;
    }
    for (const std::string key : {"prompt", "conversations", "messages"}) {
      const Value value = TurnsOrText(record_[key]);
      if (IsFiller(value) || !value.is_defined() ||
          (answers_have_one && (key == "messages" || !value.is_list())))
        continue;
      Take(key);
      return value;
    }
    return {};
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
