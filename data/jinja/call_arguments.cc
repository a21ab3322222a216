#include "data/jinja/call_arguments.h"

#include "data/jinja/operators.h"

namespace lockstep::jinja {

std::string_view TextOf(const Value& value, Budget& budget) {
  RequireDefined(value);
  if (!value.is_string()) Fail("expected a string, not {}", value.Describe());
  budget.Scan(value.text().size());
  return value.text();
}

int64_t IntegerOr(const Value& value, int64_t otherwise) {
  if (!value.has_value()) return otherwise;
  if (!value.is_integral()) {
    Fail("expected an integer, not {}", value.Describe());
  }
  return value.integer();
}

const Value& DictOf(const Value& value) {
  RequireDefined(value);
  if (!value.is_dict()) Fail("expected an object, not {}", value.Describe());
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): it only checks.
  return value;
}

Value AttributeAt(Value value, const Value& path, Budget& budget) {
  if (!path.is_string()) return Item(value, path, budget);
  for (std::string_view rest = path.text();;) {
    const std::string_view name = rest.substr(0, rest.find('.'));
    const bool is_index =
        !name.empty() && name.size() < 10 &&
        name.find_first_not_of("0123456789") == std::string_view::npos;
    budget.Spend(1);
    value = Item(value,
                 is_index ? Value::Integer(std::stoi(std::string(name)))
                          : Value::View(name),
                 budget);
    if (name.size() == rest.size()) return value;
    rest.remove_prefix(name.size() + 1);
  }
}

}  // namespace lockstep::jinja
