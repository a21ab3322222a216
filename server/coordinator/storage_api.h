#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "server/coordinator/job_admission.h"
#include "server/uploads/user_storage.h"

namespace lockstep {

// The calls that put files in the coordinator's storage, or make jobs that keep
// them there. A thread removes what no job needs.
// Ownership: borrows the coordinator, which must be closed before this ends,
// and the admission.
// Threading: any thread may call any method.
class StorageApi {
 public:
  StorageApi(Coordinator& coordinator, JobAdmission& admission, Policy policy,
             const std::string& state_dir);

  // As lockstep.v1.JobService describes them.
  absl::StatusOr<v1::CreateFolderResponse> CreateFolder(
      const Caller& caller, const v1::CreateFolderRequest& request);
  absl::Status UploadFiles(const Caller& caller,
                           const std::function<bool(v1::FilePiece&)>& read);
  absl::StatusOr<v1::Job> CreateJob(const Caller& caller,
                                    v1::CreateJobRequest request);
  absl::StatusOr<v1::Sweep> CreateSweep(const Caller& caller,
                                        v1::CreateSweepRequest request,
                                        const std::function<bool()>& abandoned);
  absl::Status DeleteJob(const Caller& caller, const std::string& id);

  // It lives as long as this does.
  absl::StatusOr<UserStorage*> StorageOf(const std::string& user);

 private:
  // What a request for one job and one for a sweep have in common.
  struct Submission {
    std::vector<v1::JobSpec*> specs;
    const v1::Uploads* uploads = nullptr;
    std::string after;
    std::string first_request_id;
    bool validate_only = false;
  };

  absl::Status Submit(const Caller& caller, const Submission& submission,
                      const std::function<absl::Status()>& queue);
  UserStorage::Limit LimitOf(const Caller& caller) const;
  absl::StatusOr<UserStorage*> OpenArea(const std::string& area);
  absl::StatusOr<std::set<std::string>> FoldersThatJobsName();
  void RemoveUnneededUntilStopped(const std::stop_token& stop);

  Coordinator& coordinator_;
  JobAdmission& admission_;
  const Policy policy_;
  const std::string ledgers_;
  Mutex mutex_;
  std::map<std::string, std::unique_ptr<UserStorage>> areas_
      ABSL_GUARDED_BY(mutex_);
  bool has_deletions_ ABSL_GUARDED_BY(mutex_) = false;
  std::condition_variable_any deleted_;
  std::jthread remover_;
};

}  // namespace lockstep
