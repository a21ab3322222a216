#include "proto/transfer.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_split.h"
#include "base/sha256.h"
#include "base/text.h"

namespace lockstep {
namespace {

// With room for what a store adds, within a disk's limits and a bucket's.
constexpr size_t kMaxFileNameBytes = 700;
constexpr size_t kMaxNamePartBytes = 220;
// So that no sum of sizes overflows.
constexpr int64_t kMaxListedFileBytes = int64_t{1} << 42;

absl::Status CheckFileName(const std::string& name) {
  const std::vector<std::string> parts = absl::StrSplit(name, '/');
  for (const std::string& part : parts) {
    if (part.empty() || part == "." || part == ".." ||
        TextBytes(part) < part.size())
      return InvalidArgument(
          "The file name \"{}\" must be a relative path, with no empty part, "
          "\".\" or \"..\".",
          Excerpt(name, 100));
    if (part.size() > kMaxNamePartBytes || name.size() > kMaxFileNameBytes)
      return InvalidArgument(
          "The file name \"{}\" is over {} bytes, or {} in one part. Shorten "
          "it.",
          Excerpt(name, 100), kMaxFileNameBytes, kMaxNamePartBytes);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckFileList(const FileList& files) {
  if (files.empty() || files.size() > kMaxFolderFiles)
    return InvalidArgument(
        "A folder has {} files, but must have from 1 to {}. Join small files "
        "into larger ones.",
        files.size(), kMaxFolderFiles);
  std::set<std::string> names;
  std::map<std::string, int64_t> sizes;
  for (const v1::File& file : files) {
    RETURN_IF_ERROR(CheckFileName(file.name()));
    if (!names.insert(file.name()).second)
      return InvalidArgument("{} is listed twice. Keep one.",
                             OneLine(file.name()));
    if (!IsSha256(file.sha256()) || file.size() < 0 ||
        file.size() > kMaxListedFileBytes ||
        sizes.emplace(file.sha256(), file.size()).first->second != file.size())
      return InvalidArgument(
          "{} needs its true size, of at most 4 TiB, and its SHA-256 in "
          "lower-case hexadecimal.",
          OneLine(file.name()));
  }
  for (const std::string& name : names) {
    const auto next = names.lower_bound(name + "/");
    if (next != names.end() && next->starts_with(name + "/"))
      return InvalidArgument("{} is both a file and a folder. Rename one.",
                             OneLine(name));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
