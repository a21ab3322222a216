#include "server/coordinator/store.h"

#include <sys/stat.h>

#include <cerrno>

#include "base/durable_file.h"
#include "base/file_lock.h"
#include "base/secrets.h"

namespace lockstep {
namespace {

constexpr int kSchemaVersion = 2;

struct Table {
  int since_version;
  const char* definition;
};

// Blobs are messages of proto/lockstep; see Store::Batch.
constexpr std::array kSchema = {
    Table{1, "jobs (id TEXT PRIMARY KEY, record BLOB NOT NULL)"},
    // Apart, because it is large and seldom changes.
    Table{1, "inputs (job TEXT PRIMARY KEY, resolved BLOB NOT NULL)"},
    Table{1, "nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL)"},
    Table{1,
          "history (job TEXT, series INTEGER, cursor INTEGER, entry BLOB NOT "
          "NULL, PRIMARY KEY (job, series, cursor)) WITHOUT ROWID"},
    Table{2, "users (name TEXT PRIMARY KEY, record BLOB NOT NULL)"},
    Table{2, "changes (cursor INTEGER PRIMARY KEY, entry BLOB NOT NULL)"}};

using Blob = Database::Blob;
using Row = Database::Row;

absl::Status ParseRow(std::string_view bytes, const std::string& path,
                      google::protobuf::Message& message) {
  if (message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())))
    return absl::OkStatus();
  return DataLoss(
      "{} holds a damaged record. Restore it, or choose another --state-dir.",
      path);
}

// The state holds every job's settings and logs. A folder that was already
// there may have other uses, so it keeps its mode.
absl::StatusOr<UniqueFd> LockPrivateState(const std::string& folder,
                                          const std::string& database) {
  const bool is_new = !PathExists(folder);
  RETURN_IF_ERROR(CreateFolders(folder));
  if (is_new && chmod(folder.c_str(), 0700) != 0 && errno != EPERM)
    return SystemError("make private", folder);
  ASSIGN_OR_RETURN(UniqueFd lock, LockFolder(folder, "coordinator"));
  // SQLite gives the files that it adds the mode of the database.
  if (!PathExists(database)) RETURN_IF_ERROR(WriteNewFile(database, "", 0600));
  for (const std::string& path :
       {database, database + "-wal", database + "-shm",
        JoinPath(folder, kLockFileName)}) {
    // EPERM: the file is another user's, or its file system has no modes.
    if (chmod(path.c_str(), 0600) != 0 && errno != ENOENT && errno != EPERM)
      return SystemError("make private", path);
  }
  return lock;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const std::string& folder) {
  std::unique_ptr<Store> store(new Store);
  store->path_ = ":memory:";
  if (!folder.empty()) {
    store->path_ = JoinPath(AbsolutePath(folder), "lockstep.db");
    ASSIGN_OR_RETURN(store->lock_, LockPrivateState(folder, store->path_));
  }
  ASSIGN_OR_RETURN(Database writer, Database::Open(store->path_));
  store->reader_ = store->writer_ =
      std::make_shared<Connection>(std::move(writer));
  RETURN_IF_ERROR(store->PrepareSchema());
  if (folder.empty()) return store;
  RETURN_IF_ERROR(SyncFolder(folder));
  store->file_ids_ = store->FindFiles();
  ASSIGN_OR_RETURN(Database reader, Database::Open(store->path_));
  store->reader_ = std::make_shared<Connection>(std::move(reader));
  return store;
}

absl::Status Store::PrepareSchema() {
  const MutexLock lock(writer_->mutex);
  Database& database = writer_->database;
  int64_t version = 0;
  RETURN_IF_ERROR(database.Run("PRAGMA user_version", {}, [&](const Row& row) {
    version = row.Number(0);
    return absl::OkStatus();
  }));
  if (version > kSchemaVersion) {
    return FailedPrecondition(
        "{} has schema version {}, but this release reads up to {}. Upgrade "
        "Lockstep.",
        path_, version, kSchemaVersion);
  }
  for (const char* setting :
       {"PRAGMA journal_mode = WAL", "PRAGMA synchronous = FULL",
        "PRAGMA journal_size_limit = 16777216"})
    RETURN_IF_ERROR(database.Run(setting));
  if (version == kSchemaVersion) return absl::OkStatus();
  RETURN_IF_ERROR(database.Run("BEGIN IMMEDIATE"));
  for (const Table& table : kSchema) {
    if (table.since_version > version)
      RETURN_IF_ERROR(
          database.Run(fmt::format("CREATE TABLE {}", table.definition)));
  }
  RETURN_IF_ERROR(
      database.Run(fmt::format("PRAGMA user_version = {}", kSchemaVersion)));
  return database.Run("COMMIT");
}

