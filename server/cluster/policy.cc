#include "server/cluster/policy.h"

#include <algorithm>

#include "base/buckets.h"
#include "base/storage_area.h"

namespace lockstep {

std::vector<std::string> Policy::FoldersFor(const std::string& user,
                                            bool is_admin) const {
  const internal::UserLimits limits = LimitsOf(user, is_admin);
  std::vector<std::string> folders = allowed_paths;
  if (!limits.folders().empty())
    folders.assign(limits.folders().begin(), limits.folders().end());
  if (storage.empty() || (folders.empty() && is_admin)) return folders;
  // All but other users' areas.
  if (folders.empty()) folders = {"/", std::string(kBucketScheme)};
  folders.push_back(StorageAreaFor(storage, user));
  return folders;
}

std::vector<std::string> Policy::FoldersFor(
    const internal::StoredJob& job) const {
  const std::string& owner = job.job().owner();
  std::vector<std::string> folders =
      FoldersFor(owner, job.by_admin() || owner.empty());
  // It may be from an earlier --storage.
  const std::string area = StorageAreaOf(job.spec().output_dir());
  if (job.job().in_storage() && !folders.empty() &&
      std::ranges::count(folders, area) == 0)
    folders.push_back(area);
  return folders;
}

}  // namespace lockstep
