#include "worker/storage/job_exports.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/durable_file.h"
#include "output/exports.h"
#include "output/output_layout.h"
#include "worker/storage/hugging_face/hf_export.h"

namespace lockstep {
namespace {

constexpr std::string_view kAdapterOnlySuffix = "-adapter";
constexpr std::string_view kUnfinishedPrefix = ".partial";

std::string ExportPrefix(int step) { return fmt::format("step-{:08}-", step); }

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
    std::error_code error;
    std::filesystem::path target =
        std::filesystem::read_symlink(JoinPath(folder_.path(), link), error);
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
  const std::string partial = PartialPath();
  const std::string unused = UnusedExportsFolder(folder_.path());
  const auto write_and_publish = [&]() -> absl::Status {
    RETURN_IF_ERROR(CreateFolder(ParentFolder(partial)));
    RETURN_IF_ERROR(CreateFolder(partial));
    const absl::Status written = write(partial);
    RETURN_IF_ERROR(folder_.CheckCurrent());
    RETURN_IF_ERROR(written);
    RETURN_IF_ERROR(CreateFolders(unused));
    RETURN_IF_ERROR(WriteFileDurably(JoinPath(unused, name), ""));
    return RenameDurably(partial, PathOf(name));
  };
  RETURN_IF_ERROR(RemoveUnfinished());
  const absl::Status published = write_and_publish();
  if (published.ok()) return PathOf(name);
  // Its name is this attempt's alone, and it may be what fills the disk.
  RemoveRecursively(partial).IgnoreError();
  return published;
}

absl::Status JobExports::Point(const char* link,
                               const std::string& target) const {
  RETURN_IF_ERROR(folder_.CheckCurrent());
  return ReplaceSymlink(JoinPath(folder_.path(), link), target);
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
  std::error_code error;
  if (!std::filesystem::is_symlink(model, error)) return absl::OkStatus();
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
    const bool exists = PathExists(exported);
    if (is_linked || std::ranges::count(needed.exports(), name) > 0 ||
        (exists && !HoldsOnlyExportedFiles(exported)))
      continue;
    RETURN_IF_ERROR(folder_.CheckCurrent());
    // This fails if a job that starts from it has just removed the mark.
    const absl::Status taken =
        RenameDurably(JoinPath(unused, name), PartialPath() + "-mark");
    if (absl::IsNotFound(taken)) continue;
    RETURN_IF_ERROR(taken);
    // So that half an export is never left under its name.
    if (exists) RETURN_IF_ERROR(RenameDurably(exported, PartialPath()));
    RETURN_IF_ERROR(RemoveUnfinished());
  }
  return absl::OkStatus();
}

}  // namespace lockstep
