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

// Null if there is none.
const Builtin* FindBuiltin(Builtin::Kind kind, std::string_view name);

// Throws a Failure unless there is such a builtin and it takes
// `count` arguments, the last of which have these `names`.
const Builtin& RequireBuiltin(Builtin::Kind kind, std::string_view name,
                              size_t count, std::span<const std::string> names);

}  // namespace lockstep::jinja
