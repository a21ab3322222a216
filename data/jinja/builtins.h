// The filters, tests, methods and functions that templates may call.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/jinja/budget.h"
#include "data/jinja/value.h"

namespace lockstep::jinja {

struct Call {
  // The argument given at `position` or by `name`; undefined if neither.
  const Value& Argument(size_t position, std::string_view name = {}) const;
  size_t positional_count() const { return arguments.size() - names.size(); }

  const Value& subject;  // What stands left of the `|`, `is` or `.`.
  std::span<const Value> arguments;
  std::span<const std::string> names;  // Those of the last arguments.
  Budget& budget;
};

struct Builtin {
  enum class Kind { kFilter, kTest, kMethod, kFunction };

  Kind kind;
  std::string_view name;
  int max_arguments;
  std::string_view keywords;  // The names it takes, each between spaces.
  Value (*run)(const Call&);  // May throw Failure.
};

// What a call of range() stands for, without making its items.
struct IntegerRange {
  static IntegerRange Of(const Call& call);  // May throw Failure.

  // The product may wrap round, but the sum lies between the range's ends.
  Value operator[](int64_t index) const {
    return Value::Integer(static_cast<int64_t>(
        static_cast<uint64_t>(start) +
        static_cast<uint64_t>(index) * static_cast<uint64_t>(step)));
  }

  int64_t start = 0;
  int64_t step = 1;
  int64_t size = 0;
};

// Null if there is none.
const Builtin* FindBuiltin(Builtin::Kind kind, std::string_view name);

// Throws a Failure unless there is such a builtin and it takes
// `count` arguments, the last of which have these `names`.
const Builtin& RequireBuiltin(Builtin::Kind kind, std::string_view name,
                              size_t count, std::span<const std::string> names);

}  // namespace lockstep::jinja
