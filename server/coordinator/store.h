#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/file_stamp.h"
#include "server/coordinator/cluster.h"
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
      return jobs.empty() && nodes.empty() && entries.empty();
    }

    std::map<std::string, std::string> new_inputs;            // ResolvedJob
    std::map<std::string, std::optional<std::string>> jobs;   // StoredJob
    std::map<std::string, std::optional<std::string>> nodes;  // StoredNode
    std::vector<Entry> entries;
  };

  struct Contents {
    Cluster::StoredState state;
    std::map<std::string, Cursors> cursors;
  };

  // Locks `folder`, and makes the database if there is none. With "" it is in
  // memory. A database of a newer version is refused, and left as it is.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const std::string& folder);

  absl::StatusOr<Contents> Load();

  // All or nothing, and synced. After an error, commit no more.
  absl::Status Commit(const Batch& batch);

  // Some of the messages after `cursor`, which is moved past them.
  absl::StatusOr<std::vector<std::string>> Read(const std::string& job_id,
                                                Series series, int64_t& cursor);

 private:
  struct Connection {
    explicit Connection(Database opened) : database(std::move(opened)) {}

    std::mutex mutex;
    Database database;
  };

  Store() = default;

  absl::Status PrepareSchema();
  absl::Status Write(const Batch& batch);
  // The database and its write-ahead log.
  std::vector<FileId> FindFiles() const;

  std::string path_;
  UniqueFd lock_;
  std::vector<FileId> file_ids_;
  std::shared_ptr<Connection> writer_;
  std::shared_ptr<Connection> reader_;
};

}  // namespace lockstep
