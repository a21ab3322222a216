#include "server/access/local_users.h"

#include <grp.h>
#include <poll.h>
#include <pwd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <optional>

#include "absl/strings/numbers.h"
#include "base/text.h"
#include "server/access/socket_owner.h"

namespace lockstep {
namespace {

// getpwuid_r or getgrnam_r, with as much room for the entry's text as it needs.
template <typename Key, typename Entry>
bool LookUpAccount(int (*look_up)(Key, Entry*, char*, size_t, Entry**), Key key,
                   Entry& entry, std::vector<char>& text) {
  Entry* found = nullptr;
  text.resize(4096);
  while (look_up(key, &entry, text.data(), text.size(), &found) == ERANGE)
    text.resize(2 * text.size());
  return found != nullptr;
}

std::string UserName(uid_t user) {
  passwd account{};
  std::vector<char> text;
  return LookUpAccount(&getpwuid_r, user, account, text)
             ? OneLine(account.pw_name)
             : fmt::format("user {}", user);
}

std::optional<gid_t> FindGroup(const std::string& name) {
  group entry{};
  std::vector<char> text;
  if (LookUpAccount(&getgrnam_r, name.c_str(), entry, text))
    return entry.gr_gid;
  gid_t number = 0;
  return absl::SimpleAtoi(name, &number) ? std::optional(number) : std::nullopt;
}

std::vector<gid_t> GroupsOf(uid_t user) {
  passwd account{};
  std::vector<char> text;
  if (!LookUpAccount(&getpwuid_r, user, account, text)) return {};
  int count = NGROUPS_MAX;
  std::vector<gid_t> groups(count);
  if (getgrouplist(account.pw_name, account.pw_gid, groups.data(), &count) < 0)
    return {};
  groups.resize(count);
  return groups;
}

}  // namespace

absl::Status LocalUsers::CheckSupported() {
  HostPort address{.host = "127.0.0.1"};
  ASSIGN_OR_RETURN(const UniqueFd listener, address.Listen());
  ASSIGN_OR_RETURN(const UniqueFd caller, address.Connect());
  pollfd calls{.fd = listener.get(), .events = POLLIN};
  poll(&calls, 1, /*timeout=*/10'000);
  const UniqueFd call(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (PeerOwner(call.get())) return absl::OkStatus();
  return FailedPrecondition(
      "This system does not say which user owns a connection, so other users "
      "cannot be kept out. Mount /proc, or use a coordinator with "
      "--credentials.");
}

bool LocalUsers::IncludesPeerOf(int socket) const {
  const std::optional<uid_t> user = PeerOwner(socket);
  return user && Includes(*user);
}

absl::StatusOr<UniqueFd> LocalUsers::ConnectTo(const HostPort& server) const {
  constexpr int kMillisecondsToAccept = 2000;
  ASSIGN_OR_RETURN(UniqueFd connection, server.Connect());
  // The other end has no owner until it is accepted. HTTP/2 servers then speak.
  pollfd greeting{.fd = connection.get(), .events = POLLIN};
  poll(&greeting, 1, kMillisecondsToAccept);
  const std::optional<uid_t> user = PeerOwner(connection.get());
  if (!user) return absl::UnavailableError("it does not answer");
  if (Includes(*user)) return connection;
  return Error(
      absl::StatusCode::kPermissionDenied,
      "The server at {} belongs to {}, whose jobs would run as {}. To "
      "take them, give the agent --allow-group with a group of theirs.",
      server.ToString(), UserName(*user), UserName(geteuid()));
}

std::string LocalUsers::Refusal() const {
  if (groups_.empty()) {
    return fmt::format(
        "This coordinator serves only {}, who started it. Start your own on "
        "another port, or ask them to give it --allow-group or --credentials.",
        UserName(geteuid()));
  }
  return fmt::format(
      "This coordinator serves only the members of the group {}. Ask this "
      "machine's administrator to add you.",
      ListAlternatives(groups_));
}

std::vector<std::string> LocalUsers::UnknownGroups() const {
  std::vector<std::string> unknown = groups_;
  std::erase_if(unknown, [](const std::string& name) {
    return FindGroup(name).has_value();
  });
  return unknown;
}

bool LocalUsers::Includes(uid_t user) const {
  if (user == 0 || user == geteuid()) return true;
  if (groups_.empty()) return false;
  const std::vector<gid_t> theirs = GroupsOf(user);
  return std::ranges::any_of(groups_, [&](const std::string& name) {
    const std::optional<gid_t> group = FindGroup(name);
    return group && std::ranges::count(theirs, *group) > 0;
  });
}

}  // namespace lockstep
