#include "cli/transfer/local_files.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/file_pattern.h"
#include "base/file_stamp.h"
#include "base/storage_area.h"
#include "config/data_files.h"
#include "config/spec_paths.h"
#include "output/exports.h"
#include "output/output_layout.h"

namespace lockstep::cli {
namespace {

using FileSet = std::set<std::string>;

bool IsDataKey(const std::string& key) {
  return key == "data.train.path" || key == "data.validation.path";
}

// A model's folder often has the same weights in other formats too, and earlier
// checkpoints in folders of their own.
absl::StatusOr<FileSet> ModelFilesIn(const std::string& folder,
                                     bool with_weights) {
  constexpr std::array kOtherWeights = {".bin",  ".ckpt", ".gguf",
                                        ".h5",   ".ot",   ".msgpack",
                                        ".onnx", ".pt",   ".pth"};
  FileSet files;
  for (const char* inner :
       {"", "additional_chat_templates", "adapter", "lockstep"}) {
    const std::string place = JoinPath(folder, inner);
    if (!IsFolder(place)) continue;
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(place));
    for (const std::string& name : names) {
      const std::string path = JoinPath(place, name);
      const std::string suffix = std::filesystem::path(name).extension();
      if (!name.starts_with('.') && PathExists(path) && !IsFolder(path) &&
          std::ranges::count(kOtherWeights, suffix) == 0 &&
          (with_weights || suffix != ".safetensors"))
        files.insert(path);
    }
  }
  return files;
}

absl::StatusOr<FileSet> BranchFilesIn(const std::string& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> found,
                   ExpandFilePattern(folder, kMaxDataFiles));
  FileSet files;
  for (const std::string& path : found) {
    const bool is_result =
        std::ranges::any_of(std::array{kExportsFolder, kModelLink, kBestLink,
                                       kAdapterLink, kEventsFolder},
                            [&](const char* name) {
                              return IsAtOrUnder(path, JoinPath(folder, name));
                            });
    if (IsWrittenByJob(path, folder) && !is_result) files.insert(path);
  }
  return files;
}

// What a reader looks for beside a file.
void AddCompanionsOf(const std::string& path, FileSet& files) {
  const std::string stem = path.substr(0, path.rfind('.'));
  const std::string folder = ParentFolder(path);
  std::vector<std::string> companions;
  if (path.ends_with(".bin") || path.ends_with(".idx"))
    companions = {stem + ".bin", stem + ".idx"};
  if (path.ends_with(".arrow"))
    companions = {JoinPath(folder, "state.json"),
                  JoinPath(folder, "dataset_info.json")};
  for (const std::string& companion : companions) {
    if (PathExists(companion)) files.insert(companion);
  }
}

// It leaves out what FindDataFiles would for where a file lies or which file it
// is, since that is lost in an upload. The coordinator judges by names.
absl::StatusOr<FileSet> DataFilesIn(const std::string& pattern,
                                    const v1::JobSpec& spec,
                                    std::set<FileId> seen) {
  const auto found = ExpandFilePattern(pattern, kMaxDataFiles);
  if (!found.ok() && !PathExists(pattern)) return FileSet();
  RETURN_IF_ERROR(found.status());
  std::vector<std::string> others = ModelPathsOf(spec);
  others.push_back(spec.output_dir());
  for (const std::string& path : *found) {
    if (FileName(path) == kOutputRecordName)
      others.push_back(ParentFolder(path));
  }
  for (std::string& other : others) other = RealPath(other);
  const std::string source = RealPath(pattern);
  std::erase_if(others, [&](const std::string& other) {
    return IsAtOrUnder(source, other);
  });
  FileSet files;
  for (const std::string& path : *found) {
    const std::string place =
        JoinPath(RealPath(ParentFolder(path)), FileName(path));
    const std::optional<FileStamp> stamp = FileStamp::Of(path);
    const bool is_other = std::ranges::any_of(
        others,
        [&](const std::string& other) { return IsAtOrUnder(place, other); });
    if (!is_other && (!stamp || seen.insert(stamp->id).second))
      files.insert(path);
  }
  if (files.empty()) files.insert(found->begin(), found->end());
  for (const std::string& path : FileSet(files)) AddCompanionsOf(path, files);
  if (const std::string settings = JoinPath(pattern, ".huggingface.yaml");
      PathExists(settings))
    files.insert(settings);
  return files;
}

absl::StatusOr<FileSet> FilesFor(const SpecPath& named,
                                 const v1::JobSpec& spec) {
  const auto& [key, path] = named;
  if (key == "data.validation.path") return DataFilesIn(path, spec, {});
  if (key == "data.train.path") {
    std::set<FileId> validation;
    for (const v1::DataSource& source : spec.data().validation()) {
      // One dataset's splits are told apart by their names.
      if (!source.path().starts_with('/') || source.path() == path) continue;
      ASSIGN_OR_RETURN(const FileSet files,
                       DataFilesIn(source.path(), spec, {}));
      for (const std::string& file : files) {
        if (const auto stamp = FileStamp::Of(file))
          validation.insert(stamp->id);
      }
    }
    return DataFilesIn(path, spec, std::move(validation));
  }
  if (!IsFolder(path)) return PathExists(path) ? FileSet{path} : FileSet();
  if (key == "branch_from.output_dir") return BranchFilesIn(path);
  const bool is_random =
      key == "model.path" && spec.model().init() == v1::ModelSpec::INIT_RANDOM;
  return ModelFilesIn(path, key != "data.tokenizer" && !is_random);
}

}  // namespace

absl::StatusOr<std::map<std::string, FileSet>> FindLocalFiles(
    const std::vector<JobFile>& jobs) {
  std::map<std::string, FileSet> by_path;
  std::map<std::pair<std::string, std::string>, FileSet> data;
  for (const JobFile& job : jobs) {
    for (const SpecPath& named : PathsIn(job.spec())) {
      const auto& [key, path] = named;
      if (key == "output_dir" || !path.starts_with('/') ||
          !StorageAreaOf(path).empty())
        continue;
      const absl::StatusOr<FileSet> files = FilesFor(named, job.spec());
      RETURN_IF_ERROR(WithContext(key, files.status()));
      if (files->empty()) continue;
      if (IsDataKey(key) &&
          data.emplace(std::pair{key, path}, *files).first->second != *files)
        return InvalidArgument(
            "The sweep's jobs take different files from {}, which is uploaded "
            "once. Move their models and validation data out of it.",
            path);
      by_path[path].insert(files->begin(), files->end());
    }
  }
  return by_path;
}

std::string TopFolderOf(const std::string& path) {
  std::string existing = path;
  while (existing != "/" && !PathExists(existing))
    existing = ParentFolder(existing);
  return ParentFolder(existing);
}

}  // namespace lockstep::cli
