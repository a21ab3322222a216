#include "data/records/record_reader.h"

#include "base/file.h"
#include "data/chat/python_string.h"

namespace lockstep {
namespace {

// In lower case, and looking past a compression suffix.
std::string ExtensionOf(const std::string& path) {
  std::string name = ChangeCase(FileName(path), LetterCase::kLower);
  for (const std::string_view suffix : {".gz", ".zst", ".zstd"}) {
    if (name.ends_with(suffix)) name.resize(name.size() - suffix.size());
  }
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(dot);
}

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
  const std::string extension = ExtensionOf(path);
  return extension == ".jsonl" || extension == ".ndjson" ||
         extension == ".json";
}

absl::Status CheckIsProse(const std::string& path, std::string_view start) {
  const std::string extension = ExtensionOf(path);
  if (LooksLikeRecords(start)) {
    return InvalidArgument(
        "{} holds JSON but is not named .jsonl or .json. Rename it or set the "
        "source's `format`; `format: text` trains on the raw JSON.",
        path);
  }
  if (extension == ".csv" || extension == ".tsv") {
    return InvalidArgument(
        "{} is a table. Convert it to JSONL, for example with `mlr --i{} "
        "--ojsonl cat`, or set `format: text` to train on the raw rows.",
        path, extension.substr(1));
  }
  if (extension == ".parquet" || extension == ".arrow") {
    return InvalidArgument(
        "{} is a binary table. Convert it to JSONL, for example with the "
        "datasets library's to_json.",
        path);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<RecordReader> RecordReader::Open(const std::string& path,
                                                const RecordOptions& options) {
  const absl::StatusOr<RecordFormat> format = ImpliedFormat(options);
  RETURN_IF_ERROR(WithContext(path, format.status()));
  const bool is_json = IsJson(path, *format, options.fields);
  const bool guessed = !is_json && *format == RecordFormat::kAuto;
  // The JSON parser finds bad bytes too, and blames only their own record.
  ASSIGN_OR_RETURN(TextStream stream,
                   TextStream::Open(path, options.pipes,
                                    is_json && options.skips_bad_records
                                        ? TextDecoder::BadBytes::kKept
                                        : TextDecoder::BadBytes::kRefused));
  absl::StatusOr<std::string> start = stream.Read();
  if (start.value_or("").starts_with(
          "version https://git-lfs.github.com/spec/")) {
    return InvalidArgument(
        "{} is a Git LFS pointer, not the data. Fetch the real file with `git "
        "lfs pull`.",
        path);
  }
  if (guessed) RETURN_IF_ERROR(CheckIsProse(path, start.value_or("")));
  RETURN_IF_ERROR(start.status());
  RecordReader reader(std::move(stream), *std::move(start));
  if (is_json) reader.splitter_.emplace(path, options.skips_bad_records);
  return reader;
}

absl::StatusOr<std::optional<RawRecord>> RecordReader::Next() {
  RETURN_IF_ERROR(status_);
  auto record = is_plain_text() ? NextPiece() : NextJson();
  status_ = record.status();
  return record;
}

absl::StatusOr<std::optional<RawRecord>> RecordReader::NextPiece() {
  std::string piece = std::exchange(buffer_, {});
  // Stops at the chunk boundary nearest to the size wanted.
  while (piece.size() + ByteStream::kChunkBytes / 2 < kPieceBytes) {
    ASSIGN_OR_RETURN(const std::string more, stream_.Read());
    if (more.empty()) break;
    piece += more;
  }
  if (piece.empty()) return std::nullopt;
  return RawRecord{.bytes = std::move(piece),
                   .line = std::exchange(piece_line_, stream_.line()),
                   .is_plain_text = true};
}

absl::StatusOr<std::optional<RawRecord>> RecordReader::NextJson() {
  while (!buffer_.empty()) {
    std::string_view rest = std::string_view(buffer_).substr(used_);
    ASSIGN_OR_RETURN(std::optional<RawRecord> record, splitter_->Split(rest));
    used_ = buffer_.size() - rest.size();
    if (record) return record;
    if (!rest.empty()) continue;
    ASSIGN_OR_RETURN(buffer_, stream_.Read());
    used_ = 0;
  }
  return splitter_->Finish();
}

}  // namespace lockstep
