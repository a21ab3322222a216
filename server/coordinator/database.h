#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "base/status.h"

struct sqlite3;
struct sqlite3_stmt;

namespace lockstep {

// A connection to SQLite. Values are always bound, never spelled into SQL.
// Threading: one thread at a time.
class Database {
 public:
  struct Blob {
    std::string_view bytes;
  };
  using Value = std::variant<int64_t, std::string_view, Blob>;

  // Valid during the call that it is handed to.
  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    int64_t Number(int column) const;
    std::string_view Bytes(int column) const;

   private:
    sqlite3_stmt* statement_;
  };
  using OnRow = std::function<absl::Status(const Row&)>;

  // ":memory:" is a database that ends with the process.
  static absl::StatusOr<Database> Open(const std::string& path);

  // One statement, which is compiled only once.
  absl::Status Run(const std::string& sql,
                   std::initializer_list<Value> values = {},
                   const OnRow& on_row = {});

 private:
  using Statement = std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)>;

  Database(std::string path, sqlite3* connection);

  absl::Status LastError() const;

  std::string path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> connection_;
  std::map<std::string, Statement> statements_;
};

}  // namespace lockstep
