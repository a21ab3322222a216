#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "base/allowed_paths.h"
#include "base/mutex.h"
#include "lockstep/internal/uploads.pb.h"
#include "proto/transfer.h"
#include "store/blob_store.h"

namespace lockstep {

// The inputs/ID or outputs/ID that `path` is at or under, in full, or "". Files
// are kept and removed by these.
std::string StoredFolderOf(const std::string& path);

// One user's storage area (base/storage_area.h), and the ledger of what this
// coordinator has put there.
// Threading: any thread may call any method. They can wait long for a bucket.
class UserStorage {
 public:
  // The StoredFolderOf each path that any job names.
  using Needed = std::function<absl::StatusOr<std::set<std::string>>()>;
  // In bytes.
  using Limit = std::optional<int64_t>;

  // `ledger_folder` is on this machine, and need not exist.
  static absl::StatusOr<std::unique_ptr<UserStorage>> Open(
      const std::string& area, const std::string& ledger_folder, Needed needed);
  // The area of the ledger there.
  static absl::StatusOr<std::string> AreaOfLedger(
      const std::string& ledger_folder);

  const std::string& area() const { return area_; }
  std::string InputPath(const std::string& id) const;
  // `output_dir` is a path of the user's own machine.
  std::string OutputPath(const std::string& output_dir) const;
  // A local path where nothing is. What a crash leaves there is removed.
  absl::StatusOr<std::string> NewScratchPath() const;

  // As lockstep.v1.JobService describes them. `read` is false after the last.
  absl::StatusOr<v1::CreateFolderResponse> CreateFolder(const FileList& files,
                                                        Limit limit);
  absl::Status Receive(const std::function<bool(v1::FilePiece&)>& read);

  // Calls `queue` while these inputs are whole and nothing is being removed.
  // If that gives true, only jobs keep them from then on.
  absl::Status Admit(const std::set<std::string>& input_ids, Limit limit,
                     const std::function<absl::StatusOr<bool>()>& queue);
  // A deleted job's output goes once no other job needs it.
  absl::Status ReleaseOutput(const std::string& output_dir);
  // Removes what no job needs. False if it was too busy to look.
  absl::StatusOr<bool> RemoveUnneeded();

 private:
  // A file that CreateFolder asked for.
  struct Arrival;
  struct Wanted {
    int64_t size = 0;
    std::string key;
    std::weak_ptr<Arrival> arrival;  // While some call sends it.
  };

  UserStorage() = default;

  AllowedPaths OwnPaths() const;
  std::string PartialPath(const std::string& sha256) const;
  internal::StorageLedger CopyOfLedger() const;
  absl::Status ChangeLedger(
      const std::function<void(internal::StorageLedger&)>& change);

  // These need `work_`.
  absl::Status WriteMarker();
  absl::Status MakeRoom(int64_t bytes, Limit limit);
  absl::Status Reserve(const std::string& id,
                       const internal::StorageLedger::Folder& folder,
                       Limit limit);
  absl::StatusOr<v1::CreateFolderResponse> Fill(
      const std::string& id, const internal::StorageLedger::Folder& folder);
  absl::Status CheckDiskSpace(const v1::CreateFolderResponse& response);
  absl::Status RemoveHeldUntil(absl::Time time);
  absl::Status RemovePartialFiles();

  absl::StatusOr<std::shared_ptr<Arrival>> Expect(const std::string& sha256);
  absl::Status Take(v1::FilePiece& piece, Arrival& arrival);
  absl::Status PutInPlace(const std::string& local, const std::string& key);

  std::string area_;
  std::string ledger_folder_;
  std::string scratch_;  // In a local area, so that a file is moved into place.
  Needed needed_;
  std::unique_ptr<BlobStore> store_;
  std::mutex work_;  // Held over calls to the store, and taken first.
  mutable Mutex mutex_;
  internal::StorageLedger ledger_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Wanted> wanted_ ABSL_GUARDED_BY(mutex_);  // By SHA-256.
};

}  // namespace lockstep
