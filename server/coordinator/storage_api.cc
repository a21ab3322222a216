#include "server/coordinator/storage_api.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/logging.h"
#include "base/storage_area.h"
#include "base/text.h"
#include "config/spec_paths.h"
#include "server/coordinator/job_api.h"
#include "server/uploads/path_mapping.h"

namespace lockstep {
namespace {

// Whether the error is about a path of these jobs that the coordinator cannot
// see. It says nothing of what lies outside the `allowed` folders.
bool IsAboutUnseenPath(const absl::Status& error,
                       const std::vector<v1::JobSpec*>& specs,
                       const AllowedPaths& allowed) {
  if (!absl::IsInvalidArgument(error) && !absl::IsPermissionDenied(error))
    return false;
  const std::string message = MessageOf(error);
  for (const v1::JobSpec* spec : specs) {
    for (const auto& [key, path] : PathsIn(*spec)) {
      if (!path.starts_with('/') || !StorageAreaOf(path).empty() ||
          message.find(path) == std::string::npos)
        continue;
      if (!allowed.Check(path).ok() ||
          (key != "output_dir" && !PathExists(path)))
        return true;
    }
  }
  return false;
}

// Anything else there would never be removed, or would be with an upload.
absl::Status CheckStoredOutput(const std::string& output_dir) {
  const std::string area = StorageAreaOf(output_dir);
  if (area.empty() ||
      StoredFolderOf(output_dir).starts_with(area + "/outputs/"))
    return absl::OkStatus();
  return InvalidArgument(
      "output_dir is {}, which is in the coordinator's storage. Name a folder "
      "of your own machine, and submit with --upload.",
      Excerpt(output_dir, 300));
}

}  // namespace

StorageApi::StorageApi(Coordinator& coordinator, JobAdmission& admission,
                       Policy policy, const std::string& state_dir)
    : coordinator_(coordinator),
      admission_(admission),
      policy_(std::move(policy)),
      ledgers_(JoinPath(RealPath(state_dir), "uploads")) {
  if (policy_.storage.empty()) return;
  remover_ = std::jthread([this](const std::stop_token& stop) {
    RemoveUnneededUntilStopped(stop);
  });
}

absl::StatusOr<UserStorage*> StorageApi::StorageOf(const std::string& user) {
  if (policy_.storage.empty())
    return FailedPrecondition(
        "`lockstep run` has no storage. Use `lockstep coordinator`.");
  return OpenArea(StorageAreaFor(policy_.storage, user));
}

// A ledger is named for its area, so one from an earlier --storage still works.
absl::StatusOr<UserStorage*> StorageApi::OpenArea(const std::string& area) {
  const MutexLock lock(mutex_);
  if (!areas_.contains(area)) {
    const std::string name =
        fmt::format("{}-{}", FileName(area), Checksum().Add(area).Hex());
    ASSIGN_OR_RETURN(std::unique_ptr<UserStorage> storage,
                     UserStorage::Open(area, JoinPath(ledgers_, name), [this] {
                       return FoldersThatJobsName();
                     }));
    areas_[area] = std::move(storage);
  }
  return areas_.at(area).get();
}

UserStorage::Limit StorageApi::LimitOf(const Caller& caller) const {
  const internal::UserLimits limits =
      policy_.LimitsOf(caller.name, caller.is_admin());
  if (!limits.has_storage_gib()) return std::nullopt;
  return static_cast<int64_t>(std::min(limits.storage_gib(), 1e9) * (1 << 30));
}

absl::StatusOr<v1::CreateFolderResponse> StorageApi::CreateFolder(
    const Caller& caller, const v1::CreateFolderRequest& request) {
  ASSIGN_OR_RETURN(UserStorage* const storage, StorageOf(caller.name));
  return storage->CreateFolder(request.files(), LimitOf(caller));
}

absl::Status StorageApi::UploadFiles(
    const Caller& caller, const std::function<bool(v1::FilePiece&)>& read) {
  ASSIGN_OR_RETURN(UserStorage* const storage, StorageOf(caller.name));
  return storage->Receive(read);
}

absl::StatusOr<v1::Job> StorageApi::CreateJob(const Caller& caller,
                                              v1::CreateJobRequest request) {
  absl::StatusOr<v1::Job> job;
  RETURN_IF_ERROR(Submit(
      caller,
      {.specs = {request.mutable_spec()},
       .uploads = request.has_uploads() ? &request.uploads() : nullptr,
       .after = request.after(),
       .first_request_id = request.request_id(),
       .validate_only = request.validate_only()},
      [&] { return (job = admission_.CreateJob(caller, request)).status(); }));
  return job;
}

absl::StatusOr<v1::Sweep> StorageApi::CreateSweep(
    const Caller& caller, v1::CreateSweepRequest request,
    const std::function<bool()>& abandoned) {
  absl::StatusOr<v1::Sweep> sweep;
  RETURN_IF_ERROR(
      Submit(caller,
             {.specs = {request.mutable_specs()->pointer_begin(),
                        request.mutable_specs()->pointer_end()},
              .uploads = request.has_uploads() ? &request.uploads() : nullptr,
              .after = request.after(),
              .first_request_id = request.request_id() + "/0",
              .validate_only = request.validate_only()},
             [&] {
               sweep = admission_.CreateSweep(caller, request, abandoned);
               return sweep.status();
             }));
  return sweep;
}

absl::Status StorageApi::Submit(const Caller& caller,
                                const Submission& submission,
                                const std::function<absl::Status()>& queue) {
  bool uses_storage = submission.uploads != nullptr;
  if (policy_.storage.empty() && !uses_storage) return queue();
  for (const v1::JobSpec* spec : submission.specs) {
    RETURN_IF_ERROR(CheckStoredOutput(spec->output_dir()));
    uses_storage |= !StorageAreaOf(spec->output_dir()).empty();
  }
  const auto queue_with_advice = [&](std::string_view advice) -> absl::Status {
    absl::Status status = queue();
    const AllowedPaths allowed(
        policy_.FoldersFor(caller.name, caller.is_admin()));
    if (!IsAboutUnseenPath(status, submission.specs, allowed)) return status;
    return Error(status.code(), "{} {}", MessageOf(status), advice);
  };
  constexpr std::string_view kUploadAdvice =
      "If the path is on your machine and not the coordinator's, submit with "
      "--upload.";
  if (!uses_storage) return queue_with_advice(kUploadAdvice);

  std::string awaited;
  UserStorage::Limit limit = LimitOf(caller);
  RETURN_IF_ERROR(coordinator_.Transact([&](Coordinator::Transaction& held) {
    const JobTable& jobs = held.cluster().jobs();
    if (const JobRecord* record = jobs.Find(submission.after))
      awaited = record->stored.spec().output_dir();
    // A repeat adds nothing, and gets its job even if that has filled the room.
    if (jobs.FindRequest(submission.first_request_id) != nullptr) limit.reset();
    return absl::OkStatus();
  }));
  ASSIGN_OR_RETURN(UserStorage* const storage, StorageOf(caller.name));
  ASSIGN_OR_RETURN(std::set<std::string> named, FoldersThatJobsName());
  const bool uploads = submission.uploads != nullptr;
  ASSIGN_OR_RETURN(const PathMapping mapping,
                   PathMapping::Create(
                       *storage, uploads ? *submission.uploads : v1::Uploads(),
                       std::move(named), awaited));
  for (v1::JobSpec* spec : submission.specs) {
    if (uploads) mapping.Apply(*spec);
  }
  return mapping.WithLocalPaths(
      storage->Admit(mapping.input_ids(), limit, [&]() -> absl::StatusOr<bool> {
        RETURN_IF_ERROR(queue_with_advice(
            uploads ? "Nothing was found there on your machine either."
                    : kUploadAdvice));
        return !submission.validate_only;
      }));
}

absl::Status StorageApi::DeleteJob(const Caller& caller,
                                   const std::string& id) {
  const JobApi api(coordinator_);
  ASSIGN_OR_RETURN(const v1::Job job, api.GetJob(id));
  RETURN_IF_ERROR(api.ChangeJob(caller, {event::Verb::kDelete, id}).status());
  if (job.in_storage()) {
    const std::string& output_dir = job.spec().output_dir();
    const absl::StatusOr<UserStorage*> storage =
        OpenArea(StorageAreaOf(output_dir));
    RETURN_IF_ERROR(
        WithContext(fmt::format("The job is deleted, but {} stays", output_dir),
                    storage.ok() ? (*storage)->ReleaseOutput(output_dir)
                                 : storage.status()));
  }
  const MutexLock lock(mutex_);
  has_deletions_ = true;
  deleted_.notify_all();
  return absl::OkStatus();
}

// The lock is taken for a few jobs at a time.
absl::StatusOr<std::set<std::string>> StorageApi::FoldersThatJobsName() {
  constexpr size_t kJobsAtOnce = 200;
  std::set<std::string> folders;
  for (int64_t after = 0;;) {
    std::vector<v1::JobSpec> specs;
    RETURN_IF_ERROR(coordinator_.Transact([&](Coordinator::Transaction& held) {
      const auto& jobs = held.cluster().jobs().by_age();
      for (auto job = jobs.upper_bound(after);
           job != jobs.end() && specs.size() < kJobsAtOnce;
           after = (job++)->first)
        specs.push_back(job->second->stored.spec());
      return absl::OkStatus();
    }));
    if (specs.empty()) break;
    for (const v1::JobSpec& spec : specs) {
      for (const SpecPath& named : PathsIn(spec))
        folders.insert(StoredFolderOf(named.path));
    }
  }
  folders.erase("");
  return folders;
}

void StorageApi::RemoveUnneededUntilStopped(const std::stop_token& stop) {
  const auto warn = [&](const absl::Status& status) {
    if (!status.ok() && coordinator_.CheckReady().ok())
      LogWarning("Cannot clear up the storage. {}", MessageOf(status));
  };
  for (const std::string& name :
       ListFolder(ledgers_).value_or(std::vector<std::string>())) {
    const auto area = UserStorage::AreaOfLedger(JoinPath(ledgers_, name));
    warn(area.ok() ? OpenArea(*area).status() : area.status());
  }
  while (!stop.stop_requested()) {
    std::vector<UserStorage*> storages;
    {
      const MutexLock lock(mutex_);
      has_deletions_ = false;
      for (const auto& [area, storage] : areas_)
        storages.push_back(storage.get());
    }
    std::chrono::seconds pause = std::chrono::minutes(10);
    for (UserStorage* storage : storages) {
      const absl::StatusOr<bool> looked = storage->RemoveUnneeded();
      warn(looked.status());
      if (!looked.value_or(true)) pause = std::chrono::seconds(1);
    }
    const MutexLock lock(mutex_);
    deleted_.wait_for(mutex_, stop, pause, [this] {
      mutex_.AssumeHeld();
      return has_deletions_;
    });
  }
}

}  // namespace lockstep
