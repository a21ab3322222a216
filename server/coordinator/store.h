#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/file_stamp.h"
#include "base/mutex.h"
#include "lockstep/v1/job_service.pb.h"
#include "server/cluster/cluster.h"
#include "server/coordinator/database.h"

namespace lockstep {

// A job's two histories. The numbers are stored.
enum Series { kEvents = 0, kLogLines = 1 };
// How many of each are kept.
inline constexpr std::array<int64_t, 2> kSeriesLimit = {10'000, 2'000};

// The coordinator's state on disk, in SQLite.
// Threading: any thread may call any method, and reading a file's history does
// not wait for a commit.
class Store {
 public:
  using Cursors = std::array<int64_t, 2>;  // The last of each series.

  // Messages are serialized, and an absent one is removed.
  struct Batch {
    struct Entry {
      std::string job_id;
      Series series;
      int64_t cursor;
      std::string message;
    };

    bool empty() const {
      return jobs.empty() && nodes.empty() && users.empty() &&
             entries.empty() && changes.empty();
    }

    std::map<std::string, std::string> new_inputs;            // ResolvedJob
    std::map<std::string, std::optional<std::string>> jobs;   // StoredJob
    std::map<std::string, std::optional<std::string>> nodes;  // StoredNode
    std::map<std::string, std::string> users;                 // StoredUser
    std::vector<Entry> entries;
    std::vector<std::string> changes;  // Change, without its cursor.
  };

  struct Contents {
    StoredCluster state;
    std::map<std::string, Cursors> cursors;
  };

  // Locks `folder`, and makes the database if there is none. With "" it is in
  // memory. An older database is migrated. A newer one is refused, and left as
  // it is.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const std::string& folder);

  absl::StatusOr<Contents> Load();

  // All or nothing, and synced. After an error, commit no more.
  absl::Status Commit(const Batch& batch);

  // Some of the messages after `cursor`, which is moved past them.
  absl::StatusOr<std::vector<std::string>> Read(const std::string& job_id,
                                                Series series, int64_t& cursor);

  // Up to 1,000 of those after `cursor`.
  absl::StatusOr<v1::ListChangesResponse> ReadChanges(int64_t cursor);

 private:
  struct Connection {
    explicit Connection(Database opened) : database(std::move(opened)) {}

    Mutex mutex;
    Database database ABSL_GUARDED_BY(mutex);
  };

  Store() = default;

  absl::Status PrepareSchema();
  static absl::Status Write(const Batch& batch, Database& database);
  // The database and its write-ahead log.
  std::vector<FileId> FindFiles() const;

  std::string path_;
  UniqueFd lock_;
  std::vector<FileId> file_ids_;
  std::shared_ptr<Connection> writer_;
  std::shared_ptr<Connection> reader_;
};

}  // namespace lockstep
