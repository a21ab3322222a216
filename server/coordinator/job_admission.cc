#include "server/coordinator/job_admission.h"

#include <filesystem>
#include <set>

#include "base/checksum.h"
#include "base/file.h"
#include "base/secrets.h"
#include "base/text.h"
#include "config/defaults.h"
#include "config/distillation.h"
#include "config/key_errors.h"
#include "config/resolve.h"
#include "config/sweep.h"
#include "data/first_records.h"
#include "data/job_size.h"
#include "data/source_settings.h"
#include "data/teacher_vocabulary.h"
#include "hub/hub_download.h"
#include "output/folder_owners.h"
#include "output/output_record.h"
#include "proto/message_io.h"
#include "server/coordinator/output_check.h"

namespace lockstep {
namespace {

constexpr size_t kMaxRequestIdBytes = 128;
// Less the "/999" of its last job.
constexpr size_t kMaxSweepRequestIdBytes = kMaxRequestIdBytes - 4;

// Errors quote what was read, and a link in a tokenizer's folder can lead
// anywhere.
AllowedPaths ReadableBy(const Resolution& resolution,
                        const AllowedPaths& allowed) {
  std::vector<std::string> folders = allowed.folders();
  // A snapshot's files are links to its repository's blobs.
  if (!folders.empty() && !resolution.job.hub_snapshot().empty())
    folders.push_back(ParentFolder(ParentFolder(resolution.model_dir)));
  if (!folders.empty() && !resolution.job.teacher().hub_snapshot().empty())
    folders.push_back(ParentFolder(ParentFolder(resolution.teacher_dir)));
  return AllowedPaths(folders);
}

absl::Status CheckFirstRecordsWithin(const AllowedPaths& allowed,
                                     const Resolution& resolution) {
  const ScopedFileConfinement confinement{ReadableBy(resolution, allowed)};
  v1::ResolvedJob job = resolution.job;
  SkipBadRecordsIfReadingChanged(*job.mutable_spec());
  RETURN_IF_ERROR(CheckFirstRecords(job, resolution.model_dir));
  const absl::Status status = CheckTeacherVocabulary(
      job, TextSettingsOf(job, resolution.model_dir), resolution.teacher_dir);
  // The workers check it again, and may run as a user who can read more.
  return absl::IsPermissionDenied(status) ? absl::OkStatus() : status;
}

// Whether the job's files are all on this machine, and quick to read through.
bool HasLittleData(const v1::ResolvedJob& job) {
  constexpr uintmax_t kMostBytes = 1 << 20;
  uintmax_t bytes = 0;
  for (const auto* lists : {&job.train_files(), &job.validation_files()}) {
    for (const v1::ResolvedJob::Files& files : *lists) {
      if (files.paths().empty()) return false;
      for (const std::string& path : files.paths()) {
        std::error_code error;
        bytes += std::filesystem::file_size(path, error);
        if (error || bytes > kMostBytes) return false;
      }
    }
  }
  return true;
}

// So that a job is shown, and fitted, as its first attempt will size it. That
// attempt has the last word, and reports any fault in the data.
void EstimateSize(const AllowedPaths& allowed,
                  const std::vector<DevicePool>& pools,
                  Resolution& resolution) {
  constexpr size_t kMostUnpackedBytes = 8 << 20;
  v1::ResolvedJob& job = resolution.job;
  if (!LeavesSizeOpen(job) || !HasLittleData(job)) return;
  const ScopedFileConfinement confinement{ReadableBy(resolution, allowed)};
  const absl::StatusOr<DataSize> size =
      MeasureData(job, {.text = TextSettingsOf(job, resolution.model_dir)},
                  kMostUnpackedBytes);
  if (!size.ok()) return;
  *job.mutable_spec() =
      ChooseSize(job, *size, [&](const v1::ResolvedJob& tried) {
        return FitNewJob(tried, pools).ok();
      });
}

// A client would take a bucket's UNAVAILABLE for the loss of the coordinator.
absl::StatusOr<event::JobResolved> BlamingBucket(
    absl::StatusOr<event::JobResolved> result) {
  if (absl::IsUnavailable(result.status()) && BlameOf(result.status()))
    return absl::FailedPreconditionError(result.status().message());
  return result;
}

absl::Status CheckIsRepeat(const JobRecord& first,
                           const event::JobSubmitted& again,
                           const Caller& caller) {
  const bool is_theirs =
      caller.is_admin() || first.job().owner() == caller.name;
  if (is_theirs && first.stored.request_checksum() == again.request_checksum)
    return absl::OkStatus();
  return Error(absl::StatusCode::kAlreadyExists,
               "That request id made {}, whose {} is different. Use a new id "
               "for a new job.",
               first.id(), is_theirs ? "spec" : "owner");
}

// A folder's own record outlasts the coordinator's memory of its jobs.
absl::Status CheckOwnsFolders(const Caller& caller, const FolderOwners& owners,
                              const JobTable& jobs) {
  for (const auto& [folder, recorded] : owners) {
    const JobRecord* first = jobs.FindByOutput(folder);
    if (recorded.empty() && first == nullptr) continue;
    RETURN_IF_ERROR(caller.CheckOwns(
        "The output folder " + folder,
        recorded.empty() ? first->job().owner() : recorded, "reuse"));
  }
  return absl::OkStatus();
}

// A job that has yet to start has no record that would keep its folder its own.
absl::Status CheckEnclosesNoOthersJob(const Caller& caller,
                                      const std::string& real_output_dir,
                                      const JobTable& jobs) {
  if (caller.is_admin()) return absl::OkStatus();
  for (const auto& [age, record] : jobs.by_age()) {
    const std::string& folder = record->stored.real_output_dir();
    if (record->job().has_end_time() || !record->stored.folder_id().empty() ||
        !IsAmongFilesOfJob(folder, real_output_dir))
      continue;
    RETURN_IF_ERROR(caller.CheckOwns("The output folder " + folder,
                                     record->job().owner(), "write around"));
  }
  return absl::OkStatus();
}

// So that a job which waits trains on what the Hub had when it was submitted.
// `found` has the same sources as `spec`.
absl::Status PinHubCommits(const v1::ResolvedJob& found,
                           const std::function<bool()>& cancelled,
                           v1::JobSpec& spec) {
  v1::DataSpec& data = *spec.mutable_data();
  for (const auto& [sources, lists] :
       {std::pair{data.mutable_train(), &found.train_files()},
        {data.mutable_validation(), &found.validation_files()}}) {
    for (int i = 0; i < sources->size(); ++i)
      sources->at(i).set_hub(lists->at(i).hub_snapshot());
  }
  const auto pin = [&](std::string_view key,
                       std::string& repo) -> absl::Status {
    ASSIGN_OR_RETURN(const std::string snapshot,
                     AtKey(key, DownloadModel(repo, {.weights = false,
                                                     .cancelled = cancelled})));
    repo = PinnedName(repo, snapshot);
    return absl::OkStatus();
  };
  if (!spec.model().hub().empty())
    RETURN_IF_ERROR(pin("model.hub", *spec.mutable_model()->mutable_hub()));
  if (spec.training().distill().teacher().hub().empty())
    return absl::OkStatus();
  return pin(kTeacherHubKey, *spec.mutable_training()
                                  ->mutable_distill()
                                  ->mutable_teacher()
                                  ->mutable_hub());
}

absl::Status CheckRequestId(const std::string& id, size_t most_bytes) {
  if (id.size() <= most_bytes) return absl::OkStatus();
  return InvalidArgument("request_id is over {} bytes long. Shorten it.",
                         most_bytes);
}

v1::Job PreviewOf(const event::JobSubmitted& submitted) {
  v1::Job preview;
  preview.set_name(submitted.fitted.name());
  preview.set_total_steps(submitted.fitted.training().steps());
  *preview.mutable_spec() = submitted.fitted;
  *preview.mutable_shape() = submitted.job.shape();
  preview.mutable_notices()->Add(submitted.notices.begin(),
                                 submitted.notices.end());
  return preview;
}

}  // namespace

// A job that has been read and checked, as far as that needs no lock.
struct JobAdmission::Submission {
  // The job that an earlier request with the same id made, or null if this one
  // may be queued.
  absl::StatusOr<const JobRecord*> Check(const Caller& caller,
                                         const Cluster& cluster) const {
    if (const JobRecord* first =
            cluster.jobs().FindRequest(submitted.request_id)) {
      RETURN_IF_ERROR(CheckIsRepeat(*first, submitted, caller));
      return first;
    }
    if (is_repeat)
      return absl::UnavailableError(
          "That request's job was deleted just now. Send it again.");
    RETURN_IF_ERROR(CheckOwnsFolders(caller, folders, cluster.jobs()));
    RETURN_IF_ERROR(CheckEnclosesNoOthersJob(caller, submitted.real_output_dir,
                                             cluster.jobs()));
    RETURN_IF_ERROR(cluster.CheckSubmission(submitted));
    RETURN_IF_ERROR(folder_is_ours);
    return nullptr;
  }

