// A tool call's arguments are an object in some datasets and JSON text in
// others, and most templates print only one of the two forms rightly.
#pragma once

#include <optional>
#include <string_view>

#include "data/chat/conversation.h"

namespace lockstep {

enum class ArgumentForm : uint8_t { kObject, kJsonText };

// nullopt if no call has arguments that can be put in that form and are not.
std::optional<Conversation> WithArgumentsAs(ArgumentForm form,
                                            const Conversation& conversation);

// Whether `text` has a call's JSON text inside a further pair of quotes.
bool QuotesArgumentsTwice(const Conversation& conversation,
                          std::string_view text);

}  // namespace lockstep
