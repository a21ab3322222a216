#include "base/file_pattern.h"

#include <fnmatch.h>

#include <filesystem>

#include "base/buckets.h"
#include "base/file.h"
#include "base/text.h"

namespace lockstep {
namespace {

// Also what ends a loop of symbolic links.
constexpr int kMaxFolderDepth = 32;

bool HasWildcard(std::string_view text) {
  return text.find_first_of("*?[") != std::string_view::npos;
}

// A name that exists is taken as it is, so "my [old] runs/*.txt" works.
absl::StatusOr<std::vector<std::string>> Match(const std::string& pattern,
                                               const AllowedPaths& allowed) {
  std::vector<std::string> paths = {""};
  std::string rest = pattern;
  if (IsBucketPath(pattern)) {
    // A user's rights may begin below the top of the bucket.
    paths[0] = CleanBucketPath(pattern);
    const size_t whole = paths[0].size();
    while (HasWildcard(paths[0]) && paths[0] != ParentFolder(paths[0]))
      paths[0] = ParentFolder(paths[0]);
    if (!PathExists(paths[0])) return std::vector<std::string>();
    rest =
        CleanBucketPath(pattern).substr(std::min(whole, paths[0].size() + 1));
  }
  for (const std::string part : std::filesystem::path(rest)) {
    std::vector<std::string> longer;
    for (const std::string& path : paths) {
      if (!allowed.MayList(JoinPath(path, part)))
        return allowed.Check(JoinPath(path, part));
      if (PathExists(JoinPath(path, part))) {
        longer.push_back(JoinPath(path, part));
        continue;
      }
      const std::string folder = path.empty() ? "." : path;
      if (!HasWildcard(part) || !IsFolder(folder)) continue;
      ASSIGN_OR_RETURN(const std::vector<std::string> names,
                       ListFolder(folder));
      for (const std::string& name : names) {
        if (fnmatch(part.c_str(), name.c_str(), FNM_PERIOD) == 0)
          longer.push_back(JoinPath(path, name));
      }
    }
    paths = std::move(longer);
  }
  return paths;
}

absl::Status Collect(const std::string& path, int depth, int max_files,
                     const AllowedPaths& allowed,
                     std::vector<std::string>& files) {
  RETURN_IF_ERROR(allowed.Check(path));
  if (std::ssize(files) > max_files) return absl::OkStatus();
  if (RepairUtf8(path) != path)
    return InvalidArgument("The name {} is not UTF-8. Rename it.",
                           RepairUtf8(path));
  if (!IsFolder(path)) {
    files.push_back(path);
    return absl::OkStatus();
  }
  if (depth == kMaxFolderDepth) {
    return InvalidArgument(
        "{} is over {} folders deep. Look for a link that points back up.",
        path, kMaxFolderDepth);
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(path));
  for (const std::string& name : names) {
    if (!name.starts_with('.'))
      RETURN_IF_ERROR(
          Collect(JoinPath(path, name), depth + 1, max_files, allowed, files));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ExpandFilePattern(
    const std::string& pattern, int max_files, const AllowedPaths& allowed) {
  RETURN_IF_ERROR(allowed.Check(pattern));
  if (pattern.find("**") != std::string::npos && !PathExists(pattern)) {
    return InvalidArgument(
        "{} uses **, which is not supported. Name the folder to take all that "
        "is under it.",
        pattern);
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> matches,
                   Match(pattern, allowed));
  if (matches.empty()) {
    return InvalidArgument(
        "{} {}. Check the path.", pattern,
        HasWildcard(pattern) ? "matches no file" : "does not exist");
  }
  std::vector<std::string> files;
  for (const std::string& match : matches)
    RETURN_IF_ERROR(Collect(match, 0, max_files, allowed, files));
  if (files.empty())
    return InvalidArgument("{} holds no files. Check the path.", pattern);
  if (std::ssize(files) > max_files) {
    return InvalidArgument(
        "{} brings too many files; there is room for {}. Join them into larger "
        "ones.",
        pattern, max_files);
  }
  return files;
}

}  // namespace lockstep
