#include "output/output_record.h"

#include "base/buckets.h"
#include "base/durable_file.h"
#include "output/output_layout.h"
#include "proto/versioned_json.h"

namespace lockstep {
namespace {

constexpr int kRecordVersion = 3;

}  // namespace

absl::StatusOr<std::optional<internal::OutputRecord>> ReadOutputRecord(
    const std::string& output_dir) {
  const std::string path = JoinPath(output_dir, kOutputRecordName);
  if (!PathExists(path)) return std::nullopt;
  internal::OutputRecord record;
  RETURN_IF_ERROR(ReadVersionedJson(
      path, kRecordVersion,
      "the folder's job is unknown. Restore it, or choose another output_dir",
      record));
  if (record.format_version() == 1) record.set_has_checkpoints_without_id(true);
  return record;
}

absl::Status WriteOutputRecord(const std::string& output_dir,
                               internal::OutputRecord record) {
  record.set_format_version(kRecordVersion);
  const std::string path = JoinPath(output_dir, kOutputRecordName);
  const std::string json = ToJson(record, JsonLayout::kIndented);
  if (!IsBucketPath(path)) return WriteFileDurably(path, json);
  // The folder's lock can lapse while this request is delayed.
  return InBucket(&Buckets::WriteGuarded, path, json, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto stored, ReadOutputRecord(output_dir));
    if (!stored || stored->folder_id().empty() ||
        stored->folder_id() == record.folder_id())
      return absl::OkStatus();
    return FailedPrecondition(
        "Another job has just begun in {}. Choose another output_dir.",
        output_dir);
  });
}

std::string LastingModelPath(const std::string& model_dir) {
  const std::string real = RealPath(model_dir);
  const std::string exports = ParentFolder(real);
  const bool is_export =
      FileName(exports) == kExportsFolder &&
      PathExists(JoinPath(ParentFolder(exports), kOutputRecordName));
  return is_export ? real : model_dir;
}

bool BeganWithOtherReading(const std::string& output_dir) {
  const std::optional<internal::OutputRecord> record =
      ReadOutputRecord(output_dir).value_or(std::nullopt);
  return record && (record->reading_version() != kReadingVersion ||
                    record->reading_changed());
}

void SkipBadRecordsIfReadingChanged(v1::JobSpec& spec) {
  if (BeganWithOtherReading(spec.output_dir()))
    spec.mutable_data()->set_bad_records(v1::DataSpec::BAD_RECORDS_SKIP);
}

}  // namespace lockstep
