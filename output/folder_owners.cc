#include "output/folder_owners.h"

#include "base/file.h"
#include "output/output_layout.h"
#include "output/output_record.h"

namespace lockstep {

bool IsAmongFilesOfJob(const std::string& path, const std::string& output_dir) {
  if (!IsAtOrUnder(path, output_dir)) return false;
  const auto starts_in = [&](const char* folder, const char* prefix) {
    return path.starts_with(JoinPath(output_dir, folder) + "/" + prefix);
  };
  if (starts_in(kExportsFolder, ""))
    return starts_in(kExportsFolder, "step-") ||
           starts_in(kExportsFolder, ".partial");
  if (starts_in(kCheckpointsFolder, ""))
    return starts_in(kCheckpointsFolder, "attempt-");
  return IsWrittenByJob(path, output_dir);
}

FolderOwners FoldersWrittenBy(const std::string& real_output_dir) {
  const auto owner_of = [](const std::string& folder) {
    const auto record = ReadOutputRecord(folder).value_or(std::nullopt);
    return record ? record->owner() : "";
  };
  FolderOwners owners = {{real_output_dir, owner_of(real_output_dir)}};
  // It was there first, since it would have been refused otherwise.
  if (!owners.begin()->second.empty()) return owners;
  for (std::string folder = real_output_dir; folder != ParentFolder(folder);) {
    folder = ParentFolder(folder);
    if (IsAmongFilesOfJob(real_output_dir, folder))
      owners[folder] = owner_of(folder);
  }
  return owners;
}

}  // namespace lockstep
