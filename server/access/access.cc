#include "server/access/access.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"

namespace lockstep {

std::string_view BearerToken(std::string_view authorization) {
  constexpr std::string_view kScheme = "bearer ";
  const std::string scheme(authorization.substr(0, kScheme.size()));
  if (absl::AsciiStrToLower(scheme) != kScheme) return "";
  return authorization.substr(kScheme.size());
}

// A method that is not named here is for admins alone.
Role LeastRoleFor(std::string_view method) {
  constexpr std::string_view kService = "/lockstep.v1.JobService/";
  constexpr std::array kReads = {"GetJob",    "ListJobs",   "WatchJob",
                                 "ReadLogs",  "ListNodes",  "DiagnoseJob",
                                 "ListUsage", "ListChanges"};
  constexpr std::array kOwnJobs = {
      "CreateJob", "CancelJob",    "PauseJob",    "ResumeJob",
      "DeleteJob", "MoveJob",      "TraceJob",    "CreateSweep",
      "StepJob",   "CreateFolder", "UploadFiles", "DownloadModel"};
  if (method.starts_with("/lockstep.internal.")) return Role::kAgent;
  if (method.starts_with("/grpc.reflection.")) return Role::kReader;
  if (!method.starts_with(kService)) return Role::kAdmin;
  method.remove_prefix(kService.size());
  if (std::ranges::count(kReads, method) > 0) return Role::kReader;
  return std::ranges::count(kOwnJobs, method) > 0 ? Role::kUser : Role::kAdmin;
}

std::string_view NameOf(Role role) {
  constexpr std::array kNames = {"reader", "user", "admin", "agent"};
  return kNames.at(static_cast<int>(role));
}

absl::Status Caller::CheckOwns(const std::string& thing,
                               const std::string& owner,
                               std::string_view what) const {
  if (Owns(owner)) return absl::OkStatus();
  if (owner.empty())
    return Error(absl::StatusCode::kPermissionDenied,
                 "{} has no owner, so only an admin may {} it.", thing, what);
  return Error(absl::StatusCode::kPermissionDenied,
               "{} belongs to {}. Only they or an admin may {} it.", thing,
               owner, what);
}

absl::StatusOr<Caller> Authenticator::Authorize(
    Role needed, std::string_view authorization) {
  const std::string_view token = BearerToken(authorization);
  if (token.empty()) {
    return absl::UnauthenticatedError(
        "The coordinator needs a token. Name its file with --token-file or "
        "LOCKSTEP_TOKEN_FILE.");
  }
  std::optional<Caller> caller = Identify(token);
  if (!caller) {
    return absl::UnauthenticatedError(
        "The coordinator does not know this token. Ask its operator for one.");
  }
  if (caller->role == needed ||
      (caller->role != Role::kAgent && caller->role > needed))
    return *std::move(caller);
  return Error(absl::StatusCode::kPermissionDenied,
               "This token has the {} role, and the call needs the {}.",
               NameOf(caller->role),
               needed == Role::kUser ? "user, admin or submitter role"
                                     : fmt::format("{} role", NameOf(needed)));
}

absl::Status Authenticator::CheckNotRevoked(std::string_view authorization) {
  if (StillKnows(BearerToken(authorization))) return absl::OkStatus();
  return absl::UnauthenticatedError(
      "This token has been revoked. Ask the coordinator's operator for "
      "another.");
}

bool AccessList::Add(const Caller& caller, const std::string& token) {
  if (const std::optional<Caller> known = Identify(token))
    return *known == caller;
  tokens_.emplace_back(token, caller);
  return true;
}

std::optional<Caller> AccessList::Identify(std::string_view token) {
  const Caller* found = nullptr;
  // In constant time, so that a guess does not learn how much of it is right.
  for (const auto& [known, caller] : tokens_) {
    if (known.size() == token.size() &&
        CRYPTO_memcmp(known.data(), token.data(), known.size()) == 0)
      found = &caller;
  }
  return found == nullptr ? std::nullopt : std::optional(*found);
}

}  // namespace lockstep
