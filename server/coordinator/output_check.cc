#include "server/coordinator/output_check.h"

#include <set>

#include "base/checksum.h"
#include "config/distillation.h"
#include "config/spec_fields.h"
#include "data/token_shard.h"
#include "output/output_layout.h"
#include "output/output_record.h"

namespace lockstep {
namespace {

// As a clause, or "".
std::string DescribeOtherSetting(const v1::ResolvedJob& job,
                                 const internal::OutputRecord& stored) {
  std::map<std::string, std::string> ours = Flatten(job.spec(), "");
  ours.merge(Flatten(job.shape(), "model"));
  if (job.has_teacher())
    ours.merge(Flatten(job.teacher().shape(), kTeacherKey));
  std::map<std::string, std::string> theirs(stored.identity().begin(),
                                            stored.identity().end());
  // A record leaves out what has its default. These have none.
  for (const char* key :
       {"model.lora.rank", "training.dpo.beta", "training.orpo.beta",
        "training.simpo.beta", "branch_from.step"})
    theirs.try_emplace(key, "unset");
  for (const auto& [key, value] : theirs) {
    // A parent may have moved, a record sorts the model's lists, and a worker
    // finds the checksums as it reads.
    if (key == "branch_from.output_dir" || key.ends_with("_checksum") ||
        (key.starts_with("model.") && key.ends_with(']')))
      continue;
    const std::string& own = ours.try_emplace(key, "unset").first->second;
    if (own != value)
      return fmt::format("its {} is {}, and this job's is {}", key, value, own);
  }
  return "";
}

absl::StatusOr<std::string> DescribeOtherText(
    const v1::ResolvedJob& job, const internal::OutputRecord& stored) {
  std::set<std::string> trained_on;
  for (const internal::StoredFile& file : stored.train_files())
    trained_on.insert(file.checksum());
  for (int i = 0; i < job.train_files_size(); ++i) {
    const v1::DataSource& source = job.spec().data().train(i);
    if (source.format() == v1::DataSource::FORMAT_TOKENS ||
        source.has_max_records())
      continue;
    for (const std::string& path : job.train_files(i).paths()) {
      if (IsTokenShardName(path)) continue;
      ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
      ASSIGN_OR_RETURN(const std::string checksum,
                       ChecksumOf(file, file.whole()));
      if (!trained_on.contains(checksum))
        return fmt::format("it did not train on the data in {}", path);
    }
  }
  return std::string();
}

}  // namespace

absl::Status CheckOutputHoldsNoOtherJob(const v1::ResolvedJob& job) {
  const std::string& folder = job.spec().output_dir();
  ASSIGN_OR_RETURN(const auto stored, ReadOutputRecord(folder));
  if (!stored) {
    for (const std::string name :
         {kMetricsName, kCheckpointsFolder, kSavedJobFolder, kModelLink}) {
      if (!PathExists(JoinPath(folder, name))) continue;
      return FailedPrecondition(
          "The output folder {} already holds `{}`, which this job did not "
          "write. Choose another output_dir.",
          folder, name);
    }
    return absl::OkStatus();
  }
  // A job that waits for another has no model yet.
  std::string difference =
      job.has_shape() ? DescribeOtherSetting(job, *stored) : "";
  if (difference.empty()) {
    ASSIGN_OR_RETURN(difference, DescribeOtherText(job, *stored));
  }
  if (difference.empty()) return absl::OkStatus();
  return FailedPrecondition(
      "The output folder {} belongs to a different job: {}. Undo that change "
      "to resume it, or choose another output_dir.",
      folder, difference);
}

}  // namespace lockstep
