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

absl::StatusOr<bool> IsJson(const std::string& path, std::string_view start) {
  const std::string extension = ExtensionOf(path);
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") {
    return true;
  }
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
  return false;
}

}  // namespace

absl::StatusOr<RecordReader> RecordReader::Open(const std::string& path,
                                                const RecordOptions& options) {
  const absl::StatusOr<RecordFormat> format = ImpliedFormat(options);
  RETURN_IF_ERROR(WithContext(path, format.status()));
  ASSIGN_OR_RETURN(TextStream stream, TextStream::Open(path));
  ASSIGN_OR_RETURN(std::string start, stream.Read());
  bool is_json = *format != RecordFormat::kText;
  if (*format == RecordFormat::kAuto && !options.fields.system) {
    ASSIGN_OR_RETURN(is_json, IsJson(path, start));
  }
  RecordReader reader(std::move(stream), std::move(start));
  if (is_json) reader.splitter_.emplace(path);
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
    ASSIGN_OR_RETURN(buffer_, stream_.Read());
    used_ = 0;
  }
  RETURN_IF_ERROR(splitter_->Finish());
  return std::nullopt;
}

}  // namespace lockstep
