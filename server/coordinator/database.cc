#include "server/coordinator/database.h"

#include <sqlite3.h>

namespace lockstep {
namespace {

// SQLite takes a null pointer for NULL, even with a length of 0.
const char* NotNull(std::string_view bytes) {
  return bytes.empty() ? "" : bytes.data();
}

int BindValue(sqlite3_stmt* statement, int index,
              const Database::Value& value) {
  if (const auto* number = std::get_if<int64_t>(&value))
    return sqlite3_bind_int64(statement, index, *number);
  if (const auto* text = std::get_if<std::string_view>(&value)) {
    return sqlite3_bind_text64(statement, index, NotNull(*text), text->size(),
                               SQLITE_STATIC, SQLITE_UTF8);
  }
  const std::string_view bytes = std::get<Database::Blob>(value).bytes;
  return sqlite3_bind_blob64(statement, index, NotNull(bytes), bytes.size(),
                             SQLITE_STATIC);
}

}  // namespace

int64_t Database::Row::Number(int column) const {
  return sqlite3_column_int64(statement_, column);
}

std::string_view Database::Row::Bytes(int column) const {
  const void* bytes = sqlite3_column_blob(statement_, column);
  return {static_cast<const char*>(bytes),
          static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

Database::Database(std::string path, sqlite3* connection)
    : path_(std::move(path)), connection_(connection, &sqlite3_close_v2) {}

absl::StatusOr<Database> Database::Open(const std::string& path) {
  sqlite3* connection = nullptr;
  const int result =
      sqlite3_open_v2(path.c_str(), &connection,
                      SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, nullptr);
  Database database(path, connection);
  if (result != SQLITE_OK) return database.LastError();
  // Someone may be taking a backup.
  sqlite3_busy_timeout(connection, 30'000);
  return database;
}

absl::Status Database::Run(const std::string& sql,
                           std::initializer_list<Value> values,
                           const OnRow& on_row) {
  auto cached = statements_.find(sql);
  if (cached == statements_.end()) {
    sqlite3_stmt* compiled = nullptr;
    if (sqlite3_prepare_v2(connection_.get(), sql.c_str(), -1, &compiled,
                           nullptr) != SQLITE_OK)
      return LastError();
    cached = statements_.try_emplace(sql, compiled, &sqlite3_finalize).first;
  }
  const Statement running(cached->second.get(), &sqlite3_reset);
  int index = 0;
  for (const Value& value : values) {
    if (BindValue(running.get(), ++index, value) != SQLITE_OK)
      return LastError();
  }
  int result = 0;
  while ((result = sqlite3_step(running.get())) == SQLITE_ROW) {
    if (on_row) RETURN_IF_ERROR(on_row(Row(running.get())));
  }
  return result == SQLITE_DONE ? absl::OkStatus() : LastError();
}

absl::Status Database::LastError() const {
  const int code = sqlite3_errcode(connection_.get());
  const bool damaged = code == SQLITE_CORRUPT || code == SQLITE_NOTADB;
  return FailedPrecondition(
      "{}: {}. {}", path_, sqlite3_errmsg(connection_.get()),
      damaged ? "Restore it, or choose another --state-dir."
              : "Check that its disk is writable and has room.");
}

}  // namespace lockstep
