#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

namespace lockstep {

struct JsonSize {
  int64_t values = 1;  // Lists and objects count, and keys do not.
  int64_t depth = 0;
};

// Needs no memory, where parsing takes up to 50 times the size of the text.
// Exact if the text is valid JSON.
inline JsonSize MeasureJson(std::string_view text) {
  JsonSize size;
  int64_t depth = 0;
  bool in_string = false;
  bool just_opened = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char byte = text[i];
    if (in_string) {
      if (byte == '\\') ++i;
      in_string = byte != '"';
    } else if (byte > ' ') {
      const bool closes = byte == ']' || byte == '}';
      if (byte == ',' || (just_opened && !closes)) ++size.values;
      just_opened = byte == '[' || byte == '{';
      depth += (just_opened ? 1 : 0) - (closes ? 1 : 0);
      size.depth = std::max(size.depth, depth);
      in_string = byte == '"';
    }
  }
  return size;
}

}  // namespace lockstep
