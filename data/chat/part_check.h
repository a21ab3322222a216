// Finds the parts of a conversation that a template leaves out.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "base/arithmetic.h"
#include "base/status.h"
#include "data/chat/conversation.h"
#include "data/finding.h"

namespace lockstep {

using Renderer =
    std::function<absl::StatusOr<std::string>(const Conversation&)>;

// `text` is what `render` gave for the conversation, and `trained` its trained
// spans. The conversation is rendered again with a numbered mark in each part,
// so that a part is not taken for another that says the same.
// A lost answer or call of a trained turn is a refusal, and any other loss a
// notice.
Findings FindLostParts(const Conversation& conversation, std::string_view text,
                       std::span<const Range> trained, const Renderer& render);

}  // namespace lockstep
