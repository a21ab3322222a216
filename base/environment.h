#pragma once

#include <cstdlib>
#include <initializer_list>
#include <string>

namespace lockstep {

// The first of these environment variables that is set and not empty, or "".
inline std::string Variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return "";
}

}  // namespace lockstep
