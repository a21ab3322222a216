#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace lockstep {

enum class Role { kReader, kUser, kAdmin, kAgent };

std::string_view NameOf(Role role);

// `method` is gRPC's "/package.Service/Method".
Role LeastRoleFor(std::string_view method);

// What follows "Bearer " in a call's authorization, or "".
std::string_view BearerToken(std::string_view authorization);

// Whose token a call has. Where there are no tokens, everyone who is let in is
// this default.
struct Caller {
  bool is_admin() const { return role == Role::kAdmin; }
  // An admin counts as the owner of everything.
  bool Owns(const std::string& owner) const {
    return is_admin() || (!owner.empty() && name == owner);
  }
  // `what` completes "Only they or an admin may ...".
  absl::Status CheckOwns(const std::string& thing, const std::string& owner,
                         std::string_view what) const;

  bool operator==(const Caller&) const = default;

  std::string name;
  Role role = Role::kAdmin;
};

// Threading: any thread may call any method.
class Authenticator {
 public:
  virtual ~Authenticator() = default;

  virtual std::optional<Caller> Identify(std::string_view token) = 0;
  // For a stream to ask as often as it likes. It may be a second out of date.
  virtual bool StillKnows(std::string_view token) {
    return Identify(token).has_value();
  }
  // Those that agents may have, or nullopt while that cannot be told.
  virtual std::optional<std::vector<std::string>> AgentTokens() {
    return std::nullopt;
  }

  // `authorization` is the call's metadata of that name.
  // Errors: UNAUTHENTICATED, or PERMISSION_DENIED for the wrong role.
  absl::StatusOr<Caller> Authorize(Role needed, std::string_view authorization);
  // For a stream that Authorize once let in.
  absl::Status CheckNotRevoked(std::string_view authorization);
};

// Tokens that do not change.
class AccessList final : public Authenticator {
 public:
  // False if the token is already someone else's.
  bool Add(const Caller& caller, const std::string& token);

  std::optional<Caller> Identify(std::string_view token) override;

 private:
  std::vector<std::pair<std::string, Caller>> tokens_;
};

}  // namespace lockstep
