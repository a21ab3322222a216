#pragma once

#include <optional>
#include <string>

#include "base/allowed_paths.h"
#include "base/file_stamp.h"
#include "server/cluster/user_policy.h"

namespace lockstep {

// docs/sharing.md describes the file. Its folders must lie within `allowed`.
// Errors: INVALID_ARGUMENT, which names the line.
absl::StatusOr<UserPolicy> ReadPolicyFile(const std::string& path,
                                          const AllowedPaths& allowed);

// A policy file that may be edited while the coordinator runs.
class PolicyFile {
 public:
  // `credentials` is the folder of the users' tokens.
  PolicyFile(std::string path, AllowedPaths allowed, std::string credentials)
      : path_(std::move(path)),
        allowed_(std::move(allowed)),
        credentials_(std::move(credentials)) {}

  // As ReadPolicyFile. It warns of entries for users who have no token.
  absl::StatusOr<UserPolicy> Read();
  // Brings the policy that Read gave up to date, if the file has changed. An
  // edit that cannot be read is logged, once, and changes nothing.
  void ApplyEdits();

 private:
  std::string path_;
  AllowedPaths allowed_;
  std::string credentials_;
  std::optional<FileStamp> stamp_;  // As of the last reading.
  std::optional<UserPolicy> policy_;
};

}  // namespace lockstep
