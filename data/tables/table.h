// Reading a table a batch of rows at a time, with Apache Arrow.
#pragma once

#include <arrow/record_batch.h>

#include <string>

#include "base/file.h"

namespace lockstep {

// Gets a table's rows in order. Rows are numbered as a spreadsheet would: from
// 1, which a CSV file's header takes.
class RowSink {
 public:
  virtual ~RowSink() = default;
  // `progress` is the share of the file that has been read.
  virtual absl::Status Row(int64_t number, const arrow::RecordBatch& batch,
                           int64_t index, double progress) = 0;
  virtual absl::Status BadRow(int64_t number, const std::string& problem) = 0;
};

// `path` only names the file in errors.
absl::Status ReadParquet(UniqueFd file, const std::string& path, RowSink& sink);
absl::Status ReadArrow(UniqueFd file, const std::string& path, RowSink& sink);
// Every cell is text. A `delimiter` of 0 is found from the header.
absl::Status ReadCsv(UniqueFd file, const std::string& path, char delimiter,
                     RowSink& sink);

}  // namespace lockstep
