// Random names and tokens, and the files that tokens are kept in.
#pragma once

#include <string>
#include <vector>

#include "base/status.h"

namespace lockstep {

// From the kernel's generator, so fit for secrets.
std::string RandomHex(int bytes);

// Fails if the file exists. It has its `mode` from the moment that it does.
absl::Status WriteNewFile(const std::string& path, const std::string& contents,
                          int mode);

// One token a line; blank lines and those that start with # are skipped. There
// is at least one. An error never quotes the file.
absl::StatusOr<std::vector<std::string>> ReadTokens(const std::string& path);

}  // namespace lockstep
