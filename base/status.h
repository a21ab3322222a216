// Building, annotating and propagating absl::Status.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define LOCKSTEP_PASTE_TOKENS(a, b) a##b
#define LOCKSTEP_PASTE(a, b) LOCKSTEP_PASTE_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): these arguments are declared.
#define LOCKSTEP_RETURN_IF_ERROR(status, expression)                     \
  do {                                                                   \
    if (absl::Status status = (expression); !status.ok()) return status; \
  } while (false)
#define LOCKSTEP_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                                 \
  if (!result.ok()) return result.status();                   \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define RETURN_IF_ERROR(expression) \
  LOCKSTEP_RETURN_IF_ERROR(LOCKSTEP_PASTE(status_, __COUNTER__), expression)
#define ASSIGN_OR_RETURN(target, expression)                              \
  LOCKSTEP_ASSIGN_OR_RETURN(LOCKSTEP_PASTE(result_, __COUNTER__), target, \
                            expression)

namespace lockstep {

template <typename... Args>
absl::Status Error(absl::StatusCode code, fmt::format_string<Args...> format,
                   Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

// What the user gave us is wrong.
template <typename... Args>
absl::Status InvalidArgument(fmt::format_string<Args...> format,
                             Args&&... args) {
  return Error(absl::StatusCode::kInvalidArgument, format,
               std::forward<Args>(args)...);
}

// The request is well formed, but the world is not in a state to serve it.
template <typename... Args>
absl::Status FailedPrecondition(fmt::format_string<Args...> format,
                                Args&&... args) {
  return Error(absl::StatusCode::kFailedPrecondition, format,
               std::forward<Args>(args)...);
}

// Stored bytes are truncated or damaged.
template <typename... Args>
absl::Status DataLoss(fmt::format_string<Args...> format, Args&&... args) {
  return Error(absl::StatusCode::kDataLoss, format,
               std::forward<Args>(args)...);
}

// "Cannot <action> <path>: <errno's text>.", from the current errno.
absl::Status SystemError(std::string_view action, std::string_view path);

std::string MessageOf(const absl::Status& status);

// "<context>: <message>" under the same code and blame. OK stays OK.
absl::Status WithContext(std::string_view context, const absl::Status& status);

// Says that an error is not the job's own fault, so that another attempt may
// succeed: on another node, or on any.
enum class Blame : uint8_t { kNode, kNobody };
absl::Status WithBlame(Blame blame, absl::Status status);
std::optional<Blame> BlameOf(const absl::Status& status);

}  // namespace lockstep
