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
  // `path` only names the file in errors. With `skips_damage`, a broken record
  // is given with its damage, and the next is looked for at the start of a
  // line. In an array, where that is not safe, it is still an error.
  JsonSplitter(std::string path, bool skips_damage)
      : path_(std::move(path)), skips_damage_(skips_damage) {}

  // Uses some of `text`, at most up to the end of a record. `text` ends on a
  // character boundary.
  absl::StatusOr<std::optional<RawRecord>> Split(std::string_view& text);

  // Call it at the end of the file. Gives a last record only if it is damaged.
  absl::StatusOr<std::optional<RawRecord>> Finish();

 private:
  // These advance `text`, and on an error leave it at the fault.
  absl::Status SkipToRecord(std::string_view& text);
  absl::Status ScanRecord(std::string_view& text);
  absl::Status ScanByte(char byte);
  void SkipDamage(std::string_view& text);
  size_t SkipStringBody(std::string_view text);

  absl::Status Unclosed(std::string_view sign) const;
  absl::StatusOr<std::optional<RawRecord>> GiveUpRecord(absl::Status damage);

  std::string path_;
  bool skips_damage_;
  RawRecord record_;
  int64_t line_ = 1;
  size_t gap_bytes_ = 0;  // Since the last record.
  int depth_ = 0;         // Within the record.
  bool in_array_ = false;
  bool in_string_ = false;
  bool escaped_ = false;
  bool expects_value_ = false;
  bool is_array_file_ = false;  // An array opened before the first record.
  bool seen_record_ = false;
  bool in_damage_ = false;
  bool at_line_start_ = true;
};

}  // namespace lockstep
