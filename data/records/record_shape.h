// Tells a record's format from its keys.
#pragma once

#include <functional>
#include <string_view>

#include "base/status.h"
#include "data/jinja/value.h"
#include "data/records/record_options.h"

namespace lockstep {

// Refuses a record that fits no format, or several.
absl::StatusOr<RecordFormat> DetectFormat(const Value& record);

// Whether the keys for which `has` is true make a record, or a preference pair.
bool FitsSomeFormat(const std::function<bool(std::string_view key)>& has);

// Explains a record that is in fact all the file's records, in one object.
absl::Status RefuseWholeTable(const Value& record);

}  // namespace lockstep
