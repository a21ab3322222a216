#include "base/status.h"

#include <cerrno>
#include <system_error>

namespace lockstep {

absl::Status SystemError(std::string_view action, std::string_view path) {
  const int number = errno;
  return Error(absl::ErrnoToStatusCode(number), "Cannot {} {}: {}.", action,
               path, std::generic_category().message(number));
}

std::string MessageOf(const absl::Status& status) {
  return std::string(status.message());
}

absl::Status WithContext(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  return Error(status.code(), "{}: {}", context, MessageOf(status));
}

}  // namespace lockstep
