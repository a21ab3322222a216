#include "data/jinja/operators.h"

#include <algorithm>
#include <array>
#include <compare>
#include <limits>

#include "data/jinja/python_string.h"
#include "data/jinja/value_printer.h"

namespace lockstep::jinja {
namespace {

[[noreturn]] void Mismatch(std::string_view verb, const Value& left,
                           const Value& right) {
  RequireDefined(left);
  RequireDefined(right);
  Fail("cannot {} {} and {}", verb, left.Describe(), right.Describe());
}

Value Concatenate(const Value& left, const Value& right, Budget& budget) {
  if (left.is_string()) {
    std::string text;
    text.reserve(left.text().size() + right.text().size());
    text.append(left.text()).append(right.text());
    return budget.Admit(Value::String(std::move(text)));
  }
  std::vector<Value> items(left.items().begin(), left.items().end());
  items.insert(items.end(), right.items().begin(), right.items().end());
  return budget.Admit(Value::List(std::move(items), left.kind()));
}

Value EscapeHtml(const Value& value) {
  constexpr std::string_view kSpecial = "&<>'\"";
  constexpr std::array kEntities = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  if (value.is_markup()) return value;
  std::string text;
  for (const char byte : value.text()) {
    if (const size_t at = kSpecial.find(byte); at != std::string_view::npos) {
      text += kEntities[at];
    } else {
      text += byte;
    }
  }
  return Value::String(std::move(text));
}

Value Add(const Value& left, const Value& right, Budget& budget) {
  if (!left.is_markup() && !right.is_markup()) {
    return Concatenate(left, right, budget);
  }
  return Concatenate(EscapeHtml(left), EscapeHtml(right), budget).AsMarkup();
}

Value Repeat(std::string_view text, int64_t count, Budget& budget) {
  if (count <= 0 || text.empty()) return Value::View("");
  budget.Spend(count);
  budget.CheckSize(count * text.size());
  std::string result;
  for (int64_t i = 0; i < count; ++i) result += text;
  return budget.Admit(Value::String(std::move(result)));
}

int64_t IntegerArithmetic(Operator op, int64_t a, int64_t b) {
  int64_t result = 0;
  bool overflowed = false;
  if (op == Operator::kAdd) {
    overflowed = __builtin_add_overflow(a, b, &result);
  } else if (op == Operator::kSubtract) {
    overflowed = __builtin_sub_overflow(a, b, &result);
  } else if (op == Operator::kMultiply) {
    overflowed = __builtin_mul_overflow(a, b, &result);
  } else if (a == std::numeric_limits<int64_t>::min() && b == -1) {
    overflowed = true;
  } else {
    // C++ rounds the quotient towards zero, and Python rounds it down.
    const int64_t excess = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;
    result = op == Operator::kModulo ? a % b + excess * b : a / b - excess;
  }
  if (overflowed) Unsupported("an integer of more than 64 bits");
  return result;
}

Value Arithmetic(Operator op, const Value& left, const Value& right) {
  if (op == Operator::kModulo && left.is_string()) {
    Unsupported("formatting a string with %");
  }
  if (!left.is_number() || !right.is_number()) {
    Mismatch(op == Operator::kAdd ? "add" : "calculate with", left, right);
  }
  const double a = left.real();
  const double b = right.real();
  if (op >= Operator::kDivide && b == 0) Fail("division by zero");
  if (op == Operator::kDivide) return Value::Float(a / b);
  if (left.is_integral() && right.is_integral()) {
    return Value::Integer(
        IntegerArithmetic(op, left.integer(), right.integer()));
  }
  if (op == Operator::kAdd) return Value::Float(a + b);
  if (op == Operator::kSubtract) return Value::Float(a - b);
  if (op == Operator::kMultiply) return Value::Float(a * b);
  Unsupported("// or % on a fraction");
}

bool Equal(const Value& left, const Value& right, Budget& budget) {
  budget.Scan(std::min(left.weight(), right.weight()));
  return left == right;
}

std::partial_ordering Order(const Value& left, const Value& right,
                            Budget& budget) {
  if (left.is_integral() && right.is_integral()) {
    return left.integer() <=> right.integer();
  }
  if (left.is_number() && right.is_number()) {
    return left.real() <=> right.real();
  }
  if (!left.is_string() || !right.is_string()) Mismatch("order", left, right);
  budget.Scan(left.text().size());
  return left.text() <=> right.text();
}

bool Contains(const Value& whole, const Value& part, Budget& budget) {
  if (whole.is_dict()) {
    return Item(whole, part, budget).is_defined();
  }
  if (whole.is_string() && part.is_string()) {
    budget.Scan(whole.text().size());
    return FindText(whole.text(), part.text()) != std::string_view::npos;
  }
  if (whole.is_defined() && !whole.is_list()) {
    Mismatch("use `in` with", part, whole);
  }
  return std::any_of(
      whole.items().begin(), whole.items().end(),
      [&](const Value& item) { return Equal(item, part, budget); });
}

// The offset of each character, and then of the end.
std::vector<size_t> CharacterOffsets(std::string_view text, Budget& budget) {
  budget.Spend(text.size() / 2);
  std::vector<size_t> offsets = {0};
  while (!text.empty()) {
    offsets.push_back(offsets.back() + TakeCharacter(text).bytes.size());
  }
  return offsets;
}

}  // namespace

Value Apply(Operator op, const Value& left, const Value& right,
            Budget& budget) {
  switch (op) {
    case Operator::kAdd:
      if (left.kind() == right.kind() && (left.is_string() || left.is_list())) {
        return Add(left, right, budget);
      }
      return Arithmetic(op, left, right);
    case Operator::kMultiply:
      if (left.is_string() && right.is_integral()) {
        return Repeat(left.text(), right.integer(), budget);
      }
      if (left.is_integral() && right.is_string()) {
        return Repeat(right.text(), left.integer(), budget);
      }
      return Arithmetic(op, left, right);
    case Operator::kConcatenate:
      return Concatenate(Stringify(left, budget), Stringify(right, budget),
                         budget);
    case Operator::kEqual:
      return Value::Bool(Equal(left, right, budget));
    case Operator::kNotEqual:
      return Value::Bool(!Equal(left, right, budget));
    case Operator::kLess:
      return Value::Bool(std::is_lt(Order(left, right, budget)));
    case Operator::kLessOrEqual:
      return Value::Bool(std::is_lteq(Order(left, right, budget)));
    case Operator::kGreater:
      return Value::Bool(std::is_gt(Order(left, right, budget)));
    case Operator::kGreaterOrEqual:
      return Value::Bool(std::is_gteq(Order(left, right, budget)));
    case Operator::kIn:
      return Value::Bool(Contains(right, left, budget));
    case Operator::kNotIn:
      return Value::Bool(!Contains(right, left, budget));
    default:
      return Arithmetic(op, left, right);
  }
}

Value Item(const Value& object, const Value& key, Budget& budget) {
  RequireDefined(object);
  if (key.is_string()) {
    budget.Scan(key.text().size());
    return object[key.text()];
  }
  if (!key.is_integral()) return {};
  if (object.is_dict()) {
    budget.Spend(object.keys().size());
    return object.At(key);
  }
  if (object.is_string()) {
    const Value stop = key.integer() == -1
                           ? Value::None()
                           : Arithmetic(Operator::kAdd, key, Value::Integer(1));
    const Value letter = Slice(object, key, stop, Value::None(), budget);
    return letter.Truth() ? letter : Value();
  }
  const int64_t size = std::ssize(object.items());
  const int64_t at = key.integer() < 0 ? key.integer() + size : key.integer();
  return at >= 0 && at < size ? object.items()[at] : Value();
}

Value Slice(const Value& object, const Value& start, const Value& stop,
            const Value& step, Budget& budget) {
  RequireDefined(object);
  if (!object.is_string() && !object.is_list()) {
    Fail("cannot slice {}", object.Describe());
  }
  for (const Value* bound : {&start, &stop, &step}) {
    if (bound->kind() != Value::Kind::kNone && !bound->is_integral()) {
      Fail("a slice takes integers, not {}", bound->Describe());
    }
  }
  const std::vector<size_t> offsets = CharacterOffsets(object.text(), budget);
  const int64_t size =
      object.is_list() ? std::ssize(object.items()) : std::ssize(offsets) - 1;
  const int64_t stride =
      step.has_value() ? std::clamp(step.integer(), -size - 1, size + 1) : 1;
  if (stride == 0) Fail("a slice's step cannot be zero");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto place = [&](const Value& bound, int64_t otherwise) {
    if (!bound.has_value()) return otherwise;
    const int64_t at = bound.integer();
    return std::clamp(at < 0 ? at + size : at, low, high);
  };
  const int64_t end = place(stop, stride > 0 ? high : low);
  std::vector<Value> items;
  std::string text;
  for (int64_t i = place(start, stride > 0 ? low : high);
       stride > 0 ? i < end : i > end; i += stride) {
    if (object.is_list()) {
      items.push_back(object.items()[i]);
    } else {
      text += object.text().substr(offsets[i], offsets[i + 1] - offsets[i]);
    }
  }
  return budget.Admit(object.is_list()
                          ? Value::List(std::move(items), object.kind())
                          : Value::String(std::move(text)));
}

Value Elements(const Value& value, Budget& budget) {
  if (value.is_list()) return value;
  if (value.is_defined() && !value.is_dict() && !value.is_string()) {
    Fail("cannot loop over {}", value.Describe());
  }
  std::vector<Value> items(value.keys().begin(), value.keys().end());
  if (value.is_string()) {
    budget.CheckSize(value.text().size() * sizeof(Value));
    for (std::string_view rest = value.text(); !rest.empty();) {
      items.push_back(value.Substring(TakeCharacter(rest).bytes));
    }
  }
  return budget.Admit(Value::List(std::move(items)));
}

Value Stringify(const Value& value, Budget& budget) {
  if (value.is_string()) return value;
  budget.Scan(value.weight());
  std::optional<std::string> text = PrintText(value);
  if (!text) Unsupported("printing a namespace, loop or function");
  return budget.Admit(Value::String(*std::move(text)));
}

void RequireDefined(const Value& value) {
  if (value.is_defined()) return;
  if (value.text().empty()) Fail("a value that is needed here is undefined");
  Fail("'{}' is needed here but is undefined", value.text());
}

}  // namespace lockstep::jinja
