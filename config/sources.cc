#include "config/sources.h"

#include <algorithm>
#include <filesystem>

#include "base/buckets.h"
#include "config/data_files.h"
#include "config/hub_dataset.h"
#include "config/key_errors.h"
#include "config/spec_fields.h"
#include "hub/repo_name.h"
#include "proto/preference_job.h"

namespace lockstep {
namespace {

using Sources = google::protobuf::RepeatedPtrField<v1::DataSource>;
using FileLists = google::protobuf::RepeatedPtrField<v1::ResolvedJob::Files>;

absl::Status CheckPlace(const v1::DataSource& source, const std::string& item) {
  if (!source.hub().empty())
    return source.path().empty()
               ? absl::OkStatus()
               : InvalidArgument("{} has both `path` and `hub`. Keep one.",
                                 item);
  return CheckAbsolute(item + ".path", source.path());
}

absl::Status CheckSource(const v1::DataSource& source, const std::string& item,
                         const v1::JobSpec& spec, bool validates) {
  RETURN_IF_ERROR(CheckPlace(source, item));
  if (source.has_weight() && validates)
    return InvalidArgument(
        "{}.weight has no meaning: every validation token counts once. Remove "
        "it.",
        item);
  if (source.has_weight() &&
      !(source.weight() >= 1e-6 && source.weight() <= 1e9))
    return InvalidArgument("{}.weight is {}, but must be from 1e-6 to 1e9.",
                           item, source.weight());
  if (source.has_max_records() && source.max_records() < 1)
    return InvalidArgument("{}.max_records is {}, but must be at least 1.",
                           item, source.max_records());
  if (source.dtype() != v1::DataSource::DTYPE_UNSPECIFIED &&
      source.format() > v1::DataSource::FORMAT_AUTO &&
      source.format() != v1::DataSource::FORMAT_TOKENS)
    return InvalidArgument("{}.dtype applies only to token shards. Remove it.",
                           item);
  const v1::DataSource::Fields& fields = source.fields();
  if (!HoldsPairs(spec)) {
    if (fields.chosen().empty() && fields.rejected().empty())
      return absl::OkStatus();
    return InvalidArgument(
        "{}.fields has `chosen` or `rejected`. Set training.objective to dpo, "
        "orpo or simpo, or remove them.",
        item);
  }
  if (source.format() <= v1::DataSource::FORMAT_AUTO &&
      (fields.text() + fields.completion() + fields.output()).empty())
    return absl::OkStatus();
  return InvalidArgument(
      "{} has a `format`, or maps `text`, `completion` or `output`. Under {}, "
      "map `chosen` and `rejected` instead.",
      item, SpellEnum(spec.training().objective()));
}

// The end of a path that does not exist, if it could be ORG/NAME.
std::string HubNameIn(const std::string& path) {
  const std::string folder = ParentFolder(path);
  const std::string name = FileName(folder) + "/" + FileName(path);
  const std::string suffix = std::filesystem::path(path).extension();
  const bool is_file_name =
      std::ranges::count(
          std::array{".txt", ".json", ".jsonl", ".csv", ".tsv", ".parquet",
                     ".arrow", ".bin", ".npy", ".gz", ".zst"},
          suffix) > 0;
  return !IsBucketPath(path) && !PathExists(folder) &&
                 PathExists(ParentFolder(folder)) && !is_file_name &&
                 RepoName::Parse(name).ok()
             ? name
             : "";
}

class SourceResolver {
 public:
  SourceResolver(Resolution& resolution, const AllowedPaths& allowed,
                 const std::function<bool()>& cancelled)
      : resolution_(resolution),
        spec_(resolution.job.spec()),
        allowed_(allowed),
        cancelled_(cancelled),
        others_{spec_.output_dir(),
                {spec_.model().path(), spec_.model().adapter(),
                 spec_.data().tokenizer(), spec_.data().chat_template(),
                 spec_.training().distill().teacher().path()}} {}

