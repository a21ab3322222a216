#pragma once

#include <arrow/array.h>

#include "base/json.h"

namespace lockstep {

// A chat template may print a tool's schema, so keys keep their order.
using OrderedJson = nlohmann::ordered_json;

// Lists, structs and maps nest as JSON's do. Bytes that are no text become
// {"bytes": COUNT}.
OrderedJson CellAsJson(const arrow::Array& column, int64_t row);

}  // namespace lockstep
