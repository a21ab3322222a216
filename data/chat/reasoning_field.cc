#include "data/chat/reasoning_field.h"

#include <algorithm>

#include "data/jinja/python_string.h"

namespace lockstep {
namespace {

bool HasReasoning(const Message& message) {
  return std::ranges::any_of(kReasoningKeys, [&](std::string_view key) {
    return message.fields[key].Truth();
  });
}

// Under every name, since one that is there but empty would hide the others.
void SetReasoning(std::string_view text, Message& message) {
  const Value reasoning = Value::String(std::string(text));
  for (const std::string_view key : kReasoningKeys)
    message.fields = message.fields.With(key, reasoning);
}

void MoveReasoningFromContent(Message& message) {
  constexpr std::string_view kOpen = "<think>";
  constexpr std::string_view kClose = "</think>";
  if (!message.content || HasReasoning(message)) return;
  const std::string content = *message.content;
  const std::string_view text = StripLeft(content);
  const size_t close =
      text.starts_with(kOpen) ? text.find(kClose) : std::string_view::npos;
  std::string reasoning;
  if (close != std::string_view::npos) {
    reasoning = Strip(text.substr(kOpen.size(), close - kOpen.size()));
    message.content = StripLeft(text.substr(close + kClose.size()));
  }
  if (message.fields["tool_calls"].Truth() && !message.content->empty()) {
    reasoning += (reasoning.empty() ? "" : "\n\n") + *message.content;
    message.content = "";
  }
  if (!reasoning.empty()) SetReasoning(reasoning, message);
}

bool IsReasoningFor(const Message& message, const Message& next) {
  return message.role == "assistant" &&
         message.fields["channel"].text() == "analysis" && message.content &&
         !message.fields["tool_calls"].Truth() && !HasReasoning(message) &&
         !HasReasoning(next) && message.trained == next.trained;
}

}  // namespace

Conversation WithReasoningInItsField(Conversation conversation) {
  std::vector<Message> messages;
  messages.reserve(conversation.messages.size());
  for (Message& message : conversation.messages) {
    if (message.role == "assistant") {
      MoveReasoningFromContent(message);
      if (!messages.empty() && IsReasoningFor(messages.back(), message)) {
        SetReasoning(*messages.back().content, message);
        messages.pop_back();
      }
    }
    messages.push_back(std::move(message));
  }
  conversation.messages = std::move(messages);
  return conversation;
}

}  // namespace lockstep
