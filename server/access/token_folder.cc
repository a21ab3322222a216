#include "server/access/token_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "base/durable_file.h"
#include "base/logging.h"
#include "base/secrets.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr std::string_view kTokenSuffix = ".token";
constexpr std::string_view kNameRule =
    "A name has up to 64 letters, digits and \"._-@\", and starts with a "
    "letter or a digit.";
constexpr std::array kSharedTokens = {std::pair{"reader", Role::kReader},
                                      std::pair{"submitter", Role::kAdmin},
                                      std::pair{"agent", Role::kAgent}};

std::string SubfolderOf(const std::string& folder, Role role) {
  return JoinPath(folder, fmt::format("{}s", NameOf(role)));
}

std::vector<TokenFolder::File> ListTokenFiles(const std::string& folder) {
  std::vector<TokenFolder::File> files;
  const auto add = [&](const std::string& parent, const Caller& caller) {
    const std::string path =
        JoinPath(parent, caller.name + std::string(kTokenSuffix));
    if (const std::optional<FileStamp> stamp = FileStamp::Of(path))
      files.push_back({path, caller, *stamp});
  };
  for (const auto& [name, role] : kSharedTokens) add(folder, {name, role});
  for (const Role role : {Role::kReader, Role::kUser, Role::kAdmin}) {
    const std::string subfolder = SubfolderOf(folder, role);
    for (const std::string& name :
         ListFolder(subfolder).value_or(std::vector<std::string>())) {
      if (name.ends_with(kTokenSuffix) && !name.starts_with('.'))
        add(subfolder,
            {name.substr(0, name.size() - kTokenSuffix.size()), role});
    }
  }
  return files;
}

}  // namespace

absl::StatusOr<std::shared_ptr<TokenFolder>> TokenFolder::Open(
    const std::string& folder) {
  auto opened = std::make_shared<TokenFolder>(folder);
  TokenFolder& tokens = *opened;
  const MutexLock lock(tokens.mutex_);
  RETURN_IF_ERROR(tokens.Refresh());
  return opened;
}

std::optional<Caller> TokenFolder::Identify(std::string_view token) {
  const MutexLock lock(mutex_);
  RefreshOrWarn();
  return tokens_.Identify(token);
}

bool TokenFolder::StillKnows(std::string_view token) {
  const MutexLock lock(mutex_);
  if (since_refresh_.Seconds() >= 1) RefreshOrWarn();
  return tokens_.Identify(token).has_value();
}

std::optional<std::vector<std::string>> TokenFolder::AgentTokens() {
  const MutexLock lock(mutex_);
  RefreshOrWarn();
  return agent_tokens_;
}

void TokenFolder::RefreshOrWarn() {
  if (const absl::Status status = Refresh(); !status.ok())
    LogWarning("{}", MessageOf(status));
}

absl::Status TokenFolder::Refresh() {
  since_refresh_.Lap();
  std::vector<File> files = ListTokenFiles(folder_);
  if (files == files_) return absl::OkStatus();
  files_ = std::move(files);
  tokens_ = {};
  agent_tokens_.reset();
  absl::Status problem;
  for (const File& file : files_) {
    if (!IsUserName(file.caller.name)) {
      problem.Update(FailedPrecondition("{} is not named for a user. {}",
                                        OneLine(file.path), kNameRule));
      continue;
    }
    const absl::StatusOr<std::vector<std::string>> tokens =
        ReadTokens(file.path);
    problem.Update(tokens.status());
    if (tokens.ok() && file.caller.role == Role::kAgent)
      agent_tokens_ = *tokens;
    for (const std::string& token :
         tokens.value_or(std::vector<std::string>())) {
      if (!tokens_.Add(file.caller, token))
        problem.Update(
            FailedPrecondition("{} holds a token that another role or user has "
                               "too. Give each its own.",
                               file.path));
    }
  }
  return problem;
}

std::vector<std::string> SharedTokenFileNames() {
  std::vector<std::string> names;
  names.reserve(kSharedTokens.size());
  for (const auto& [name, role] : kSharedTokens)
    names.push_back(name + std::string(kTokenSuffix));
  return names;
}

bool IsUserName(std::string_view name) {
  return !name.empty() && name.size() <= 64 && absl::ascii_isalnum(name[0]) &&
         std::ranges::all_of(name, [](char c) {
           return absl::ascii_isalnum(c) ||
                  std::string_view("._-@").find(c) != std::string_view::npos;
         });
}

std::set<std::string> NamesWithTokens(const std::string& folder) {
  std::set<std::string> names;
  for (const TokenFolder::File& file : ListTokenFiles(folder))
    names.insert(file.caller.name);
  return names;
}

absl::StatusOr<std::string> AddUser(const std::string& folder,
                                    const Caller& user) {
  if (!IsUserName(user.name))
    return InvalidArgument("--add-user is \"{}\". {}", Excerpt(user.name, 80),
                           kNameRule);
  struct stat parent {};
  if (stat(folder.c_str(), &parent) != 0 ||
      !PathExists(JoinPath(folder, "server.pem")))
    return FailedPrecondition(
        "{} holds no credentials. Make them first, with --host.", folder);
  for (const TokenFolder::File& file : ListTokenFiles(folder)) {
    if (file.caller.name == user.name)
      return FailedPrecondition(
          "{} already has a token, in {}. To replace it, use --remove-user "
          "first.",
          user.name, file.path);
  }
  const std::string subfolder = SubfolderOf(folder, user.role);
  std::string path = JoinPath(subfolder, user.name + std::string(kTokenSuffix));
  RETURN_IF_ERROR(CreateFolder(subfolder));
  RETURN_IF_ERROR(WriteNewFile(path, RandomHex(32) + "\n", 0600));
  // So that the coordinator's user can read what root has added.
  for (const std::string& made : {subfolder, path}) {
    if (geteuid() == 0 &&
        lchown(made.c_str(), parent.st_uid, parent.st_gid) != 0)
      return SystemError("hand over", made);
  }
  RETURN_IF_ERROR(SyncFolder(subfolder));
  return path;
}

absl::Status RemoveUser(const std::string& folder, const std::string& name) {
  bool removed = false;
  for (const TokenFolder::File& file : ListTokenFiles(folder)) {
    if (file.caller.name != name || file.caller.role == Role::kAgent) continue;
    RETURN_IF_ERROR(RemoveRecursively(file.path));
    RETURN_IF_ERROR(SyncFolder(ParentFolder(file.path)));
    removed = true;
  }
  if (removed) return absl::OkStatus();
  return FailedPrecondition(
      "{} holds no user's token for \"{}\". Check the name.", folder,
      Excerpt(name, 80));
}

}  // namespace lockstep
