#include "worker/job_inputs.h"

#include "base/allowed_paths.h"
#include "base/buckets.h"
#include "base/cache_folder.h"
#include "base/file.h"
#include "base/machine.h"
#include "base/signals.h"
#include "base/stopwatch.h"
#include "base/units.h"
#include "config/hub_dataset.h"
#include "data/teacher_vocabulary.h"
#include "hub/hub_download.h"
#include "output/exports.h"
#include "output/output_record.h"
#include "proto/policy_job.h"
#include "proto/step_size.h"
#include "worker/job_sizing.h"

namespace lockstep {
namespace {

struct Downloads {
  std::string model_dir;
  std::string teacher_dir;
  std::vector<std::string> caches;
};

absl::StatusOr<Downloads> DownloadInputs(v1::ResolvedJob& job,
                                         HubOptions options) {
  Downloads downloads{job.spec().model().path(),
                      job.spec().training().distill().teacher().path()};
  ASSIGN_OR_RETURN(downloads.caches,
                   FetchHubFiles(job, options, CountRecordsIn));
  const auto download = [&](const std::string& snapshot,
                            std::string& folder) -> absl::Status {
    if (snapshot.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(folder, DownloadModel(snapshot, options));
    // A snapshot's files are links to its repository's blobs.
    downloads.caches.push_back(ParentFolder(ParentFolder(folder)));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(download(job.hub_snapshot(), downloads.model_dir));
  options.weights = true;  // Also for a student that starts from none.
  RETURN_IF_ERROR(
      download(job.teacher().hub_snapshot(), downloads.teacher_dir));
  return downloads;
}

// Or a job with no other inputs would train into a folder of this node's own.
absl::Status CheckSeesStorage(const std::string& marker) {
  if (marker.empty()) return absl::OkStatus();
  absl::Status read = ReadFile(marker, 1 << 20).status();
  if (read.ok()) return read;
  if (absl::IsUnavailable(read)) return WithBlame(Blame::kNobody, read);
  return FailedPrecondition(
      "The machine {} cannot see the coordinator's storage, which holds this "
      "job's files. Give the coordinator a --storage that all nodes' agents "
      "can use: a shared folder, or s3://BUCKET/PREFIX. {}",
      HostName(), MessageOf(read));
}

// This job's checkpoints and adapter will name them.
void KeepExportsNamedBy(const v1::JobSpec& spec, CoordinatorLink& link) {
  for (const std::string& path : ModelPathsOf(spec)) {
    if (const absl::Status kept = KeepExportAt(path); !kept.ok())
      link.Warn(fmt::format(
          "{} will be removed if its own job trains on, since this job cannot "
          "mark it as used. Start from a copy of it to be safe. {}",
          path, MessageOf(kept)));
  }
}

}  // namespace

absl::StatusOr<JobInputs> OpenJobInputs(internal::TrainTask& task,
                                        CoordinatorLink& link) {
  RETURN_IF_ERROR(CheckSeesStorage(task.storage_marker()));
  v1::ResolvedJob job = task.job();
  SkipBadRecordsIfReadingChanged(*job.mutable_spec());
  const v1::JobSpec& spec = job.spec();
  const bool pretrained = spec.model().init() == v1::ModelSpec::INIT_PRETRAINED;
  Stopwatch since_notice;
  const auto report = [&](std::string_view action, const std::string& subject,
                          double fraction) {
    if (since_notice.Seconds() < 3) return absl::OkStatus();
    since_notice.Lap();
    link.Notify(fmt::format("{} {}: {:.0f}%", action, subject, 100 * fraction));
    return StopSignalPending()
               ? absl::CancelledError(
                     "Stopped while tokenizing, before any step.")
               : absl::OkStatus();
  };

  HubOptions hub{.weights = pretrained};
  hub.progress = [&](std::string_view file, int64_t done, int64_t total) {
    report("Downloading", fmt::format("{} ({})", file, FormatBytes(total)),
           static_cast<double>(done) /
               static_cast<double>(std::max<int64_t>(1, total)))
        .IgnoreError();
  };
  hub.cancelled = StopSignalPending;
  const absl::StatusOr<Downloads> downloads = DownloadInputs(job, hub);
  if (absl::IsUnavailable(downloads.status()))
    return WithBlame(Blame::kNobody, downloads.status());
  RETURN_IF_ERROR(downloads.status());
  const std::string& model_dir = downloads->model_dir;

  if (!task.allowed_paths().empty()) {
    std::vector<std::string> folders = downloads->caches;
    folders.insert(folders.end(), task.allowed_paths().begin(),
                   task.allowed_paths().end());
    folders.push_back(CacheFolder());
    ConfineFiles(AllowedPaths(folders));
  }

  // Or the job would quietly go without the tokenizer that was there.
  for (const std::string& folder :
       {model_dir, downloads->teacher_dir, spec.data().tokenizer()}) {
    if (!IsAbsolutePath(folder) || IsFolder(folder)) continue;
    return FailedPrecondition(
        "{} was there when the job was submitted, but this node does not find "
        "it. Put it back, on storage that all nodes share.",
        folder);
  }
  JobInputs inputs{
      .recorded_job = task.job(),
      .text = TextSettingsOf(job, model_dir),
      .began_with_other_reading = BeganWithOtherReading(spec.output_dir())};
  if (!spec.model().path().empty())
    inputs.recorded_job.mutable_spec()->mutable_model()->set_path(
        LastingModelPath(model_dir));
  if (task.id().rank() == 0)
    KeepExportsNamedBy(inputs.recorded_job.spec(), link);
  ASSIGN_OR_RETURN(inputs.weights, StartingWeights::Open(job, model_dir));
  if (job.has_teacher()) {
    RETURN_IF_ERROR(
        CheckTeacherVocabulary(job, inputs.text, downloads->teacher_dir));
    ASSIGN_OR_RETURN(inputs.teacher, OpenHfWeights(downloads->teacher_dir,
                                                   job.teacher().shape()));
  }
  // One rank on a node tokenizes while the others wait, so it may use every
  // core.
  const DataOptions options{
      .text = inputs.text,
      .threads = UsableCores(),
      .verify_shards = task.first_on_node(),
      .progress = [&](const std::string& source, double fraction) {
        return report("Tokenizing", source, fraction);
      }};
  if (task.has_sizing()) {
    ASSIGN_OR_RETURN(v1::JobSpec sized, AgreeOnSize(task, job, options, link));
    for (v1::ResolvedJob* copy :
         {&job, task.mutable_job(), &inputs.recorded_job}) {
      *sized.mutable_model() = copy->spec().model();  // Their paths can differ.
      *copy->mutable_spec() = sized;
      SettleSize(sized, *copy);
    }
  }
  ASSIGN_OR_RETURN(inputs.data, OpenJobData(job, options));
  if (TakesRollouts(spec)) {
    const int64_t batch_size = spec.training().global_batch_size();
    inputs.length = {spec.training().steps() * batch_size, batch_size,
                     /*counts_steps=*/true};
  } else {
    ASSIGN_OR_RETURN(inputs.length, LengthOf(spec, *inputs.data.train));
  }
  if (task.id().rank() == 0) {
    ASSIGN_OR_RETURN(inputs.export_files,
                     ExportFiles::Read(inputs.data, inputs.text));
  }
  return inputs;
}

absl::StatusOr<std::vector<int32_t>> SamplePackedPositions(
    const v1::ResolvedJob& job, const JobInputs& inputs) {
  const int64_t sequences = job.spec().training().micro_batch_size();
  if (TakesRollouts(job.spec())) {
    // None has come yet, so this is a guess.
    constexpr int64_t kUsualRolloutTokens = 256;
    const int64_t length = job.spec().data().sequence_length();
    std::vector<int32_t> positions(sequences * length);
    for (int64_t i = 0; i < std::ssize(positions); ++i)
      positions[i] = static_cast<int32_t>(i % length % kUsualRolloutTokens);
    return positions;
  }
  if (ReadsOnlyTokenShards(job)) return std::vector<int32_t>();
  const int64_t tokens = sequences * inputs.data.train->sequence_length();
  std::vector<int32_t> memory(3 * tokens);
  const SequenceArrays arrays = SequenceArrays::Over(memory.data(), tokens);
  RETURN_IF_ERROR(
      inputs.data.train
          ->ReadBatch({0, sequences}, /*rank=*/0, /*workers=*/1, arrays)
          .status());
  // The batch's rows may be shorter than these.
  for (int64_t i = 0; i < tokens; ++i) {
    arrays.positions[i] = static_cast<int32_t>(std::min<int64_t>(
        arrays.positions[i], i % inputs.data.train->sequence_length()));
  }
  return std::vector(arrays.positions, arrays.positions + tokens);
}

std::set<int64_t> TrainingBatchSizes(const JobInputs& inputs) {
  const JobLength& length = inputs.length;
  if (length.steps() == length.resumed_step) return {};
  return {length.batch_size, length.PositionsOf(length.steps()).size()};
}

std::set<int64_t> ValidationBatchSizes(const JobInputs& inputs) {
  if (!inputs.data.validation) return {};
  const int64_t full = inputs.length.batch_size;
  std::set<int64_t> sizes;
  for (const StreamPart& part : inputs.data.validation->parts())
    sizes.insert({std::min(full, part.size()), part.size() % full});
  return sizes;
}

}  // namespace lockstep
