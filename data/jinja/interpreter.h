// Runs a parsed template as Jinja does under transformers' settings.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "base/status.h"
#include "data/jinja/parser.h"
#include "data/jinja/value.h"

namespace lockstep::jinja {

struct Input {
  std::string_view name;
  Value value;
};

struct Rendering {
  std::string text;
  // For each item of the input `messages`, what the template printed during its
  // loop's pass over that item. Empty if no pass printed anything.
  std::vector<Range> turns;
  // What each outermost {% generation %} block printed, in order.
  std::vector<Range> generated;
};

// Errors name the template and its line. Safe to call from many threads.
absl::StatusOr<Rendering> RunProgram(const Program& program,
                                     std::span<const Input> inputs);

}  // namespace lockstep::jinja