  // Validation comes first, so that its files are left out of training.
  absl::Status Resolve(const Sources& sources, bool validates,
                       FileLists& lists) {
    int room = kMaxDataFiles;
    for (int i = 0; i < sources.size(); ++i) {
      const v1::DataSource& source = sources[i];
      const std::string item =
          fmt::format("data.{}[{}]", validates ? "validation" : "train", i);
      RETURN_IF_ERROR(CheckSource(source, item, spec_, validates));
      v1::ResolvedJob::Files& files = *lists.Add();
      ASSIGN_OR_RETURN(
          files,
          AtKey(item,
                source.hub().empty()
                    ? FindLocal(source, room, validates)
                    : FindHubFiles(source, validates ? "validation" : "train",
                                   cancelled_)));
      room -= files.paths_size();
    }
    for (const v1::ResolvedJob::Files& files : lists)
      validates ? NoteValidation(files) : NoticeOverlap(files);
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<v1::ResolvedJob::Files> FindLocal(const v1::DataSource& source,
                                                   int room, bool validates) {
    const std::string& path = source.path();
    const absl::StatusOr<DataFiles> found =
        FindDataFiles(path, room, others_, allowed_,
                      WantedSplit{validates, source.config(), source.split()});
    if (!found.ok() && !absl::IsPermissionDenied(found.status()) &&
        !HubNameIn(path).empty())
      return InvalidArgument(
          "{} For the dataset on the Hub, write {{hub: {}}}.",
          MessageOf(found.status()), HubNameIn(path));
    RETURN_IF_ERROR(found.status());
    resolution_.notices.insert(resolution_.notices.end(),
                               found->notices.begin(), found->notices.end());
    if (!validates)
      resolution_.job.mutable_left_out_files()->Add(found->left_out.begin(),
                                                    found->left_out.end());
    v1::ResolvedJob::Files files;
    files.mutable_paths()->Add(found->paths.begin(), found->paths.end());
    files.set_separator(found->separator);
    return files;
  }

  void NoteValidation(const v1::ResolvedJob::Files& files) {
    for (const std::string& path : files.paths()) {
      if (const auto stamp = FileStamp::Of(path))
        others_.validation.insert(stamp->id);
    }
    for (const std::string& name : files.hub_files())
      hub_validation_.insert(files.hub_snapshot() + "/" + name);
  }

  void NoticeOverlap(const v1::ResolvedJob::Files& files) {
    std::vector<std::string> shared;
    for (const std::string& path : files.paths()) {
      if (const auto stamp = FileStamp::Of(path);
          stamp && others_.validation.contains(stamp->id))
        shared.push_back(path);
    }
    for (const std::string& name : files.hub_files()) {
      if (hub_validation_.contains(files.hub_snapshot() + "/" + name))
        shared.push_back(name);
    }
    if (!shared.empty())
      resolution_.notices.push_back(
          fmt::format("{} is both training and validation data, so the "
                      "validation loss will be too low.",
                      shared.front()));
  }

  Resolution& resolution_;
  const v1::JobSpec& spec_;
  const AllowedPaths& allowed_;
  const std::function<bool()>& cancelled_;
  OtherFiles others_;
  std::set<std::string> hub_validation_;
};

}  // namespace

absl::Status ResolveSources(Resolution& resolution, const AllowedPaths& allowed,
                            const std::function<bool()>& cancelled) {
  v1::ResolvedJob& job = resolution.job;
  const ScopedBucketReads listed(ScopedBucketReads::kReuseListings);
  SourceResolver resolver(resolution, allowed, cancelled);
  RETURN_IF_ERROR(resolver.Resolve(job.spec().data().validation(),
                                   /*validates=*/true,
                                   *job.mutable_validation_files()));
  return resolver.Resolve(job.spec().data().train(), /*validates=*/false,
                          *job.mutable_train_files());
}

}  // namespace lockstep
