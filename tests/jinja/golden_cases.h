// Reading a golden file that has one case on each line.
#pragma once

#include <string_view>
#include <vector>

#include "base/status.h"
#include "data/jinja/value_parser.h"

namespace lockstep {

inline absl::StatusOr<std::vector<Value>> ParseCases(std::string_view jsonl) {
  std::vector<Value> cases;
  for (size_t end = 0; (end = jsonl.find('\n')) != jsonl.npos;) {
    ASSIGN_OR_RETURN(Value row, ParseValue(jsonl.substr(0, end), "cases",
                                           std::ssize(cases) + 1));
    cases.push_back(std::move(row));
    jsonl.remove_prefix(end + 1);
  }
  return cases;
}

}  // namespace lockstep
