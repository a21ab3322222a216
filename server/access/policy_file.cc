#include "server/access/policy_file.h"

#include <functional>
#include <set>

#include "base/buckets.h"
#include "base/logging.h"
#include "base/text.h"
#include "base/text_decoder.h"
#include "config/spec_fields.h"
#include "config/yaml_document.h"
#include "server/access/token_folder.h"

namespace lockstep {
namespace {

using internal::UserLimits;

class PolicyReader {
 public:
  PolicyReader(const std::string& path, const AllowedPaths& allowed)
      : path_(path), allowed_(allowed) {}

  absl::StatusOr<UserPolicy> Read(const std::string& text) const {
    ASSIGN_OR_RETURN(const YamlNode root,
                     ParseYamlDocument(text, [this](int line) {
                       return fmt::format("{}:{}", path_, line);
                     }));
    if (root.kind == YamlNode::Kind::kNull)
      return InvalidArgument(
          "{} is empty. A policy has `default`, `users` or both.", path_);
    UserLimits defaults;
    std::map<std::string, UserLimits> users;
    const auto read_user = [&](const YamlNode& name, const YamlNode& limits) {
      if (!IsUserName(name.text))
        return Wrong(
            name,
            "cannot be a user's name. Spell it as their token's file does.");
      return ReadLimits(limits, users[name.text]);
    };
    RETURN_IF_ERROR(
        ForEachEntry(root, [&](const YamlNode& key, const YamlNode& value) {
          if (key.text == "default") return ReadLimits(value, defaults);
          if (key.text == "users") return ForEachEntry(value, read_user);
          return Wrong(key, "is not a key of a policy. Use default or users.");
        }));
    return UserPolicy(std::move(defaults), std::move(users));
  }

 private:
  using Visit =
      std::function<absl::Status(const YamlNode& key, const YamlNode& value)>;

  absl::Status Wrong(const YamlNode& node, std::string_view problem) const {
    return InvalidArgument("{}:{}: {} {}", path_, node.line,
                           node.text.empty() ? "this" : Excerpt(node.text, 100),
                           problem);
  }

  absl::Status ForEachEntry(const YamlNode& mapping, const Visit& visit) const {
    if (mapping.kind != YamlNode::Kind::kMapping &&
        mapping.kind != YamlNode::Kind::kNull)
      return Wrong(mapping, "must be a mapping. Write KEY: VALUE.");
    std::set<std::string> seen;
    for (size_t i = 0; i < mapping.children.size(); i += 2) {
      const YamlNode& key = *mapping.children[i];
      if (!seen.insert(key.text).second)
        return Wrong(key, "is given twice. Keep one.");
      RETURN_IF_ERROR(visit(key, *mapping.children[i + 1]));
    }
    return absl::OkStatus();
  }

  absl::Status ReadLimits(const YamlNode& node, UserLimits& limits) const {
    return ForEachEntry(node, [&](const YamlNode& key, const YamlNode& value) {
      const auto* field = UserLimits::descriptor()->FindFieldByName(key.text);
      if (field == nullptr)
        return Wrong(
            key,
            "is not a limit. Use gpus, max_priority, max_hours, storage_gib or "
            "folders.");
      if (field->is_repeated()) return ReadFolders(key, value, limits);
      const absl::Status set = SetScalar(limits, *field, value.text);
      if (!set.ok()) return Wrong(key, MessageOf(set));
      if (limits.gpus() < 0 || limits.storage_gib() < 0)
        return Wrong(key, "must be 0 or more.");
      return limits.has_max_hours() && limits.max_hours() <= 0
                 ? Wrong(key, "must be above 0.")
                 : absl::OkStatus();
    });
  }

  absl::Status ReadFolders(const YamlNode& key, const YamlNode& value,
                           UserLimits& limits) const {
    const std::vector<YamlNode::Pointer> folders =
        value.kind == YamlNode::Kind::kSequence
            ? value.children
            : std::vector{std::make_shared<const YamlNode>(value)};
    if (folders.empty())
      return Wrong(key, "is empty. List a folder, or remove the key.");
    for (const YamlNode::Pointer& folder : folders) {
      if (!IsAbsolutePath(folder->text))
        return Wrong(*folder, "must be an absolute path, or an s3:// prefix.");
      if (!allowed_.Check(folder->text).ok())
        return Wrong(
            *folder,
            "is outside --allow-path. Move it, or allow it there too.");
      limits.add_folders(folder->text);
    }
    return absl::OkStatus();
  }

  const std::string& path_;
  const AllowedPaths& allowed_;
};

}  // namespace

absl::StatusOr<UserPolicy> ReadPolicyFile(const std::string& path,
                                          const AllowedPaths& allowed) {
  const absl::StatusOr<std::string> text = ReadTextFile(path, 1 << 20);
  if (!text.ok()) return InvalidArgument("{}", MessageOf(text.status()));
  return PolicyReader(path, allowed).Read(*text);
}

absl::StatusOr<UserPolicy> PolicyFile::Read() {
  stamp_ = FileStamp::Of(path_);
  ASSIGN_OR_RETURN(UserPolicy policy, ReadPolicyFile(path_, allowed_));
  // Not an error, since a token may be added later.
  const std::set<std::string> known = NamesWithTokens(credentials_);
  for (const std::string& name : policy.NamesWithEntries()) {
    if (known.contains(name)) continue;
    LogWarning(
        "{} has an entry for {}, who has no token in {}. Correct the name, or "
        "add them with `lockstep credentials --add-user`.",
        path_, name, credentials_);
  }
  if (policy_) {
    policy_->Replace(policy);
  } else {
    policy_ = std::move(policy);
  }
  return *policy_;
}

void PolicyFile::ApplyEdits() {
  if (FileStamp::Of(path_) == stamp_) return;
  if (const absl::Status read = Read().status(); read.ok()) {
    LogInfo("The policy is now as {} has it.", path_);
  } else {
    LogWarning("{} The previous policy stays in force.", MessageOf(read));
  }
}

}  // namespace lockstep
