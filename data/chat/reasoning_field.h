#pragma once

#include "data/chat/conversation.h"

namespace lockstep {

// For a template whose reasoning is a message of its own, as in Harmony. Moves
// reasoning to `reasoning_content` from where else datasets have it: a leading
// <think> block, the text beside a tool call, and a message whose `channel` is
// "analysis". The template would print the first and the last as an answer.
Conversation WithReasoningInItsField(Conversation conversation);

}  // namespace lockstep
