#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/status.h"
#include "data/jinja/value.h"

namespace lockstep {

inline constexpr int kMaxValueDepth = 64;
inline constexpr int64_t kMaxValueCount = 4'000'000;

// One JSON value, whose strings are valid UTF-8. Errors name `path` and a line,
// counting the first line of `json` as `first_line`. If an object has a
// key twice, its last value is kept, and `repeated_key` gets the key.
absl::StatusOr<Value> ParseValue(std::string_view json, std::string_view path,
                                 int64_t first_line = 1,
                                 std::string* repeated_key = nullptr);

// What a string holds as JSON text, which is how tables store values whose
// shape differs from row to row. Any other value comes back as it is.
Value UnwrapJson(const Value& value);

}  // namespace lockstep
