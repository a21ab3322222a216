#include "data/records/record_reader.h"

#include <unistd.h>

#include "base/file.h"
#include "data/jinja/python_string.h"

namespace lockstep {
namespace {

// Whether `text` opens with {"key": or [{"key":, as no prose does.
bool LooksLikeRecords(std::string_view text) {
  const auto accept = [&](char symbol) {
    text = StripLeft(text);
    if (!text.starts_with(symbol)) return false;
    text.remove_prefix(1);
    return true;
  };
  accept('[');
  if (!accept('{') || !accept('"')) return false;
  text.remove_prefix(std::min(text.size(), text.find_first_of("\"\n")));
  return accept('"') && accept(':');
}

bool IsJson(const std::string& path, RecordFormat format,
            const FieldMap& fields) {
  if (format != RecordFormat::kAuto || fields.system)
    return format != RecordFormat::kText;
  return IsJsonName(path);
}

absl::Status CheckIsProse(const std::string& path, std::string_view start) {
  if (LooksLikeRecords(start)) {
    return InvalidArgument(
        "{} holds JSON but is not named .jsonl or .json. Rename it or set the "
        "source's `format`; `format: text` trains on the raw JSON.",
        path);
  }
  return absl::OkStatus();
}

absl::Status RefuseLfsPointer(const UniqueFd& file, const std::string& path) {
  constexpr std::string_view kStart =
      "version https://git-lfs.github.com/spec/";
  std::string start(kStart.size(), ' ');
  if (pread(file.get(), start.data(), start.size(), 0) < 0 || start != kStart)
    return absl::OkStatus();
  return InvalidArgument(
      "{} is a Git LFS pointer, not the data. Fetch the real file with `git "
      "lfs pull`.",
      path);
}

absl::Status RefuseWorkbook(const std::string& path) {
  const std::string extension = ExtensionOf(path);
  if (!extension.starts_with(".xls") && extension != ".ods" &&
      extension != ".numbers")
    return absl::OkStatus();
  return InvalidArgument(
      "{} is a spreadsheet's own file. Save its sheet as CSV in UTF-8, and "
      "name that.",
      path);
}

}  // namespace

absl::StatusOr<RecordReader> RecordReader::Open(const std::string& path,
                                                const RecordOptions& options) {
  // A pair's fields are matched to its shape record by record.
  const absl::StatusOr<RecordFormat> format =
      options.holds_pairs ? RecordFormat::kPromptCompletion
                          : ImpliedFormat(options);
  RETURN_IF_ERROR(WithContext(path, format.status()));
  ASSIGN_OR_RETURN(UniqueFd file, OpenToRead(path, options.pipes));
  RETURN_IF_ERROR(RefuseLfsPointer(file, path));
  RETURN_IF_ERROR(RefuseWorkbook(path));
  RecordReader reader;
  if (IsTableName(path) && *format != RecordFormat::kText) {
    reader.table_.emplace(std::move(file), path, options);
    return reader;
  }
  const bool is_json = IsJson(path, *format, options.fields);
  const bool guessed = !is_json && *format == RecordFormat::kAuto;
  // The JSON parser finds bad bytes too, and blames only their own record.
  ASSIGN_OR_RETURN(reader.stream_,
                   TextStream::Over(std::move(file), path,
                                    is_json && options.skips_bad_records
                                        ? TextDecoder::BadBytes::kKept
                                        : TextDecoder::BadBytes::kRefused));
  absl::StatusOr<std::string> start = reader.stream_->Read();
  if (guessed) RETURN_IF_ERROR(CheckIsProse(path, start.value_or("")));
  RETURN_IF_ERROR(start.status());
  reader.buffer_ = *std::move(start);
  if (is_json) reader.splitter_.emplace(path, options.skips_bad_records);
  return reader;
}

absl::StatusOr<std::optional<RawRecord>> RecordReader::Next() {
  RETURN_IF_ERROR(status_);
  auto record = table_            ? table_->Next()
                : is_plain_text() ? NextPiece()
                                  : NextJson();
  status_ = record.status();
  return record;
}

absl::StatusOr<std::optional<RawRecord>> RecordReader::NextPiece() {
  std::string piece = std::exchange(buffer_, {});
  // Stops at the chunk boundary nearest to the size wanted.
  while (piece.size() + ByteStream::kChunkBytes / 2 < kPieceBytes) {
    ASSIGN_OR_RETURN(const std::string more, stream_->Read());
    if (more.empty()) break;
    piece += more;
  }
  if (piece.empty()) return std::nullopt;
  return RawRecord{.bytes = std::move(piece),
                   .line = std::exchange(piece_line_, stream_->line()),
                   .is_plain_text = true};
}

absl::StatusOr<std::optional<RawRecord>> RecordReader::NextJson() {
  while (!buffer_.empty()) {
    std::string_view rest = std::string_view(buffer_).substr(used_);
    ASSIGN_OR_RETURN(std::optional<RawRecord> record, splitter_->Split(rest));
    used_ = buffer_.size() - rest.size();
    if (record) return record;
    if (!rest.empty()) continue;
    ASSIGN_OR_RETURN(buffer_, stream_->Read());
    used_ = 0;
  }
  return splitter_->Finish();
}

absl::StatusOr<int64_t> CountRecordsIn(const std::string& path,
                                       const std::string& separator,
                                       int64_t most) {
  ASSIGN_OR_RETURN(RecordReader reader,
                   RecordReader::Open(path, {.skips_bad_records = true,
                                             .separator = separator}));
  if (reader.is_plain_text()) return 1;
  int64_t count = 0;
  for (; count < most; ++count) {
    ASSIGN_OR_RETURN(const std::optional<RawRecord> record, reader.Next());
    if (!record) break;
  }
  return count;
}

}  // namespace lockstep
