#include "base/cache_folder.h"

#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "absl/strings/numbers.h"
#include "base/environment.h"
#include "base/file.h"
#include "base/text.h"

namespace lockstep {

std::string CacheFolder() {
  std::string own = Variable({"LOCKSTEP_CACHE_DIR"});
  if (!own.empty()) return own;
  const std::string caches = Variable({"XDG_CACHE_HOME"});
  if (!caches.empty()) return JoinPath(caches, "lockstep");
  std::string home = Variable({"HOME"});
  const passwd* user = home.empty() ? getpwuid(getuid()) : nullptr;
  if (user != nullptr) home = user->pw_dir;
  return JoinPath(home, ".cache/lockstep");
}

absl::Status MakePrivate(const std::string& path) {
  const mode_t mode = IsFolder(path) ? 0700 : 0600;
  return chmod(path.c_str(), mode) == 0 ? absl::OkStatus()
                                        : SystemError("make private", path);
}

// A cache folder that was already there may have other uses, so it keeps its
// mode.
absl::Status CreatePrivateCacheFolder(const std::string& folder) {
  const std::string cache = ParentFolder(folder);
  const bool is_new = !PathExists(cache);
  RETURN_IF_ERROR(CreateFolders(folder));
  if (is_new) RETURN_IF_ERROR(MakePrivate(cache));
  return MakePrivate(folder);
}

absl::StatusOr<double> CacheLimitBytes(const std::string& folder) {
  const std::string given = Variable({"LOCKSTEP_CACHE_GIB"});
  if (given.empty()) {
    std::error_code error;
    const uintmax_t disk = std::filesystem::space(folder, error).capacity;
    // Some network file systems give no size.
    return error || disk == 0 ? 100 * 0x1p30 : static_cast<double>(disk) / 10;
  }
  double gib = 0;
  if (absl::SimpleAtod(given, &gib) && gib >= 0) return gib * 0x1p30;
  return WithBlame(
      Blame::kNode,
      FailedPrecondition("LOCKSTEP_CACHE_GIB is \"{}\". Set it to a number of "
                         "GiB, such as 50, or unset it.",
                         Excerpt(OneLine(given))));
}

}  // namespace lockstep
