#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/status.h"
#include "data/records/record_options.h"

namespace lockstep {

inline constexpr int64_t kMaxRecordBytes = 64 << 20;

// Cuts JSON text, as it arrives, into its records: the objects at the top level
// or in a top-level array, however they are spread over lines. It follows only
// strings and brackets, so that the costly parsing can go to other threads.
class JsonSplitter {
 public:
  // `path` only names the file in errors.
  explicit JsonSplitter(std::string path) : path_(std::move(path)) {}

  // Uses `text` up to the end of a record, or all of it if none ends there.
  // `text` ends on a character boundary.
  absl::StatusOr<std::optional<RawRecord>> Split(std::string_view& text);

  // Whether the file may end here.
  absl::Status Finish() const;

 private:
  // Each gives how many bytes of `text` it used.
  absl::StatusOr<size_t> SkipToRecord(std::string_view text);
  absl::StatusOr<size_t> ScanRecord(std::string_view text);
  size_t SkipStringBody(std::string_view text, size_t at);

  absl::Status Unclosed(std::string_view sign) const;

  std::string path_;
  RawRecord record_;
  int64_t line_ = 1;
  int depth_ = 0;  // Within the record.
  bool in_array_ = false;
  bool in_string_ = false;
  bool escaped_ = false;
  bool expects_value_ = false;
};

}  // namespace lockstep
