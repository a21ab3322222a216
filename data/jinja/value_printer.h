// Values as Python prints them.
#pragma once

#include <optional>
#include <string>

#include "data/jinja/value.h"

namespace lockstep {

// The options of json.dumps, with transformers' defaults.
struct JsonStyle {
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool sort_keys = false;
  bool ensure_ascii = false;
};

// json.dumps(value), or nullopt if it holds something that JSON cannot.
std::optional<std::string> PrintJson(const Value& value,
                                     const JsonStyle& style = {});

// str(value), or nullopt if it holds a handle. Undefined is the empty string.
std::optional<std::string> PrintText(const Value& value);

}  // namespace lockstep
