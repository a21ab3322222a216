// Reading a builtin's arguments. Each may throw Failure.
#pragma once

#include "data/jinja/budget.h"
#include "data/jinja/value.h"

namespace lockstep::jinja {

std::string_view TextOf(const Value& value, Budget& budget);
int64_t IntegerOr(const Value& value, int64_t otherwise);
const Value& DictOf(const Value& value);

// `path` is an index, or names and indexes joined by dots.
Value AttributeAt(Value value, const Value& path, Budget& budget);

}  // namespace lockstep::jinja
