// How the parts of the Jinja interpreter give up. A Failure unwinds their
// recursion as far as ParseProgram or RunProgram, which return it as a Status.
// Nothing outside namespace jinja ever sees one.
#pragma once

#include <fmt/core.h>

#include <string>
#include <utility>

namespace lockstep::jinja {

struct Failure {
  std::string message;
  int line = 0;  // 0 stands for the line being worked on.
};

template <typename... Args>
[[noreturn]] void FailAt(int line, fmt::format_string<Args...> format,
                         Args&&... args) {
  throw Failure{fmt::format(format, std::forward<Args>(args)...), line};
}

template <typename... Args>
[[noreturn]] void Fail(fmt::format_string<Args...> format, Args&&... args) {
  FailAt(0, format, std::forward<Args>(args)...);
}

inline std::string UnsupportedMessage(std::string_view what) {
  return fmt::format(
      "{} is not supported. Rewrite the template without it, or choose another "
      "with data.chat_template",
      what);
}

[[noreturn]] inline void Unsupported(std::string_view what, int line = 0) {
  throw Failure{UnsupportedMessage(what), line};
}

}  // namespace lockstep::jinja
