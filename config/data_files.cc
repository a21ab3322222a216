#include "config/data_files.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "base/buckets.h"
#include "base/file_pattern.h"
#include "base/units.h"
#include "output/output_layout.h"

namespace lockstep {
namespace {

constexpr std::string_view kIsOutput = "a job's output";

bool IsNote(const std::string& name) {
  for (const std::string_view stem : {"readme", "license", "licence"}) {
    for (const char* suffix : {"", ".md", ".txt", ".rst"}) {
      if (name == std::string(stem) + suffix) return true;
    }
  }
  return name == "dataset_info.json" || name == "dataset_infos.json" ||
         name == "dataset_dict.json" || name == "thumbs.db" ||
         name == "desktop.ini";
}

// What `datasets` keeps beside the rows in a folder from save_to_disk.
bool IsSavedDatasetState(const std::string& path) {
  const std::string name = FileName(path);
  return (name == "state.json" ||
          (name.starts_with("cache-") && name.ends_with(".arrow"))) &&
         PathExists(JoinPath(ParentFolder(path), "dataset_info.json"));
}

bool IsBackup(const std::string& name) {
  for (const std::string_view suffix :
       {"~", ".bak", ".orig", ".swp", ".tmp", ".partial"}) {
    if (name.ends_with(suffix)) return true;
  }
  return name.starts_with('#') && name.ends_with('#');
}

class FileSorter {
 public:
  FileSorter(const std::string& pattern, const std::vector<std::string>& paths,
             const OtherFiles& others)
      : source_(RealPath(pattern)), validation_(others.validation) {
    if (!others.output_dir.empty())
      outputs_.insert(RealPath(others.output_dir));
    for (const std::string& path : paths) {
      if (FileName(path) == kOutputRecordName)
        outputs_.insert(RealPath(ParentFolder(path)));
    }
    for (const std::string& path : others.model_paths) {
      if (IsAbsolutePath(path)) model_paths_.push_back(RealPath(path));
    }
  }

  // What the file is, if it is not data; or "".
  std::string_view ClassifyByPath(const std::string& path) const {
    // Not through the file's own link, which in the Hub's cache leads
    // elsewhere.
    const std::string place =
        JoinPath(RealPath(ParentFolder(path)), FileName(path));
    for (const std::string& folder : outputs_) {
      if (Covers(folder, place) || IsWrittenByJob(place, folder))
        return kIsOutput;
    }
    if (std::ranges::any_of(model_paths_, [&](const std::string& folder) {
          return Covers(folder, place);
        }))
      return "part of the model";
    const std::string name = absl::AsciiStrToLower(FileName(path));
    if (IsNote(name) || IsSavedDatasetState(path))
      return "a note about the data";
    if (IsBackup(name)) return "a backup or a temporary file";
    return "";
  }

  // The same for one that passed that. Call it once for each, in order.
  std::string_view ClassifyData(const std::string& path,
                                const FolderSelection& selection) {
    const std::optional<FileStamp> stamp = FileStamp::Of(path);
    if (stamp && validation_.contains(stamp->id)) return "validation data";
    if (selection.left_out.contains(path)) return selection.left_out.at(path);
    if (!stamp) return "";  // Opening it will say what is wrong.
    return seen_.insert(stamp->id).second
               ? ""
               : "another name for a file that it has";
  }

 private:
  // Data that was put inside such a folder on purpose is still data.
  bool Covers(const std::string& folder, const std::string& place) const {
    return IsAtOrUnder(place, folder) && !IsAtOrUnder(source_, folder);
  }

  const std::string source_;
  const std::set<FileId>& validation_;
  std::set<std::string> outputs_;
  std::vector<std::string> model_paths_;
  std::set<FileId> seen_;
};

}  // namespace

absl::StatusOr<DataFiles> FindDataFiles(
    const std::string& pattern, int max_files, const OtherFiles& others,
    const AllowedPaths& allowed, const std::optional<WantedSplit>& wanted) {
  RETURN_IF_ERROR(allowed.Check(pattern));
  if (PathExists(JoinPath(pattern, "dataset_dict.json"))) {
    if (wanted && !wanted->split.empty())
      return FindDataFiles(JoinPath(pattern, wanted->split), max_files, others,
                           allowed);
    return InvalidArgument(
        "{} holds several splits of a dataset. Name one of its folders, such "
        "as {}.",
        pattern, JoinPath(pattern, "train"));
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> found,
                   ExpandFilePattern(pattern, max_files, allowed));
  FileSorter sorter(pattern, found, others);
  // The name of an output or a backup says nothing about the splits.
  std::vector<std::string> candidates;
  std::map<std::string, std::string_view> reasons;
  for (const std::string& path : found) {
    reasons[path] = sorter.ClassifyByPath(path);
    if (reasons[path].empty()) candidates.push_back(path);
  }
  ASSIGN_OR_RETURN(FolderSelection selection,
                   wanted ? SelectSplit(pattern, candidates, *wanted, allowed)
                          : FolderSelection());
  ASSIGN_OR_RETURN(const std::vector<std::string> unlisted,
                   FindUnlistedFiles(found, allowed));
  for (const std::string& path : unlisted)
    selection.left_out[path] = "not listed in the dataset's state.json";
  DataFiles files{.separator = selection.separator};
  std::map<std::string_view, std::vector<std::string>> by_reason;
  for (const std::string& path : found) {
    const std::string_view reason = reasons[path].empty()
                                        ? sorter.ClassifyData(path, selection)
                                        : reasons[path];
    (reason.empty() ? files.paths : files.left_out).push_back(path);
    if (!reason.empty()) by_reason[reason].push_back(path);
  }
  const bool is_one_file = found.front() == pattern;
  if (files.paths.empty() && !is_one_file && by_reason.contains(kIsOutput)) {
    return InvalidArgument(
        "{} holds a job's output, and no data. Check the path.", pattern);
  }
  if (files.paths.empty()) {
    for (const std::string& path : candidates) {
      if (!selection.left_out.contains(path)) files.paths.push_back(path);
    }
    return DataFiles{.paths = files.paths.empty() ? found : files.paths,
                     .separator = files.separator};
  }
  for (const auto& [reason, paths] : by_reason) {
    files.notices.push_back(fmt::format(
        "{} leaves out {} as {}{}. To read one, list it as a source of its "
        "own.",
        pattern,
        paths.size() == 1 ? paths[0] : Plural(std::ssize(paths), "file"),
        reason, paths.size() == 1 ? "" : "; the first is " + paths[0]));
  }
  return files;
}

}  // namespace lockstep
