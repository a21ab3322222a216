#include "data/cache_pruning.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/cache_folder.h"
#include "base/file_lock.h"
#include "base/file_stamp.h"

namespace lockstep {
namespace {

// Of a name like v3-0123456789abcdef; 0 for any other.
int VersionOfEntry(const std::string& name) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(name, absl::MaxSplits('-', 1));
  int version = 0;
  const bool is_entry = name.starts_with('v') &&
                        absl::SimpleAtoi(parts.first.substr(1), &version) &&
                        parts.second.size() == 16 &&
                        std::ranges::all_of(parts.second, absl::ascii_isxdigit);
  return is_entry ? version : 0;
}

// Says whether the entry is gone.
bool RemoveUnlessHeld(const std::string& path) {
  const std::string lock_path = path + ".lock";
  const absl::StatusOr<UniqueFd> no_writer = TryLock(lock_path);
  if (!no_writer.ok()) return false;
  RemoveRecursively(path + ".partial").IgnoreError();
  if (!RemoveFileUnlessHeld(path).value_or(false)) return false;
  RemoveRecursively(lock_path).IgnoreError();
  return true;
}

}  // namespace

void NoteCacheUse(const std::string& path, const std::string& origin) {
  const auto file = OpenFile(path + ".lock", O_WRONLY | O_CREAT);
  if (file.ok() && fchmod(file->get(), 0600) == 0)
    WriteAll(file->get(), origin, path).IgnoreError();
}

absl::Status PruneTokenCache(const std::string& folder, int version,
                             const std::string& origin) {
  ASSIGN_OR_RETURN(const double limit_bytes, CacheLimitBytes(folder));
  const auto files = ListFolder(folder);
  if (!files.ok()) return absl::OkStatus();
  std::set<std::string> names;
  for (const std::string& file : *files)
    names.insert(file.substr(0, file.find('.')));

  struct Kept {
    int64_t used_ns;
    int64_t bytes;
    std::string path;
  };
  std::vector<Kept> kept;
  int64_t total_bytes = 0;
  for (const std::string& name : names) {
    if (VersionOfEntry(name) < 1) continue;
    const std::string path = JoinPath(folder, name);
    const std::optional<FileStamp> entry = FileStamp::Of(path);
    const bool is_obsolete =
        !entry || VersionOfEntry(name) < version ||
        ReadFile(path + ".lock", 256).value_or("") == origin;
    if ((is_obsolete && RemoveUnlessHeld(path)) || !entry) continue;
    kept.push_back({FileStamp::Of(path + ".lock").value_or(*entry).modified_ns,
                    entry->size, path});
    total_bytes += entry->size;
  }
  std::ranges::sort(kept, {}, &Kept::used_ns);
  for (const Kept& entry : kept) {
    if (static_cast<double>(total_bytes) <= limit_bytes) break;
    if (RemoveUnlessHeld(entry.path)) total_bytes -= entry.bytes;
  }
  return absl::OkStatus();
}

}  // namespace lockstep
