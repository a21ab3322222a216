#include "data/records/pair_context.h"

#include <algorithm>

#include "base/text.h"
#include "data/jinja/python_string.h"
#include "data/records/turn_parser.h"

namespace lockstep {
namespace {

// A message as it was written, which is compared by what it says.
struct PairTurn {
  bool operator==(const PairTurn& other) const {
    return message.role == other.message.role &&
           Strip(message.content.value_or("")) ==
               Strip(other.message.content.value_or("")) &&
           ((is("user") || is("system")) ||
            message.fields == other.message.fields);
  }
  bool is(std::string_view role) const { return message.role == role; }

  Value written;
  Message message;
};

using Dialogue = std::vector<PairTurn>;

absl::StatusOr<Dialogue> ReadDialogue(const std::vector<Value>& turns,
                                      std::string_view name) {
  Dialogue dialogue;
  if (turns.empty()) return dialogue;
  Findings made_again_later;
  ASSIGN_OR_RETURN(std::vector<Message> messages,
                   ParseTurns(Value::List(turns), name, made_again_later));
  for (size_t i = 0; i < turns.size(); ++i)
    dialogue.push_back({turns[i], std::move(messages[i])});
  return dialogue;
}

std::vector<Value> AsWritten(std::span<const PairTurn> turns) {
  std::vector<Value> written;
  for (const PairTurn& turn : turns) written.push_back(turn.written);
  return written;
}

bool HasOwnContext(const Dialogue& answer) {
  return answer.front().is("user") || answer.front().is("system");
}

// The answer after as much of the prompt as it does not repeat.
absl::StatusOr<Dialogue> AfterPrompt(const Dialogue& prompt,
                                     const Dialogue& answer) {
  const auto context = std::span(answer).first(answer.size() - 1);
  const auto joined = [&](size_t from_prompt) {
    Dialogue whole = prompt;
    whole.resize(from_prompt);
    whole.insert(whole.end(), answer.begin(), answer.end());
    return whole;
  };
  if (prompt.empty() || !std::ranges::search(context, prompt).empty())
    return answer;
  if (!HasOwnContext(answer)) return joined(prompt.size());
  for (size_t repeated = std::min(prompt.size(), context.size()); repeated > 0;
       --repeated) {
    if (std::ranges::equal(std::span(prompt).last(repeated),
                           context.first(repeated)))
      return joined(prompt.size() - repeated);
  }
  if (!prompt.back().is("user") && answer.front().is("user"))
    return joined(prompt.size());
  return InvalidArgument(
      "an answer is a whole conversation that does not start as the record's "
      "prompt does. Make them agree, or remove the prompt.");
}

// An answer alone follows the last question of the other's conversation.
void LendContext(const Dialogue& lender, const Dialogue& prompt,
                 Dialogue& answer) {
  auto end = lender.end();
  while (end != lender.begin() && !(end - 1)->is("user")) --end;
  const bool is_same_question =
      prompt.empty() || !prompt.back().is("user") ||
      (end != lender.begin() && *(end - 1) == prompt.back());
  if (is_same_question) {
    answer.insert(answer.begin(), lender.begin(), end);
  } else {
    answer.insert(answer.begin(), prompt.begin(), prompt.end());
  }
}

std::string DescribeTurn(const PairTurn& turn) {
  return fmt::format("the {}'s \"{}\"", turn.message.role,
                     Excerpt(turn.message.content.value_or("")));
}

}  // namespace

absl::StatusOr<PairOfTurns> SeparatePrompt(const PairOfTurns& pair) {
  ASSIGN_OR_RETURN(Dialogue prompt, ReadDialogue(pair.prompt, "prompt"));
  ASSIGN_OR_RETURN(Dialogue chosen, ReadDialogue(pair.answers[0], "chosen"));
  ASSIGN_OR_RETURN(Dialogue rejected,
                   ReadDialogue(pair.answers[1], "rejected"));
  // The prompt's column may hold the chosen conversation, answer and all.
  if (!prompt.empty() && prompt.back().is("assistant") &&
      prompt.back() == chosen.back())
    prompt.pop_back();
  const bool rejected_is_whole = HasOwnContext(rejected);
  Dialogue& first = rejected_is_whole ? rejected : chosen;
  Dialogue& second = rejected_is_whole ? chosen : rejected;
  const bool lends = HasOwnContext(first) && !HasOwnContext(second);
  ASSIGN_OR_RETURN(first, AfterPrompt(prompt, first));
  if (lends) {
    LendContext(first, prompt, second);
  } else {
    ASSIGN_OR_RETURN(second, AfterPrompt(prompt, second));
  }
  const auto [in_chosen, in_rejected] = std::mismatch(
      chosen.begin(), chosen.end() - 1, rejected.begin(), rejected.end() - 1);
  if (!in_chosen->is("assistant") || !in_rejected->is("assistant")) {
    return InvalidArgument(
        "the two answers do not follow the same messages: message {} is {} "
        "for the chosen one, and {} for the rejected one. Give both the same "
        "prompt, or remove the record.",
        in_chosen - chosen.begin() + 1, DescribeTurn(*in_chosen),
        DescribeTurn(*in_rejected));
  }
  return PairOfTurns{AsWritten({chosen.begin(), in_chosen}),
                     {AsWritten({in_chosen, chosen.end()}),
                      AsWritten({in_rejected, rejected.end()})}};
}

bool IsWholeConversation(const Value& answer) {
  if (!answer.is_list() || answer.items().empty()) return false;
  const absl::StatusOr<Dialogue> start = ReadDialogue({answer.items()[0]}, "");
  return start.ok() && HasOwnContext(*start);
}

}  // namespace lockstep
