#include "base/folder_entry.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "base/allowed_paths.h"

namespace lockstep {
namespace {

constexpr int kFolderHandle = O_PATH | O_DIRECTORY | O_CLOEXEC;

enum class MissingFolders : uint8_t { kRefused, kCreated };

// It resolves the links once, checks the result, and then opens that a part at
// a time without following any. So what is opened is what was checked.
absl::StatusOr<UniqueFd> OpenConfinedFolder(const std::string& folder,
                                            MissingFolders missing,
                                            std::string_view action,
                                            const std::string& subject) {
  RETURN_IF_ERROR(FileConfinement().Check(folder));
  const std::filesystem::path real = RealPath(folder);
  if (std::find(real.begin(), real.end(), "..") != real.end() ||
      std::ranges::none_of(FileConfinement().folders(),
                           [&](const std::string& allowed) {
                             return IsAtOrUnder(real, allowed);
                           }))
    return Error(absl::StatusCode::kPermissionDenied,
                 "Cannot {} {}: a link on the way to it is broken, or was "
                 "changed just now. Name its real path.",
                 action, subject);
  UniqueFd opened(open("/", kFolderHandle));
  for (const std::filesystem::path& part : real.relative_path()) {
    const auto open_part = [&] {
      return openat(opened.get(), part.c_str(), kFolderHandle | O_NOFOLLOW);
    };
    int next = open_part();
    if (next < 0 && errno == ENOENT && missing == MissingFolders::kCreated &&
        (mkdirat(opened.get(), part.c_str(), 0777) == 0 || errno == EEXIST))
      next = open_part();
    if (next < 0) return SystemError(action, subject);
    opened = UniqueFd(next);
  }
  return opened;
}

}  // namespace

absl::StatusOr<FolderEntry> FolderEntry::Of(const std::string& path,
                                            std::string_view action) {
  if (path.empty()) {
    errno = ENOENT;
    return SystemError(action, path);
  }
  const std::string parent = ParentFolder(path);
  FolderEntry entry{.name = FileName(AbsolutePath(path))};
  if (entry.name == "..") {
    errno = EINVAL;
    return SystemError(action, path);
  }
  if (FileConfinement().folders().empty()) {
    entry.folder = UniqueFd(open(parent.c_str(), kFolderHandle));
    if (!entry.folder.valid()) return SystemError(action, path);
    return entry;
  }
  ASSIGN_OR_RETURN(
      entry.folder,
      OpenConfinedFolder(parent, MissingFolders::kRefused, action, path));
  return entry;
}

absl::Status CreateNewFolder(const std::string& path, std::string_view action) {
  ASSIGN_OR_RETURN(const FolderEntry entry, FolderEntry::Of(path, action));
  return mkdirat(entry.folder.get(), entry.name.c_str(), 0777) == 0
             ? absl::OkStatus()
             : SystemError(action, path);
}

absl::Status CreateConfinedFolders(const std::string& path) {
  return OpenConfinedFolder(path, MissingFolders::kCreated, "create the folder",
                            path)
      .status();
}

absl::StatusOr<std::vector<std::string>> ListOpenFolder(
    const UniqueFd& folder, const std::string& path) {
  dirent** entries = nullptr;
  const int count = scandirat(folder.get(), ".", &entries, nullptr, nullptr);
  std::vector<std::string> names;
  // It may have been removed since it was opened.
  if (count < 0 && errno == ENOENT) return names;
  if (count < 0) return SystemError("list", path);
  for (int i = 0; i < count; ++i) {
    const std::string_view name = entries[i]->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
    std::free(entries[i]);
  }
  std::free(entries);
  std::ranges::sort(names);
  return names;
}

absl::Status RemoveFromFolder(const UniqueFd& folder, const std::string& name,
                              const std::string& path) {
  const UniqueFd inner(
      openat(folder.get(), name.c_str(), kFolderHandle | O_NOFOLLOW));
  if (inner.valid()) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names,
                     ListOpenFolder(inner, path));
    for (const std::string& child : names)
      RETURN_IF_ERROR(RemoveFromFolder(inner, child, JoinPath(path, child)));
  } else if (errno == ENOENT) {
    return absl::OkStatus();
  }
  const int flags = inner.valid() ? AT_REMOVEDIR : 0;
  return unlinkat(folder.get(), name.c_str(), flags) == 0 || errno == ENOENT
             ? absl::OkStatus()
             : SystemError("remove", path);
}

}  // namespace lockstep
