#include "output/exports.h"

#include "base/buckets.h"
#include "base/durable_file.h"
#include "output/output_layout.h"
#include "output/saved_job.h"

namespace lockstep {

std::string ExportPrefix(int step) { return fmt::format("step-{:08}-", step); }

std::string ResultPath(const v1::JobSpec& spec) {
  return JoinPath(spec.output_dir(),
                  ExportsMergedModel(spec) ? kModelLink : kAdapterLink);
}

std::vector<std::string> ModelPathsOf(const v1::JobSpec& spec) {
  std::vector<std::string> paths = {
      spec.model().path(), spec.model().adapter(), spec.data().tokenizer(),
      spec.data().chat_template(), spec.training().distill().teacher().path()};
  std::erase_if(paths,
                [](const std::string& path) { return !IsAbsolutePath(path); });
  return paths;
}

absl::Status CheckNotAdapterOnly(const std::string& model_dir) {
  const std::string name = FileName(AbsolutePath(model_dir));
  if ((name != kModelLink && name != kBestLink) ||
      PathExists(JoinPath(model_dir, "config.json")))
    return absl::OkStatus();
  const std::string output_dir = ParentFolder(model_dir);
  const absl::StatusOr<internal::SavedJob> saved = ReadSavedJob(output_dir);
  if (!saved.ok() || ExportsMergedModel(saved->job().spec()))
    return absl::OkStatus();
  const bool is_best = name == kBestLink;
  return InvalidArgument(
      "{} holds no model, since its job has export.merged: false. Use the "
      "adapter {} with its base model, or make the merged model with `lockstep "
      "export {}{} --to DIR`.",
      model_dir, JoinPath(is_best ? model_dir : output_dir, kAdapterLink),
      output_dir, is_best ? " --best" : "");
}

std::string UnusedExportsFolder(const std::string& output_dir) {
  return JoinPath(JoinPath(output_dir, kSavedJobFolder), "unused-exports");
}

absl::Status KeepExportAt(const std::string& path) {
  for (std::string folder = RealPath(path); folder != ParentFolder(folder);
       folder = ParentFolder(folder)) {
    const std::string exports = ParentFolder(folder);
    if (FileName(exports) != kExportsFolder) continue;
    const std::string unused = UnusedExportsFolder(ParentFolder(exports));
    const std::string mark = JoinPath(unused, FileName(folder));
    if (!PathExists(mark)) continue;
    RETURN_IF_ERROR(RemoveRecursively(mark));
    RETURN_IF_ERROR(SyncFolder(unused));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
