#include "hub/hub_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>

#include "base/durable_file.h"
#include "base/json.h"

namespace lockstep {
namespace {

constexpr int kListingVersion = 1;

}  // namespace

HubCache::HubCache(const std::string& root, const RepoName& repo)
    : revision_(repo.revision) {
  const std::string name =
      fmt::format("{}s--{}--{}", repo.kind(), repo.owner, repo.name);
  folder_ = JoinPath(root, name);
  locks_folder_ = JoinPath(root, ".locks/" + name);
}

std::string HubCache::SnapshotFolder(const std::string& commit) const {
  return JoinPath(folder_, "snapshots/" + commit);
}

std::string HubCache::BlobPath(const std::string& etag) const {
  return JoinPath(folder_, "blobs/" + etag);
}

std::string HubCache::PartialPath(const std::string& etag) const {
  return BlobPath(etag) + ".lockstep";
}

std::string HubCache::ListingPath(const std::string& commit) const {
  return JoinPath(folder_, "lockstep/" + commit + ".json");
}

std::optional<std::set<std::string>> HubCache::Listing(
    const std::string& commit) const {
  const Json listing = ReadJsonObject(ListingPath(commit)).value_or(Json());
  const Json& files = Member(listing, "files");
  if (Member(listing, "format_version") != kListingVersion ||
      !files.is_array() ||
      !std::all_of(files.begin(), files.end(), std::mem_fn(&Json::is_string)))
    return std::nullopt;
  return files.get<std::set<std::string>>();
}

absl::Status HubCache::KeepListing(const std::string& commit,
                                   const std::set<std::string>& files) const {
  RETURN_IF_ERROR(CreateFolders(ParentFolder(ListingPath(commit))));
  return WriteFileDurably(
      ListingPath(commit),
      Json{{"format_version", kListingVersion}, {"files", files}}.dump());
}

absl::StatusOr<UniqueFd> HubCache::TryLock(const std::string& name) const {
  RETURN_IF_ERROR(CreateFolders(locks_folder_));
  const std::string path = JoinPath(locks_folder_, name + ".lock");
  ASSIGN_OR_RETURN(UniqueFd fd, OpenFile(path, O_RDWR | O_CREAT));
  if (flock(fd.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) return UniqueFd();
    return SystemError("lock", path);
  }
  // A holder may remove the file as it lets go, and then this lock is on a
  // file that nobody else can see.
  struct stat status {};
  if (fstat(fd.get(), &status) != 0) return SystemError("examine", path);
  if (status.st_nlink == 0) return UniqueFd();
  return fd;
}

absl::Status HubCache::Link(const std::string& commit, const std::string& file,
                            const std::string& etag) const {
  const std::string link = JoinPath(SnapshotFolder(commit), file);
  std::string target = "../../blobs/" + etag;
  for (const char c : file) {
    if (c == '/') target.insert(0, "../");
  }
  RETURN_IF_ERROR(CreateFolders(ParentFolder(link)));
  return ReplaceSymlink(link, target);
}

std::optional<std::string> HubCache::Commit() const {
  if (IsCommitHash(revision_)) return revision_;
  const absl::StatusOr<std::string> commit =
      ReadFile(JoinPath(folder_, "refs/" + revision_), /*max_bytes=*/64);
  if (!commit.ok() || !IsCommitHash(*commit)) return std::nullopt;
  return *commit;
}

absl::Status HubCache::SetCommit(const std::string& commit) const {
  const std::string path = JoinPath(folder_, "refs/" + revision_);
  RETURN_IF_ERROR(CreateFolders(ParentFolder(path)));
  return WriteFileDurably(path, commit);
}

}  // namespace lockstep
