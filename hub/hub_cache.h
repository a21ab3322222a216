// One repository's part of huggingface_hub's cache:
//   models--ORG--NAME/blobs/ETAG              A file's bytes.
//   models--ORG--NAME/snapshots/COMMIT/FILE   A relative link to its blob.
//   models--ORG--NAME/refs/REVISION           The commit last seen there.
//   .locks/models--ORG--NAME/ETAG.lock        Held by whoever writes the blob.
// And Lockstep's own, which huggingface_hub passes over:
//   models--ORG--NAME/blobs/ETAG.lockstep     The start of a blob.
//   models--ORG--NAME/lockstep/COMMIT.json    The files that the commit has.
#pragma once

#include <optional>
#include <set>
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
  // Not huggingface_hub's .incomplete, which some versions fill out of order.
  std::string PartialPath(const std::string& etag) const;

  // A commit never changes, so its listing is asked for only once.
  std::optional<std::set<std::string>> Listing(const std::string& commit) const;
  // Hold the lock kListingLock.
  absl::Status KeepListing(const std::string& commit,
                           const std::set<std::string>& files) const;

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
  static constexpr const char* kListingLock = "lockstep-listing";

 private:
  std::string ListingPath(const std::string& commit) const;

  std::string revision_;
  std::string folder_;
  std::string locks_folder_;
};

}  // namespace lockstep
