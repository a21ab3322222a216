// Finds the one prompt of a preference pair whose parts are messages.
#pragma once

#include <array>
#include <vector>

#include "base/status.h"
#include "data/jinja/value.h"

namespace lockstep {

struct PairOfTurns {
  std::vector<Value> prompt;
  std::array<std::vector<Value>, 2> answers;  // Chosen, and rejected.
};

// Either answer may be a whole conversation, which repeats some or all of the
// prompt. In the result the prompt is there once, and each answer starts with
// the assistant's message. Refuses answers that have different contexts.
// The answers must not be empty. The prompt may be, in the result too.
absl::StatusOr<PairOfTurns> SeparatePrompt(const PairOfTurns& pair);

// Whether an answer starts before the assistant's message.
bool IsWholeConversation(const Value& answer);

}  // namespace lockstep
