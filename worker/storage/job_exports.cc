#include "worker/storage/job_exports.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/buckets.h"
#include "base/durable_file.h"
#include "base/symlink.h"
#include "output/exports.h"
#include "output/output_layout.h"
#include "worker/storage/hugging_face/hf_export.h"

namespace lockstep {
namespace {

constexpr std::string_view kAdapterOnlySuffix = "-adapter";
constexpr std::string_view kUnfinishedPrefix = ".partial";

// From the top of the output folder.
std::string LinkTarget(const std::string& exported) {
  return JoinPath(kExportsFolder, FileName(exported));
}

}  // namespace

bool JobExports::IsAdapterOnly(const std::string& exported) {
  return exported.ends_with(kAdapterOnlySuffix);
}

std::string JobExports::PathOf(std::string_view name) const {
  return JoinPath(JoinPath(folder_.path(), kExportsFolder), name);
}

std::string JobExports::PartialPath() const {
  return PathOf(fmt::format("{}-{}-{}", kUnfinishedPrefix, folder_.attempt(),
                            folder_.id()));
}

std::vector<std::string> JobExports::Linked() const {
  std::vector<std::string> names;
  for (const char* link : {kModelLink, kBestLink, kAdapterLink}) {
    std::filesystem::path target = ReadLink(JoinPath(folder_.path(), link));
    if (target.filename() == kExportedAdapterPath)
      target = target.parent_path();
    const std::string name = target.filename();
    if (target.parent_path() == kExportsFolder &&
        std::ranges::count(names, name) == 0)
      names.push_back(name);
  }
  return names;
}

std::vector<std::string> JobExports::Find(int step) const {
  std::vector<std::string> found;
  for (const std::string& name : Linked()) {
    if (name.starts_with(ExportPrefix(step))) found.push_back(PathOf(name));
  }
  return found;
}

absl::StatusOr<std::string> JobExports::Write(
    int step, bool adapter_only,
    const std::function<absl::Status(const std::string&)>& write) const {
  const std::string name =
      fmt::format("{}attempt-{:04}{}", ExportPrefix(step), folder_.attempt(),
                  adapter_only ? kAdapterOnlySuffix : "");
  const bool in_place = IsBucketPath(folder_.path());
  const std::string partial = in_place ? PathOf(name) : PartialPath();
  const std::string unused = UnusedExportsFolder(folder_.path());
  const auto write_and_publish = [&]() -> absl::Status {
    RETURN_IF_ERROR(CreateFolder(ParentFolder(partial)));
    RETURN_IF_ERROR(CreateFolder(partial));
    if (in_place) RETURN_IF_ERROR(WriteFileDurably(JoinPath(unused, name), ""));
    absl::Status written = write(partial);
    RETURN_IF_ERROR(folder_.CheckCurrent());
    if (in_place || !written.ok()) return written;
    RETURN_IF_ERROR(CreateFolders(unused));
    RETURN_IF_ERROR(WriteFileDurably(JoinPath(unused, name), ""));
    return RenameDurably(partial, PathOf(name));
  };
  RETURN_IF_ERROR(RemoveUnfinished());
  absl::Status published = write_and_publish();
  if (published.ok()) return PathOf(name);
  // Its name is this attempt's alone, and it may be what fills the disk.
  RemoveRecursively(partial).IgnoreError();
  return published;
}

absl::Status JobExports::Point(const char* link,
                               const std::string& target) const {
  const std::string path = JoinPath(folder_.path(), link);
  if (IsBucketPath(path))
    return InBucket(&Buckets::WriteLink, path, target,
                    [this] { return folder_.CheckCurrent(); });
  RETURN_IF_ERROR(folder_.CheckCurrent());
  return ReplaceSymlink(path, target);
}

absl::Status JobExports::PointBestAt(const std::string& exported) const {
  return Point(kBestLink, LinkTarget(exported));
}

absl::Status JobExports::PointAdapterAt(const std::string& exported) const {
  return Point(kAdapterLink,
               JoinPath(LinkTarget(exported), kExportedAdapterPath));
}

absl::Status JobExports::PointResultsAt(const std::string& exported) const {
  if (IsFolder(JoinPath(exported, kExportedAdapterPath)))
    RETURN_IF_ERROR(PointAdapterAt(exported));
  if (!IsAdapterOnly(exported)) return Point(kModelLink, LinkTarget(exported));
  const std::string model = JoinPath(folder_.path(), kModelLink);
  if (ReadLink(model).empty()) return absl::OkStatus();
  RETURN_IF_ERROR(RemoveRecursively(model));
  return SyncFolder(folder_.path());
}

absl::Status JobExports::RemoveUnfinished() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names,
                   ListFolder(JoinPath(folder_.path(), kExportsFolder)));
  RETURN_IF_ERROR(folder_.CheckCurrent());
  for (const std::string& name : names) {
    if (name.starts_with(kUnfinishedPrefix))
      RETURN_IF_ERROR(RemoveRecursively(PathOf(name)));
  }
  if (!IsBucketPath(folder_.path())) return absl::OkStatus();
  const std::string unused = UnusedExportsFolder(folder_.path());
  ASSIGN_OR_RETURN(const std::vector<std::string> marked, ListFolder(unused));
  const std::vector<std::string> linked = Linked();
  for (const std::string& name : marked) {
    if (std::ranges::count(linked, name) > 0 || IsFinishedExport(PathOf(name)))
      continue;
    RETURN_IF_ERROR(folder_.CheckCurrent());
    RETURN_IF_ERROR(RemoveRecursively(PathOf(name)));
    RETURN_IF_ERROR(RemoveRecursively(JoinPath(unused, name)));
  }
  return absl::OkStatus();
}

absl::Status JobExports::RemoveSuperseded() const {
  const std::string unused = UnusedExportsFolder(folder_.path());
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(unused));
  const internal::NeededOutputs needed = folder_.NeededByOthers();
  for (const std::string& name : names) {
    const std::string exported = PathOf(name);
    const bool is_linked = std::ranges::any_of(
        std::array{kModelLink, kBestLink, kAdapterLink}, [&](const char* link) {
          return IsAtOrUnder(RealPath(JoinPath(folder_.path(), link)),
                             RealPath(exported));
        });
    if (is_linked || std::ranges::count(needed.exports(), name) > 0 ||
        (PathExists(exported) && !HoldsOnlyExportedFiles(exported)))
      continue;
    RETURN_IF_ERROR(folder_.CheckCurrent());
    RETURN_IF_ERROR(RemoveIfStillMarked(name));
  }
  return absl::OkStatus();
}

absl::Status JobExports::RemoveIfStillMarked(const std::string& name) const {
  const std::string mark = JoinPath(UnusedExportsFolder(folder_.path()), name);
  const std::string exported = PathOf(name);
  if (IsBucketPath(exported)) {
    if (!PathExists(mark)) return absl::OkStatus();
    RETURN_IF_ERROR(MarkExportUnfinished(exported));
    return RemoveUnfinished();
  }
  const absl::Status taken = RenameDurably(mark, PartialPath() + "-mark");
  if (absl::IsNotFound(taken)) return absl::OkStatus();
  RETURN_IF_ERROR(taken);
  // So that half an export is never left under its name.
  if (PathExists(exported))
    RETURN_IF_ERROR(RenameDurably(exported, PartialPath()));
  return RemoveUnfinished();
}

}  // namespace lockstep
