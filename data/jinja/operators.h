// Python's operators on values. Each charges `budget` and may throw Failure.
#pragma once

#include "data/jinja/budget.h"
#include "data/jinja/value.h"

namespace lockstep::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

Value Apply(Operator op, const Value& left, const Value& right, Budget& budget);

// `object[key]`: undefined if there is no such item.
Value Item(const Value& object, const Value& key, Budget& budget);

// `object[start:stop:step]`, where a bound that is left out is none.
Value Slice(const Value& object, const Value& start, const Value& stop,
            const Value& step, Budget& budget);

// The list of what a loop over `value` visits.
Value Elements(const Value& value, Budget& budget);

// The string that printing `value` gives.
Value Stringify(const Value& value, Budget& budget);

void RequireDefined(const Value& value);

}  // namespace lockstep::jinja