absl::StatusOr<Store::Contents> Store::Load() {
  const MutexLock lock(writer_->mutex);
  Contents contents;
  RETURN_IF_ERROR(writer_->database.Run(
      "SELECT record FROM users", {}, [&](const Row& row) {
        return ParseRow(row.Bytes(0), path_,
                        contents.state.users.emplace_back());
      }));
  RETURN_IF_ERROR(writer_->database.Run(
      "SELECT record FROM nodes", {}, [&](const Row& row) {
        return ParseRow(row.Bytes(0), path_,
                        contents.state.nodes.emplace_back());
      }));
  RETURN_IF_ERROR(writer_->database.Run(
      "SELECT record, resolved, "
      "(SELECT max(cursor) FROM history h WHERE h.job = id AND series = 0), "
      "(SELECT max(cursor) FROM history h WHERE h.job = id AND series = 1) "
      "FROM jobs JOIN inputs ON inputs.job = id",
      {}, [&](const Row& row) {
        auto& [stored, resolved] = contents.state.jobs.emplace_back();
        RETURN_IF_ERROR(ParseRow(row.Bytes(0), path_, stored));
        contents.cursors[stored.job().id()] = {row.Number(2), row.Number(3)};
        return ParseRow(row.Bytes(1), path_, resolved);
      }));
  return contents;
}

absl::Status Store::Commit(const Batch& batch) {
  if (batch.empty()) return absl::OkStatus();
  const MutexLock lock(writer_->mutex);
  RETURN_IF_ERROR(writer_->database.Run("BEGIN IMMEDIATE"));
  RETURN_IF_ERROR(Write(batch, writer_->database));
  RETURN_IF_ERROR(writer_->database.Run("COMMIT"));
  // SQLite goes on writing to files that have been removed.
  if (!lock_.valid() || FindFiles() == file_ids_) return absl::OkStatus();
  return FailedPrecondition(
      "{} was removed or replaced, so jobs can no longer be kept. Restore the "
      "state folder, and start the coordinator again.",
      path_);
}

std::vector<FileId> Store::FindFiles() const {
  std::vector<FileId> ids;
  for (const char* suffix : {"", "-wal"})
    ids.push_back(FileStamp::Of(path_ + suffix).value_or(FileStamp()).id);
  return ids;
}

absl::Status Store::Write(const Batch& batch, Database& database) {
  for (const auto& [name, record] : batch.users)
    RETURN_IF_ERROR(
        database.Run("REPLACE INTO users VALUES (?, ?)", {name, Blob{record}}));
  for (const std::string& change : batch.changes)
    RETURN_IF_ERROR(
        database.Run("INSERT INTO changes (entry) VALUES (?)", {Blob{change}}));
  for (const auto& [id, resolved] : batch.new_inputs) {
    RETURN_IF_ERROR(database.Run("REPLACE INTO inputs VALUES (?, ?)",
                                 {id, Blob{resolved}}));
  }
  for (const auto& [id, series, cursor, message] : batch.entries) {
    RETURN_IF_ERROR(database.Run("REPLACE INTO history VALUES (?, ?, ?, ?)",
                                 {id, int64_t{series}, cursor, Blob{message}}));
    if (cursor <= kSeriesLimit[series]) continue;
    RETURN_IF_ERROR(database.Run(
        "DELETE FROM history WHERE job = ? AND series = ? AND cursor <= ?",
        {id, int64_t{series}, cursor - kSeriesLimit[series]}));
  }
  for (const auto& [id, record] : batch.jobs) {
    if (record) {
      RETURN_IF_ERROR(
          database.Run("REPLACE INTO jobs VALUES (?, ?)", {id, Blob{*record}}));
      continue;
    }
    for (const char* removal :
         {"DELETE FROM jobs WHERE id = ?", "DELETE FROM inputs WHERE job = ?",
          "DELETE FROM history WHERE job = ?"})
      RETURN_IF_ERROR(database.Run(removal, {id}));
  }
  for (const auto& [name, record] : batch.nodes) {
    RETURN_IF_ERROR(
        record ? database.Run("REPLACE INTO nodes VALUES (?, ?)",
                              {name, Blob{*record}})
               : database.Run("DELETE FROM nodes WHERE name = ?", {name}));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Store::Read(const std::string& job_id,
                                                     Series series,
                                                     int64_t& cursor) {
  const MutexLock lock(reader_->mutex);
  std::vector<std::string> messages;
  RETURN_IF_ERROR(reader_->database.Run(
      "SELECT cursor, entry FROM history WHERE job = ? AND series = ? AND "
      "cursor > ? ORDER BY cursor LIMIT 64",
      {job_id, int64_t{series}, cursor}, [&](const Row& row) {
        cursor = row.Number(0);
        messages.emplace_back(row.Bytes(1));
        return absl::OkStatus();
      }));
  return messages;
}

absl::StatusOr<v1::ListChangesResponse> Store::ReadChanges(int64_t cursor) {
  const MutexLock lock(reader_->mutex);
  v1::ListChangesResponse page;
  RETURN_IF_ERROR(reader_->database.Run(
      "SELECT cursor, entry FROM changes WHERE cursor > ? ORDER BY cursor "
      "LIMIT 1000",
      {cursor}, [&](const Row& row) {
        v1::Change& change = *page.add_changes();
        RETURN_IF_ERROR(ParseRow(row.Bytes(1), path_, change));
        change.set_cursor(row.Number(0));
        return absl::OkStatus();
      }));
  return page;
}

}  // namespace lockstep
