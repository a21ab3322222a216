// One repository's part of huggingface_hub's cache:
//   models--ORG--NAME/blobs/ETAG              A file's bytes.
//   models--ORG--NAME/snapshots/COMMIT/FILE   A relative link to its blob.
//   models--ORG--NAME/refs/REVISION           The commit last seen there.
//   .locks/models--ORG--NAME/ETAG.lock        Held by whoever writes the blob.
#pragma once

#include <optional>
#include <string>

#include "base/file.h"
#include "base/status.h"
#include "hub/repo_name.h"

namespace lockstep {

// Every name given to it must be a plain name or path.
class HubCache {
 public:
  HubCache(const std::string& root, const RepoName& repo);

  std::string SnapshotFolder(const std::string& commit) const;
  std::string BlobPath(const std::string& etag) const;

  // Locks `name` until the descriptor closes. Gives none if it is taken.
  absl::StatusOr<UniqueFd> TryLock(const std::string& name) const;

  // Hold the blob's lock.
  absl::Status Link(const std::string& commit, const std::string& file,
                    const std::string& etag) const;

  // The commit that the repository's revision is known to stand for.
  std::optional<std::string> Commit() const;
  // Hold the lock kRefsLock.
  absl::Status SetCommit(const std::string& commit) const;

  static constexpr const char* kRefsLock = "refs";

 private:
  std::string revision_;
  std::string folder_;
  std::string locks_folder_;
};

}  // namespace lockstep
