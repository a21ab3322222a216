#include "base/status.h"

#include <cerrno>
#include <system_error>

namespace lockstep {
namespace {

constexpr const char* kBlameKey = "lockstep/blame";

}  // namespace

absl::Status SystemError(std::string_view action, std::string_view path) {
  const int number = errno;
  absl::StatusCode code = absl::ErrnoToStatusCode(number);
  // That code means memory here. A smaller layout would not mend a full disk.
  if (code == absl::StatusCode::kResourceExhausted && number != ENOMEM)
    code = absl::StatusCode::kFailedPrecondition;
  return Error(code, "Cannot {} {}: {}.", action, path,
               std::generic_category().message(number));
}

std::string MessageOf(const absl::Status& status) {
  return std::string(status.message());
}

absl::Status WithContext(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  absl::Status longer =
      Error(status.code(), "{}: {}", context, MessageOf(status));
  status.ForEachPayload([&](absl::string_view key, const absl::Cord& payload) {
    longer.SetPayload(key, payload);
  });
  return longer;
}

absl::Status WithBlame(Blame blame, absl::Status status) {
  status.SetPayload(kBlameKey,
                    absl::Cord(blame == Blame::kNode ? "node" : "nobody"));
  return status;
}

std::optional<Blame> BlameOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kBlameKey);
  if (!payload) return std::nullopt;
  return *payload == "node" ? Blame::kNode : Blame::kNobody;
}

}  // namespace lockstep
