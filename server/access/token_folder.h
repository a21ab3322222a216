#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/file_stamp.h"
#include "base/mutex.h"
#include "base/stopwatch.h"
#include "server/access/access.h"

namespace lockstep {

// The tokens in a folder of credentials, one a line:
//   users/NAME.token, admins/NAME.token, readers/NAME.token
//   reader.token, submitter.token (an admin), agent.token
// A change to the files counts from the next call. A file that has become
// unusable is logged, and its tokens are refused.
class TokenFolder final : public Authenticator {
 public:
  // Here, a file that is unusable is an error.
  static absl::StatusOr<std::shared_ptr<TokenFolder>> Open(
      const std::string& folder);

  explicit TokenFolder(std::string folder) : folder_(std::move(folder)) {}

  std::optional<Caller> Identify(std::string_view token) override;
  bool StillKnows(std::string_view token) override;
  std::optional<std::vector<std::string>> AgentTokens() override;

  struct File {
    bool operator==(const File&) const = default;

    std::string path;
    Caller caller;
    FileStamp stamp;
  };

 private:
  absl::Status Refresh() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RefreshOrWarn() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string folder_;
  Mutex mutex_;
  std::vector<File> files_ ABSL_GUARDED_BY(mutex_);
  AccessList tokens_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::vector<std::string>> agent_tokens_ ABSL_GUARDED_BY(mutex_);
  Stopwatch since_refresh_ ABSL_GUARDED_BY(mutex_);
};

// The three files at the folder's top, which every new folder gets.
std::vector<std::string> SharedTokenFileNames();

// Letters, digits and "._-@", up to 64, starting with a letter or a digit.
bool IsUserName(std::string_view name);

std::set<std::string> NamesWithTokens(const std::string& folder);

// Returns the path of the new token's file.
absl::StatusOr<std::string> AddUser(const std::string& folder,
                                    const Caller& user);
absl::Status RemoveUser(const std::string& folder, const std::string& name);

}  // namespace lockstep
