#include "data/chat/tool_arguments.h"

#include "data/jinja/python_string.h"
#include "data/jinja/value_parser.h"
#include "data/jinja/value_printer.h"

namespace lockstep {
namespace {

const Value& FunctionOf(const Value& call) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): callers hold it.
  return call["function"].is_dict() ? call["function"] : call;
}

std::optional<Value> Converted(ArgumentForm form, const Value& arguments) {
  if (form == ArgumentForm::kJsonText) {
    if (!arguments.is_dict()) return std::nullopt;
    return Value::String(PrintJson(arguments).value_or(""));
  }
  if (!arguments.is_string()) return std::nullopt;
  if (!arguments.Truth()) return Value::Dict({}, {});
  Value object = UnwrapJson(arguments);
  return object.is_dict() ? std::optional(std::move(object)) : std::nullopt;
}

}  // namespace

std::optional<Conversation> WithArgumentsAs(ArgumentForm form,
                                            const Conversation& conversation) {
  std::optional<Conversation> result;
  for (size_t i = 0; i < conversation.messages.size(); ++i) {
    const Value& fields = conversation.messages[i].fields;
    std::vector<Value> calls(fields["tool_calls"].items().begin(),
                             fields["tool_calls"].items().end());
    bool changed = false;
    for (Value& call : calls) {
      const std::optional<Value> arguments =
          Converted(form, FunctionOf(call)["arguments"]);
      if (!arguments) continue;
      const Value function = FunctionOf(call).With("arguments", *arguments);
      call = call["function"].is_dict() ? call.With("function", function)
                                        : function;
      changed = true;
    }
    if (!changed) continue;
    if (!result) result = conversation;
    result->messages[i].fields =
        fields.With("tool_calls", Value::List(std::move(calls)));
  }
  return result;
}

bool QuotesArgumentsTwice(const Conversation& conversation,
                          std::string_view text) {
  for (const Message& message : conversation.messages) {
    for (const Value& call : message.fields["tool_calls"].items()) {
      const Value& arguments = FunctionOf(call)["arguments"];
      if (!StripLeft(arguments.text()).starts_with('{')) continue;
      for (const bool ensure_ascii : {false, true}) {
        const std::string quoted =
            PrintJson(arguments, {.ensure_ascii = ensure_ascii}).value_or("");
        if (FindText(text, quoted) != std::string_view::npos) return true;
      }
    }
  }
  return false;
}

}  // namespace lockstep
