#include "worker/disk_check.h"

#include <cmath>
#include <filesystem>

#include "base/units.h"
#include "fit/fit.h"
#include "output/checkpoint_folders.h"
#include "output/exports.h"

namespace lockstep {
namespace {

// With the tokenizer and any vision tower, which a plan does not open.
DiskSizes DiskSizesOf(const v1::ResolvedJob& job, const JobInputs& inputs) {
  DiskSizes sizes = PlanDiskSizes(job);
  double file_bytes = 0;
  for (const auto& [name, contents] : inputs.export_files.contents)
    file_bytes += static_cast<double>(contents.size());
  if (sizes.adapter > 0) sizes.adapter += file_bytes;
  if (sizes.merged == 0) return sizes;
  sizes.merged += file_bytes;
  for (const auto& [name, tensor] : inputs.weights.model.wrapping.other_tensors)
    sizes.merged += static_cast<double>(tensor.stored.bytes.size());
  return sizes;
}

}  // namespace

absl::Status CheckDiskSpace(const internal::TrainTask& task,
                            const JobInputs& inputs, int step,
                            CoordinatorLink& link) {
  const v1::JobSpec& spec = task.job().spec();
  const int last_step = inputs.length.steps();
  std::error_code error;
  const auto disk = std::filesystem::space(spec.output_dir(), error);
  // Some network file systems give no size.
  if (step == last_step || error || disk.capacity == 0) return absl::OkStatus();
  const auto free_bytes = static_cast<double>(disk.available);

  const auto kept = ListKeptCheckpoints(spec.output_dir());
  const DiskSizes sizes = DiskSizesOf(task.job(), inputs);
  const DiskSpace needed =
      DiskSpaceFor(spec, sizes, {step, last_step},
                   kept.ok() ? static_cast<int>(kept->size()) : 0);
  if (needed.most <= free_bytes) return absl::OkStatus();

  const auto bytes = [](double count) {
    return FormatBytes(std::llround(count));
  };
  const bool is_certain = needed.least > free_bytes;
  const std::string problem = fmt::format(
      "The disk of {} has {} free, but the job {} {}: {} for each checkpoint "
      "that it keeps, and {} for an export. Free some space, {}{}or choose "
      "another output_dir.",
      spec.output_dir(), bytes(free_bytes),
      is_certain ? "needs" : "may come to need",
      bytes(is_certain ? needed.least : needed.most), bytes(sizes.checkpoint),
      bytes(sizes.merged + sizes.adapter),
      spec.model().has_lora() && ExportsMergedModel(spec)
          ? "set export.merged to false to write only the adapter, "
          : "",
      spec.checkpoint().keep() > 1 ? "lower checkpoint.keep, " : "");
  if (is_certain && task.folder_id().empty())
    return FailedPrecondition("{}", problem);
  link.Warn(problem);
  return absl::OkStatus();
}

}  // namespace lockstep