  event::JobSubmitted submitted;
  bool is_repeat = false;
  FolderOwners folders;
  absl::Status folder_is_ours;  // Only the folder's owner is told.
  std::string label;            // Within a sweep, for errors.
};

JobAdmission::JobAdmission(Coordinator& coordinator, Policy policy)
    : coordinator_(coordinator),
      policy_(std::move(policy)),
      is_closed_([this] { return !coordinator_.CheckReady().ok(); }),
      branch_holds_(coordinator, AllowedPaths(policy_.allowed_paths)),
      resolver_(coordinator,
                std::bind_front(&JobAdmission::ResolveDeferred, this)) {}

absl::StatusOr<v1::Job> JobAdmission::CreateJob(
    const Caller& caller, const v1::CreateJobRequest& request) {
  RETURN_IF_ERROR(CheckRequestId(request.request_id(), kMaxRequestIdBytes));
  std::vector<Submission> one;
  ASSIGN_OR_RETURN(one.emplace_back(),
                   Prepare(caller, request, request.validate_only()));
  ASSIGN_OR_RETURN(std::vector<v1::Job> jobs,
                   Queue(caller, std::move(one), request.validate_only()));
  return std::move(jobs.front());
}

absl::StatusOr<v1::Sweep> JobAdmission::CreateSweep(
    const Caller& caller, const v1::CreateSweepRequest& request,
    const std::function<bool()>& abandoned) {
  RETURN_IF_ERROR(
      CheckRequestId(request.request_id(), kMaxSweepRequestIdBytes));
  if (request.specs().empty() || request.specs_size() > int{kMaxSweepJobs})
    return InvalidArgument("specs has {} jobs, but must have from 1 to {}.",
                           request.specs_size(), kMaxSweepJobs);
  const std::string sweep_id = "sweep-" + RandomHex(6);
  std::vector<Submission> submissions;
  std::set<std::string> outputs;
  v1::CreateJobRequest one;
  one.set_validate_only(request.validate_only());
  one.set_after(request.after());
  for (int i = 0; i < request.specs_size(); ++i) {
    const v1::JobSpec& spec = *one.mutable_spec() = request.specs(i);
    if (!request.request_id().empty())
      one.set_request_id(fmt::format("{}/{}", request.request_id(), i));
    const std::string label = spec.name().empty() ? fmt::format("specs[{}]", i)
                                                  : Excerpt(spec.name(), 128);
    absl::StatusOr<Submission> prepared =
        Prepare(caller, one, /*checks_folder=*/true);
    RETURN_IF_ERROR(WithContext(label, prepared.status()));
    if (!prepared->is_repeat &&
        !outputs.insert(prepared->submitted.real_output_dir).second) {
      return InvalidArgument(
          "{}: output_dir {} is also another job's in this sweep. Give each "
          "its own.",
          label, spec.output_dir());
    }
    if (abandoned()) return absl::CancelledError("The caller has gone.");
    prepared->label = label;
    prepared->submitted.sweep = sweep_id;
    submissions.push_back(*std::move(prepared));
  }
  ASSIGN_OR_RETURN(
      std::vector<v1::Job> jobs,
      Queue(caller, std::move(submissions), request.validate_only()));
  v1::Sweep sweep;
  for (v1::Job& job : jobs) {
    if (sweep.id().empty()) sweep.set_id(job.sweep());
    job.clear_spec();
    job.clear_shape();
    *sweep.add_jobs() = std::move(job);
  }
  return sweep;
}

absl::StatusOr<JobAdmission::Submission> JobAdmission::Prepare(
    const Caller& caller, const v1::CreateJobRequest& request,
    bool checks_folder) {
  event::JobSubmitted submitted{
      .request_id = request.validate_only() ? "" : request.request_id(),
      .request_checksum = Checksum()
                              .Add(SerializeCanonically(request.spec()))
                              .Add(request.after())
                              .Hex(),
      .owner = caller.name,
      .by_admin = caller.is_admin(),
      .after = request.after()};
  // First, since the job's files may be gone by the time of a repeat.
  ASSIGN_OR_RETURN(
      const bool is_repeat,
      coordinator_.Read([&](const Cluster& cluster) -> absl::StatusOr<bool> {
        if (cluster.jobs().FindRequest(submitted.request_id) != nullptr)
          return true;
        RETURN_IF_ERROR(cluster.CheckPrerequisite(request.after()));
        return false;
      }));
  if (is_repeat)
    return Submission{.submitted = std::move(submitted), .is_repeat = true};
  if (policy_.users)
    RETURN_IF_ERROR(policy_.users->CheckJob(request.spec(), caller.name,
                                            caller.is_admin()));
  const AllowedPaths allowed(
      policy_.FoldersFor(caller.name, caller.is_admin()));
  ASSIGN_OR_RETURN(
      event::JobResolved resolved,
      BlamingBucket(
          request.after().empty()
              ? Resolve(request.spec(), allowed, kDefaultsVersion, is_closed_)
              : ResolveInAdvance(request.spec(), allowed)));
  submitted.job = std::move(resolved.job);
  submitted.fitted = std::move(resolved.fitted);
  submitted.notices = std::move(resolved.notices);
  submitted.real_output_dir =
      RepairUtf8(RealPath(submitted.fitted.output_dir()));
  Submission submission{.submitted = std::move(submitted)};
  submission.folders = FoldersWrittenBy(submission.submitted.real_output_dir);
  if (checks_folder) {
    const ScopedFileConfinement confinement(allowed);
    submission.folder_is_ours =
        CheckOutputHoldsNoOtherJob(submission.submitted.job);
  }
  return submission;
}

absl::StatusOr<std::vector<v1::Job>> JobAdmission::Queue(
    const Caller& caller, std::vector<Submission> submissions,
    bool validate_only) {
  std::vector<v1::Job> jobs(submissions.size());
  RETURN_IF_ERROR(coordinator_.Commit([&](Coordinator::Transaction& held) {
    const Cluster& cluster = held.cluster();
    std::vector<size_t> fresh;
    // A sweep that is sent again, with more jobs, is still the same sweep.
    std::string earlier_sweep;
    for (size_t i = 0; i < jobs.size(); ++i) {
      const Submission& submission = submissions[i];
      const absl::StatusOr<const JobRecord*> first =
          submission.Check(caller, cluster);
      if (!first.ok())
        return submission.label.empty()
                   ? first.status()
                   : WithContext(submission.label, first.status());
      if (*first != nullptr) {
        jobs[i] = cluster.Describe(**first);
        earlier_sweep = jobs[i].sweep();
      } else if (validate_only) {
        jobs[i] = PreviewOf(submission.submitted);
      } else {
        fresh.push_back(i);
      }
    }
    RETURN_IF_ERROR(cluster.jobs().CheckRoomFor(fresh.size()));
    for (const size_t i : fresh) {
      event::JobSubmitted& submitted = submissions[i].submitted;
      if (!earlier_sweep.empty()) submitted.sweep = earlier_sweep;
      // Random, so that another coordinator's workers do not pass for ours.
      std::string id;
      while (id.empty() || cluster.FindJob(id).ok()) id = "job-" + RandomHex(4);
      submitted.id = id;
      RETURN_IF_ERROR(held.Apply(std::move(submitted)));
      held.RecordChange(caller.name, "submit", id);
      jobs[i] = cluster.Describe(*cluster.jobs().Find(id));
    }
    return absl::OkStatus();
  }));
  return jobs;
}

absl::StatusOr<event::JobResolved> JobAdmission::Resolve(
    const v1::JobSpec& spec, const AllowedPaths& allowed, int defaults_version,
    const std::function<bool()>& cancelled) {
  const bool is_current = defaults_version == kDefaultsVersion;
  ASSIGN_OR_RETURN(Resolution resolution,
                   ResolveJob(is_current ? spec : WithFormerDefaults(spec),
                              ResolveFor::kTraining, allowed, cancelled));
  if (!is_current) resolution.job.clear_chooses_length();
  if (policy_.checks_first_records)
    RETURN_IF_ERROR(CheckFirstRecordsWithin(allowed, resolution));
  ASSIGN_OR_RETURN(
      const std::vector<DevicePool> pools,
      coordinator_.Read([](const Cluster& cluster) {
        return absl::StatusOr<std::vector<DevicePool>>(cluster.PresentPools());
      }));
  EstimateSize(allowed, pools, resolution);
  ASSIGN_OR_RETURN(v1::JobSpec fitted, FitNewJob(resolution.job, pools));
  return event::JobResolved{.job = std::move(resolution.job),
                            .fitted = std::move(fitted),
                            .notices = std::move(resolution.notices)};
}

absl::StatusOr<event::JobResolved> JobAdmission::ResolveInAdvance(
    const v1::JobSpec& spec, const AllowedPaths& allowed) {
  ASSIGN_OR_RETURN(Resolution resolution,
                   ResolveWithoutModel(spec, allowed, is_closed_));
  event::JobResolved resolved{.fitted = resolution.job.spec(),
                              .notices = std::move(resolution.notices)};
  *resolved.job.mutable_spec() = spec;
  resolved.job.set_defaults_version(kDefaultsVersion);
  RETURN_IF_ERROR(
      PinHubCommits(resolution.job, is_closed_, *resolved.job.mutable_spec()));
  return resolved;
}

absl::StatusOr<event::JobResolved> JobAdmission::ResolveDeferred(
    const std::string& id, const std::function<bool()>& cancelled) {
  v1::ResolvedJob sent;
  std::vector<std::string> folders;
  RETURN_IF_ERROR(coordinator_.Transact(
      [&](Coordinator::Transaction& held) -> absl::Status {
        ASSIGN_OR_RETURN(const JobRecord* record, held.cluster().FindJob(id));
        sent = record->resolved;
        folders = policy_.FoldersFor(record->stored);
        return absl::OkStatus();
      }));
  return Resolve(sent.spec(), AllowedPaths(folders), sent.defaults_version(),
                 cancelled);
}

}  // namespace lockstep
