// Lockstep's side of tests/peer/compare_chat_templates.py. Prints a line of
// JSON about the template, then one for each case.
#include <cstdio>

#include "base/file.h"
#include "data/chat/chat_template.h"
#include "data/jinja/value_printer.h"
#include "tests/chat/chat_cases.h"

namespace lockstep {
namespace {

std::string Quoted(std::string_view text) {
  return *PrintJson(Value::View(text));
}

absl::StatusOr<ChatTemplate> Open(const std::string& name,
                                  const TemplateInputs& tokens) {
  if (!IsFolder(name)) return ChatTemplate::Named(name, tokens);
  ASSIGN_OR_RETURN(auto found, ChatTemplate::Load(name, tokens));
  if (!found) return InvalidArgument("{} has no chat template.", name);
  return *found;
}

std::string Outcome(const ChatTemplate& chat, const Value& row) {
  const Conversation conversation = ConversationOf(row);
  const auto error = [](const absl::Status& status) {
    return "\"error\": " + Quoted(MessageOf(status));
  };
  const auto text =
      chat.Render(conversation, row["add_generation_prompt"].Truth());
  if (!text.ok()) return error(text.status());
  const std::string start = "\"text\": " + Quoted(*text) + ", ";
  const auto training = chat.RenderForTraining(conversation);
  if (!training.ok()) return start + error(training.status());
  std::string spans;
  for (const Range& span : training->trained) {
    spans += fmt::format("{}[{}, {}]", spans.empty() ? "" : ", ", span.begin,
                         span.end);
  }
  std::string findings;
  for (const Finding& finding : training->findings)
    findings += (findings.empty() ? "" : ", ") + Quoted(finding.what);
  return fmt::format(R"({}"trained": [{}], "findings": [{}])", start, spans,
                     findings);
}

absl::Status Run(const std::vector<std::string>& arguments) {
  if (arguments.size() != 4) {
    return InvalidArgument("Usage: render_chat TEMPLATE BOS EOS CASES.jsonl");
  }
  ASSIGN_OR_RETURN(const ChatTemplate chat,
                   Open(arguments[0], {arguments[1], arguments[2]}));
  ASSIGN_OR_RETURN(const std::string jsonl, ReadFile(arguments[3], 1 << 30));
  ASSIGN_OR_RETURN(const std::vector<Value> cases, ParseCases(jsonl));
  std::string endings = Quoted(chat.end_of_turn());
  for (const std::string& stop : chat.stop_texts()) {
    if (stop != chat.end_of_turn()) endings += ", " + Quoted(stop);
  }
  fmt::print("{{\"source\": {}, \"endings\": [{}]}}\n", Quoted(chat.source()),
             endings);
  for (const Value& row : cases) fmt::print("{{{}}}\n", Outcome(chat, row));
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  const absl::Status status = lockstep::Run({argv + 1, argv + argc});
  if (!status.ok()) fmt::print(stderr, "{}\n", lockstep::MessageOf(status));
  return status.ok() ? 0 : 1;
}
