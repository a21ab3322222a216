// Reading a table with Apache Arrow, in bounded memory.
#pragma once

#include <arrow/record_batch.h>

#include <span>
#include <string>
#include <vector>

#include "base/file.h"

namespace lockstep {

// As many as Excel has.
inline constexpr int kMaxColumns = 16384;

// Gets a table's rows in order. Rows are numbered as a spreadsheet would: from
// 1, and a CSV file's header is one of them.
class RowSink {
 public:
  virtual ~RowSink() = default;
  // `progress` is the share of the file that has been read.
  virtual absl::Status Row(int64_t number, const arrow::RecordBatch& batch,
                           int64_t index, double progress) = 0;
  virtual absl::Status CsvRow(int64_t number,
                              std::span<const std::string> headers,
                              std::span<const std::string_view> cells,
                              double progress) = 0;
  virtual absl::Status BadRow(int64_t number, const std::string& problem) = 0;
};

// pandas and spreadsheets write a missing value so.
inline bool IsBlankCell(std::string_view cell) {
  return cell.find_first_not_of(" \t") == std::string_view::npos;
}

// `path` only names the file in errors.
absl::Status ReadParquet(UniqueFd file, const std::string& path, RowSink& sink);
absl::Status ReadArrow(UniqueFd file, const std::string& path, RowSink& sink);
// For the `separators` and `mapped_paths`, see FindCsvHeader.
absl::Status ReadCsv(UniqueFd file, const std::string& path,
                     std::string_view separators,
                     const std::vector<std::string>& mapped_paths,
                     RowSink& sink);

// Errors that the readers share.
inline absl::Status CheckColumnCount(const std::string& path, int columns) {
  if (columns <= kMaxColumns) return absl::OkStatus();
  return InvalidArgument(
      "{} has {} columns, which is over the limit of {}. Keep only those that "
      "you train on.",
      path, columns, kMaxColumns);
}

inline absl::Status DamagedTable(const std::string& path, int64_t rows_read,
                                 const arrow::Status& cause) {
  return DataLoss(
      "{} is damaged{}, or is not what its name says: {}. Download or write it "
      "again.",
      path, rows_read == 0 ? "" : fmt::format(" after row {}", rows_read),
      cause.message());
}

}  // namespace lockstep
