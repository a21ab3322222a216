#include "server/uploads/path_mapping.h"

#include <filesystem>

#include "absl/strings/str_replace.h"
#include "base/storage_area.h"
#include "base/text.h"
#include "config/spec_paths.h"
#include "hub/repo_name.h"

namespace lockstep {
namespace {

// By its spelling alone, since its links are another machine's.
std::string NormalPath(const std::string& path) {
  std::string normal = std::filesystem::path(path).lexically_normal();
  if (normal.size() > 1 && normal.ends_with('/')) normal.pop_back();
  return normal;
}

}  // namespace

absl::StatusOr<PathMapping> PathMapping::Create(const UserStorage& storage,
                                                const v1::Uploads& uploads,
                                                std::set<std::string> named,
                                                std::string awaited) {
  PathMapping mapping(storage);
  mapping.named_ = std::move(named);
  mapping.awaited_ = std::move(awaited);
  for (const auto& [local, stored] : uploads.paths()) {
    if (!StaysInFolder(stored))
      return InvalidArgument(
          "uploads has \"{}\", but needs a folder's id and a path within it.",
          Excerpt(stored, 100));
    const std::string id = stored.substr(0, stored.find('/'));
    const std::string within = stored.substr(id.size());
    mapping.input_ids_.insert(id);
    mapping.uploaded_[local] = storage.InputPath(stored);
    if (local.ends_with(within))
      mapping.local_tops_[storage.InputPath(id)] =
          local.substr(0, local.size() - within.size());
  }
  return mapping;
}

std::string PathMapping::InEarlierOutput(const std::string& path) const {
  const std::string normal = NormalPath(path);
  for (size_t end = normal.size(); end > 1; end = normal.rfind('/', end - 1)) {
    const std::string output = storage_.OutputPath(normal.substr(0, end));
    if (named_.contains(StoredFolderOf(output)))
      return output + normal.substr(end);
  }
  return "";
}

void PathMapping::Apply(v1::JobSpec& spec) const {
  constexpr size_t kMaxPathBytes = 4096;
  std::vector<SpecPath> paths = PathsIn(spec);
  for (auto& [key, path] : paths) {
    // Resolving the job deals with these.
    if (!path.starts_with('/') || path.size() > kMaxPathBytes) continue;
    if (key == "output_dir") {
      if (StorageAreaOf(path).empty())
        path = storage_.OutputPath(NormalPath(path));
      continue;
    }
    const std::string earlier = InEarlierOutput(path);
    // A copy that the user has is older than what the awaited job will write.
    if (uploaded_.contains(path) && !IsAtOrUnder(earlier, awaited_)) {
      path = uploaded_.at(path);
    } else if (!earlier.empty()) {
      path = earlier;
    }
  }
  ReplacePaths(paths, spec);
}

absl::Status PathMapping::WithLocalPaths(const absl::Status& error) const {
  return {error.code(), absl::StrReplaceAll(error.message(), local_tops_)};
}

}  // namespace lockstep
