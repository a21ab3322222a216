// What a job picked by measuring its GPUs. Every rank and every later attempt
// uses the same picks, and so rounds alike. docs/output.md describes the file.
#pragma once

#include <map>
#include <string>

#include "base/status.h"

namespace lockstep {

// A key holds no "=".
using KernelChoices = std::map<std::string, std::string>;

// `source` is the text's name in an error.
absl::StatusOr<KernelChoices> ParseKernelChoices(const std::string& text,
                                                 const std::string& source);
std::string FormatKernelChoices(const KernelChoices& choices);

}  // namespace lockstep
