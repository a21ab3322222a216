#include "output/saved_job.h"

#include "base/durable_file.h"
#include "output/output_layout.h"
#include "proto/versioned_json.h"

namespace lockstep {
namespace {

constexpr int kSavedJobVersion = 1;
constexpr int64_t kMaxSavedFileBytes = 256 << 20;
constexpr std::string_view kHowToSaveAgain =
    "Run the job again, which writes it; a finished job trains no further";

std::string SavedJobPath(const std::string& output_dir) {
  return JoinPath(JoinPath(output_dir, kSavedJobFolder), "job.json");
}

absl::Status WriteIfDifferent(const std::string& path,
                              const std::string& contents) {
  if (const auto old = ReadFile(path, kMaxSavedFileBytes);
      old.ok() && *old == contents)
    return absl::OkStatus();
  RETURN_IF_ERROR(CreateFolder(ParentFolder(path)));
  return WriteFileDurably(path, contents);
}

}  // namespace

std::string SavedFilesFolder(const std::string& output_dir) {
  return JoinPath(JoinPath(output_dir, kSavedJobFolder), "files");
}

absl::Status SaveJob(const std::string& output_dir, v1::ResolvedJob job,
                     const FileContents& files) {
  internal::SavedJob saved;
  saved.set_format_version(kSavedJobVersion);
  job.clear_train_files();
  job.clear_validation_files();
  job.clear_left_out_files();
  *saved.mutable_job() = std::move(job);
  const std::string folder = SavedFilesFolder(output_dir);
  RETURN_IF_ERROR(CreateFolder(ParentFolder(folder)));
  RETURN_IF_ERROR(CreateFolder(folder));
  for (const auto& [name, contents] : files) {
    RETURN_IF_ERROR(WriteIfDifferent(JoinPath(folder, name), contents));
    internal::StoredFile& file = *saved.add_files();
    file.set_name(name);
    file.set_checksum(Checksum().Add(contents).Hex());
  }
  return WriteIfDifferent(SavedJobPath(output_dir),
                          ToJson(saved, JsonLayout::kIndented));
}

absl::StatusOr<internal::SavedJob> ReadSavedJob(const std::string& output_dir) {
  const std::string path = SavedJobPath(output_dir);
  if (!PathExists(path)) {
    return FailedPrecondition(
        "{} is missing, as it is in a folder from an earlier release. {}.",
        path, kHowToSaveAgain);
  }
  internal::SavedJob saved;
  RETURN_IF_ERROR(ReadVersionedJson(
      path, kSavedJobVersion,
      fmt::format("the folder's job is unknown. {}", kHowToSaveAgain), saved));
  return saved;
}

absl::StatusOr<FileContents> ReadSavedFiles(const std::string& output_dir,
                                            const internal::SavedJob& saved) {
  FileContents files;
  for (const internal::StoredFile& file : saved.files()) {
    const std::string path =
        JoinPath(SavedFilesFolder(output_dir), file.name());
    ASSIGN_OR_RETURN(files[file.name()], ReadFile(path, kMaxSavedFileBytes));
    // The name also says where an export puts the file.
    if (file.name().starts_with('/') ||
        file.name().find("../") != std::string::npos ||
        Checksum().Add(files[file.name()]).Hex() != file.checksum())
      return DataLoss("{} has changed. {}.", path, kHowToSaveAgain);
  }
  return files;
}

std::optional<v1::JobSpec> ExportedJob(const std::string& folder) {
  const auto json = ReadFile(JoinPath(folder, kExportedJobPath), 64 << 20);
  v1::JobSpec spec;
  if (!json.ok() || !FromJson(*json, spec).ok() ||
      spec.data().sequence_length() < 1)
    return std::nullopt;
  return spec;
}

}  // namespace lockstep
