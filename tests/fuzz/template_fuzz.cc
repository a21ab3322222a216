// Any bytes as a chat template: it is refused, or gives well-formed spans.
#include <cstdint>
#include <cstdlib>

#include "data/chat/chat_template.h"
#include "data/jinja/value_parser.h"

namespace lockstep {
namespace {

Conversation Sample() {
  const Value fields = *ParseValue(
      R"({"thinking": "hm", "tool_calls": [
            {"function": {"name": "f", "arguments": {"x": [1.5, null]}}}]})",
      "fields");
  return {{{"system", "Be é"},
           {"user", ""},
           {"assistant", " </s>\n", {}, false},
           {"user", "Hi"},
           {"assistant", "Hi", fields},
           {"tool", "2"}},
          fields["tool_calls"]};
}

void CheckSpans(const ChatTemplate& chat, const Conversation& conversation) {
  const auto rendered = chat.RenderForTraining(conversation);
  if (!rendered.ok()) return;
  int64_t end = 0;
  for (const Range& span : rendered->trained) {
    if (span.begin < end || span.size() <= 0) std::abort();
    end = span.end;
  }
  if (end > std::ssize(rendered->text)) std::abort();
}

void TryTemplate(std::string source) {
  const auto chat =
      ChatTemplate::Parse(std::move(source), "fuzz", {"<s>", "</s>"});
  if (!chat.ok()) return;
  Conversation conversation = Sample();
  CheckSpans(*chat, conversation);
  conversation.messages[4].fields = {};
  CheckSpans(*chat, conversation);
}

}  // namespace
}  // namespace lockstep

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::TryTemplate({data, data + size});
  return 0;
}
