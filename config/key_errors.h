// Errors that name a job's key.
#pragma once

#include <string>
#include <string_view>

#include "base/buckets.h"
#include "base/status.h"

namespace lockstep {

template <typename T>
absl::StatusOr<T> AtKey(std::string_view key, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  if (absl::IsPermissionDenied(result.status()) &&
      MessageOf(result.status()).find("--allow-path") != std::string::npos)
    return WithContext(key, result.status());
  const std::string message =
      fmt::format("{}: {}", key, MessageOf(result.status()));
  // A Hub that cannot be reached is no fault of the job's.
  if (absl::IsUnavailable(result.status()))
    return WithBlame(Blame::kNobody, absl::FailedPreconditionError(message));
  return absl::IsCancelled(result.status())
             ? absl::FailedPreconditionError(message)
             : absl::InvalidArgumentError(message);
}

inline absl::Status CheckAbsolute(std::string_view key,
                                  const std::string& path) {
  constexpr size_t kMaxPathBytes = 4096;
  if (path.empty()) return InvalidArgument("{} is missing. Add it.", key);
  if (path.size() > kMaxPathBytes) {
    return InvalidArgument("{} is over {} bytes long. Shorten it.", key,
                           kMaxPathBytes);
  }
  if (IsAbsolutePath(path) && path.find('\0') == std::string::npos)
    return absl::OkStatus();
  return InvalidArgument("{} is \"{}\", but the API needs an absolute path.",
                         key, path);
}

}  // namespace lockstep
