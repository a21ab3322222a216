#pragma once

#include <unistd.h>

#include <string_view>

#include "base/file.h"
#include "base/text.h"

namespace lockstep {

// Writes to standard output. A terminal gets the text as Printable, so that no
// model, dataset or server can drive it. A pipe or a file gets it as it is.
inline absl::Status WriteStandardOutput(std::string_view text) {
  constexpr std::string_view kName = "standard output";
  return isatty(STDOUT_FILENO) == 1
             ? WriteAll(STDOUT_FILENO, Printable(text), kName)
             : WriteAll(STDOUT_FILENO, text, kName);
}

}  // namespace lockstep
