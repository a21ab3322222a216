// Undoes what tables do to nested values: they print them as text, and give
// each object the keys of all the others in its column.
#pragma once

#include <string_view>

#include "base/status.h"
#include "data/jinja/value.h"

namespace lockstep {

// What a string holds as JSON, or as a list or dict that Python printed. Any
// other value comes back as it is.
Value UnwrapCell(const Value& value);

// A list of messages, if `value` holds one or several in any stored form, and
// otherwise `value`. Refuses text that starts as messages do but is broken.
// `name` is for that error.
absl::StatusOr<Value> TurnsOrText(const Value& value, std::string_view name);

// A tool's schema, parts of which may be JSON text.
Value UnwrapSchema(const Value& tool);

// Whether a list of messages or tools has a null that only padding explains.
bool ShowsPadding(const Value& list);
Value WithoutNullMembers(const Value& value);

}  // namespace lockstep
