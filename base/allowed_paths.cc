#include "base/allowed_paths.h"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <utility>

#include "base/buckets.h"
#include "base/file.h"
#include "base/storage_area.h"
#include "base/text.h"

namespace lockstep {
namespace {

// Unlike weakly_canonical, it follows a link whose target does not exist yet,
// as creating a file there would. Gives "" for a loop of links.
std::string FollowLinks(const std::string& path) {
  // A bucket's links lead only downwards from their own folder.
  if (IsBucketPath(path)) return CleanBucketPath(path);
  using Path = std::filesystem::path;
  constexpr int kMaxLinks = 40;
  std::error_code error;
  const Path absolute = std::filesystem::absolute(path, error);
  std::deque<Path> parts(absolute.begin(), absolute.end());
  Path resolved;
  for (int links = 0; !parts.empty();) {
    const Path part = std::move(parts.front());
    parts.pop_front();
    if (part == "..") {
      resolved = resolved.parent_path();
    } else if (part != "." && !part.empty()) {
      const Path target = std::filesystem::read_symlink(resolved / part, error);
      if (error) {
        resolved /= part;
      } else {
        if (++links > kMaxLinks) return "";
        parts.insert(parts.begin(), target.begin(), target.end());
      }
    }
  }
  return resolved;
}

// A job's errors quote its files, so these would leak from an allowed folder.
bool IsCoordinatorSecret(const std::string& path) {
  const std::string name = FileName(path);
  return name.ends_with(".token") || name == "server.key" ||
         name.starts_with("lockstep.db");
}

thread_local const AllowedPaths* thread_confinement = nullptr;

AllowedPaths& ProcessConfinement() {
  // Never destroyed, since threads may use files until the process ends.
  static auto* const kAllowed = new AllowedPaths;
  return *kAllowed;
}

}  // namespace

AllowedPaths::AllowedPaths(const std::vector<std::string>& folders) {
  for (const std::string& folder : folders)
    folders_.push_back(FollowLinks(folder));
}

absl::Status AllowedPaths::Check(const std::string& path) const {
  return folders_.empty() ? absl::OkStatus()
                          : CheckResolved(FollowLinks(path), path);
}

absl::Status AllowedPaths::CheckOpened(int fd, const std::string& path) const {
  if (folders_.empty()) return absl::OkStatus();
  std::error_code error;
  return CheckResolved(
      std::filesystem::read_symlink(fmt::format("/proc/self/fd/{}", fd), error),
      path);
}

bool AllowedPaths::MayList(const std::string& folder) const {
  if (folders_.empty()) return true;
  const std::string resolved = FollowLinks(folder);
  return std::ranges::any_of(folders_, [&](const std::string& allowed) {
    return IsAtOrUnder(resolved, allowed) || IsAtOrUnder(allowed, resolved);
  });
}

absl::Status AllowedPaths::CheckResolved(const std::string& resolved,
                                         const std::string& path) const {
  // A user's storage area is not allowed along with a folder above it.
  const std::string area = StorageAreaOf(resolved);
  const bool is_under_one =
      std::ranges::any_of(folders_, [&](const std::string& folder) {
        return IsAtOrUnder(resolved, folder) && folder.size() >= area.size();
      });
  if (is_under_one && !IsCoordinatorSecret(resolved)) return absl::OkStatus();
  if (is_under_one) {
    return Error(
        absl::StatusCode::kPermissionDenied,
        "{} is named as a coordinator's tokens, key or database are, "
        "which no job may use under --allow-path. If it is data, rename it.",
        path);
  }
  return Error(absl::StatusCode::kPermissionDenied,
               "{} leads outside the coordinator's --allow-path, or the "
               "folders that its policy gives you. Use a path under {}.",
               path, ListAlternatives(folders_));
}

void ConfineFiles(AllowedPaths allowed) {
  ProcessConfinement() = std::move(allowed);
}

const AllowedPaths& FileConfinement() {
  return thread_confinement != nullptr ? *thread_confinement
                                       : ProcessConfinement();
}

ScopedFileConfinement::ScopedFileConfinement(AllowedPaths allowed)
    : allowed_(std::move(allowed)),
      outer_(std::exchange(thread_confinement, &allowed_)) {}

ScopedFileConfinement::~ScopedFileConfinement() { thread_confinement = outer_; }

}  // namespace lockstep
