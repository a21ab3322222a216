#include "data/jinja/order_filters.h"

#include <algorithm>
#include <cmath>

#include "data/jinja/call_arguments.h"
#include "data/jinja/operators.h"
#include "data/jinja/python_string.h"

namespace lockstep::jinja {
namespace {

struct KeyedItem {
  Value key;
  Value item;
};

std::vector<KeyedItem> WithKeys(const Value& items, const Value& case_sensitive,
                                const Value& path, Budget& budget) {
  const Value list = Elements(items, budget);
  std::vector<KeyedItem> keyed;
  for (const Value& item : list.items()) {
    budget.Spend(4);
    Value key = path.has_value() ? AttributeAt(item, path, budget) : item;
    if (key.is_string() && !case_sensitive.Truth())
      key = Value::String(ChangeCase(TextOf(key, budget), LetterCase::kLower));
    if (key.is_number() && std::isnan(key.real())) Fail("cannot order NaN");
    keyed.push_back({key, item});
  }
  return keyed;
}

Value Sorted(std::vector<KeyedItem> keyed, bool reverse, Budget& budget) {
  std::ranges::stable_sort(
      keyed,
      [&](const Value& a, const Value& b) {
        budget.Spend(1);
        return Apply(reverse ? Operator::kGreater : Operator::kLess, a, b,
                     budget)
            .Truth();
      },
      &KeyedItem::key);
  std::vector<Value> items(keyed.size());
  std::ranges::transform(keyed, items.begin(), &KeyedItem::item);
  return budget.Admit(Value::List(std::move(items)));
}

Value Extreme(const Call& call, bool greatest) {
  const Value sorted =
      Sorted(WithKeys(call.subject, call.Argument(0, "case_sensitive"),
                      call.Argument(1, "attribute"), call.budget),
             greatest, call.budget);
  return sorted.Truth() ? sorted.items().front() : Value();
}

}  // namespace

Value SortFilter(const Call& call) {
  return Sorted(WithKeys(call.subject, call.Argument(1, "case_sensitive"),
                         call.Argument(2, "attribute"), call.budget),
                call.Argument(0, "reverse").Truth(), call.budget);
}

Value DictSortFilter(const Call& call) {
  const Value& dict = DictOf(call.subject);
  std::vector<Value> pairs;
  for (size_t i = 0; i < dict.keys().size(); ++i)
    pairs.push_back(
        Value::List({dict.keys()[i], dict.items()[i]}, Value::Kind::kTuple));
  const Value by =
      Value::Integer(call.Argument(1, "by").text() == "value" ? 1 : 0);
  return Sorted(WithKeys(Value::List(std::move(pairs)),
                         call.Argument(0, "case_sensitive"), by, call.budget),
                call.Argument(2, "reverse").Truth(), call.budget);
}

Value UniqueFilter(const Call& call) {
  std::vector<Value> keys;
  std::vector<Value> items;
  for (const auto& [key, item] :
       WithKeys(call.subject, call.Argument(0, "case_sensitive"),
                call.Argument(1, "attribute"), call.budget)) {
    call.budget.Scan(keys.size() * key.weight());
    if (std::ranges::count(keys, key) > 0) continue;
    keys.push_back(key);
    items.push_back(item);
  }
  return call.budget.Admit(Value::List(std::move(items)));
}

Value MinFilter(const Call& call) { return Extreme(call, /*greatest=*/false); }

Value MaxFilter(const Call& call) { return Extreme(call, /*greatest=*/true); }

}  // namespace lockstep::jinja
