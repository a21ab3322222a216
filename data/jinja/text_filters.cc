#include "data/jinja/text_filters.h"

#include <charconv>
#include <cmath>

#include "data/jinja/call_arguments.h"
#include "data/jinja/operators.h"
#include "data/jinja/python_string.h"

namespace lockstep::jinja {

Value IntFilter(const Call& call) {
  const Value& value = call.subject;
  RequireDefined(value);
  if (value.is_integral()) return Value::Integer(value.integer());
  double number = value.is_number() ? value.real() : NAN;
  if (value.is_string()) {
    const std::string_view text = Strip(TextOf(value, call.budget));
    int64_t whole = 0;
    const auto read_all = [&](auto& result) {
      const auto [end, error] =
          std::from_chars(text.begin(), text.end(), result);
      return error == std::errc() && end == text.end();
    };
    if (read_all(whole)) return Value::Integer(whole);
    if (!read_all(number)) number = NAN;
  }
  if (std::isnan(number))
    return call.arguments.empty() ? Value::Integer(0)
                                  : call.Argument(0, "default");
  if (std::abs(number) >= 0x1p63)
    Unsupported("an integer of more than 64 bits");
  return Value::Integer(static_cast<int64_t>(number));
}

Value IndentFilter(const Call& call) {
  const Value& width = call.Argument(0, "width");
  const Value indent =
      width.is_string()
          ? width
          : Apply(Operator::kMultiply, Value::View(" "),
                  Value::Integer(IntegerOr(width, 4)), call.budget);
  std::string_view rest = TextOf(call.subject, call.budget);
  std::string result(call.Argument(1, "first").Truth() ? indent.text() : "");
  for (size_t end = 0; (end = rest.find('\n')) != std::string_view::npos;) {
    result += rest.substr(0, end + 1);
    rest.remove_prefix(end + 1);
    const bool is_blank = rest.empty() || rest.front() == '\n';
    if (!is_blank || call.Argument(2, "blank").Truth()) result += indent.text();
    call.budget.CheckSize(result.size());
  }
  return call.budget.Admit(Value::String(result.append(rest)));
}

// Unlike the method, it starts a word only after a space, a hyphen or a
// bracket.
Value TitleFilter(const Call& call) {
  const Value text = Stringify(call.subject, call.budget);
  std::string result;
  bool starts_word = true;
  for (std::string_view rest = TextOf(text, call.budget); !rest.empty();) {
    const TakenCharacter next = TakeCharacter(rest);
    result += ChangeCase(next.bytes,
                         starts_word ? LetterCase::kUpper : LetterCase::kLower);
    starts_word = IsSpace(next.code) || next.bytes.find_first_of("-({[<") == 0;
  }
  return call.budget.Admit(Value::String(std::move(result)));
}

}  // namespace lockstep::jinja
