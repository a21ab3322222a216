#include "data/records/json_splitter.h"

#include "base/text.h"
#include "base/units.h"
#include "data/jinja/python_string.h"
#include "data/jinja/value_parser.h"

namespace lockstep {

absl::StatusOr<std::optional<RawRecord>> JsonSplitter::Split(
    std::string_view& text) {
  if (in_damage_) SkipDamage(text);
  if (in_damage_) return std::nullopt;
  if (depth_ == 0) {
    const size_t before = text.size();
    const absl::Status skipped = SkipToRecord(text);
    gap_bytes_ = text.empty() ? gap_bytes_ + before : 0;
    if (gap_bytes_ > kMaxRecordBytes) {
      return InvalidArgument(
          "{}:{}: the blank space between records is over the limit of {}. "
          "Remove it.",
          path_, line_, FormatBytes(kMaxRecordBytes));
    }
    record_ = {.line = line_};
    if (!skipped.ok()) return GiveUpRecord(skipped);
    if (text.empty()) return std::nullopt;
    expects_value_ = seen_record_ = true;
  }
  const std::string_view start = text;
  const absl::Status scanned = ScanRecord(text);
  if (!scanned.ok()) return GiveUpRecord(scanned);
  const size_t size = start.size() - text.size();
  if (record_.bytes.size() + size > kMaxRecordBytes) {
    return GiveUpRecord(InvalidArgument(
        "{}:{}: this record is over the limit of {}. Split it into several. If "
        "it wraps the list of records, unwrap them: `jq -c '.data[]'`.",
        path_, record_.line, FormatBytes(kMaxRecordBytes)));
  }
  record_.bytes += start.substr(0, size);
  if (depth_ > 0) return std::nullopt;
  return std::move(record_);
}

absl::StatusOr<std::optional<RawRecord>> JsonSplitter::Finish() {
  if (depth_ > 0) return GiveUpRecord(Unclosed("the file ends"));
  if (!in_array_) return std::nullopt;
  return InvalidArgument(
      "{}:{}: the file ends before the array's closing ], so it may be "
      "truncated. Copy it again, or add the bracket.",
      path_, line_);
}

absl::StatusOr<std::optional<RawRecord>> JsonSplitter::GiveUpRecord(
    absl::Status damage) {
  if (!skips_damage_ || is_array_file_) return damage;
  depth_ = 0;
  in_array_ = in_string_ = escaped_ = false;
  in_damage_ = true;
  return RawRecord{.line = record_.line, .damage = std::move(damage)};
}

// The rest of the line and the indented lines after it belong to the damage.
void JsonSplitter::SkipDamage(std::string_view& text) {
  for (; !text.empty(); text.remove_prefix(1)) {
    const char byte = text.front();
    if (at_line_start_ &&
        std::string_view(" \t\n}]").find(byte) == std::string_view::npos) {
      in_damage_ = false;
      return;
    }
    at_line_start_ = byte == '\n';
    if (at_line_start_) ++line_;
  }
}

absl::Status JsonSplitter::SkipToRecord(std::string_view& text) {
  while (!text.empty() && text.front() != '{') {
    const TakenCharacter next = TakeCharacter(text);
    at_line_start_ = next.code == '\n';
    // Joining files with `cat` leaves their byte-order marks between records.
    const bool is_filler =
        IsSpace(next.code) || next.code == ',' || next.code == 0xFEFF;
    if (next.code == '\n') {
      ++line_;
    } else if (next.bytes == (in_array_ ? "]" : "[")) {
      in_array_ = !in_array_;
      is_array_file_ = is_array_file_ || !seen_record_;
    } else if (next.code == '`' || next.code == '/' || next.code == '#') {
      return InvalidArgument(
          "{}:{}: found a {} where a record should start. JSON has none: "
          "remove the line.",
          path_, line_, next.code == '`' ? "Markdown fence" : "comment");
    } else if (!is_filler) {
      return InvalidArgument(
          "{}:{}: found '{}' where a record should start. Write each record "
          "as a JSON object such as {{\"text\": \"...\"}}, or set `format: "
          "text` to read the file as plain text.",
          path_, line_, OneLine(next.bytes));
    }
  }
  return absl::OkStatus();
}

// Stops at a closing quote, a line break or the end of `text`.
size_t JsonSplitter::SkipStringBody(std::string_view text) {
  size_t at = 0;
  bool escaped = escaped_;
  for (; at < text.size() && text[at] != '\n'; ++at) {
    if (text[at] == '"' && !escaped) break;
    escaped = text[at] == '\\' && !escaped;
  }
  escaped_ = escaped;
  return at;
}

absl::Status JsonSplitter::ScanRecord(std::string_view& text) {
  do {
    if (in_string_) text.remove_prefix(SkipStringBody(text));
    if (text.empty()) break;
    RETURN_IF_ERROR(ScanByte(text.front()));
    at_line_start_ = text.front() == '\n';
    text.remove_prefix(1);
  } while (depth_ > 0);
  return absl::OkStatus();
}

absl::Status JsonSplitter::ScanByte(char byte) {
  if (byte == '\n' && in_string_) {
    return InvalidArgument(
        "{}:{}: a string is still open at the end of the line. Close it, and "
        "write a line break inside a string as \\n and a quote as \\\".",
        path_, line_);
  }
  if (byte == '\n') ++line_;
  if (byte == '\n' || byte == ' ' || byte == '\t') return absl::OkStatus();
  if (byte == '"') in_string_ = !in_string_;
  // Otherwise one missing brace would swallow the rest of a JSONL file, and a
  // line that is cut after a colon the line that follows it.
  const bool starts_record =
      skips_damage_ && !is_array_file_ && depth_ > 0 && at_line_start_;
  if (byte == '{' && (!expects_value_ || starts_record)) {
    return Unclosed(fmt::format("another object starts on line {}", line_));
  }
  if ((byte == '{' || byte == '[') && ++depth_ > kMaxValueDepth) {
    at_line_start_ = false;
    return InvalidArgument(
        "{}:{}: this record nests more than {} levels deep. Flatten it.", path_,
        record_.line, kMaxValueDepth);
  }
  if (byte == '}' || byte == ']') --depth_;
  expects_value_ = byte == ':' || byte == ',' || byte == '[';
  return absl::OkStatus();
}

absl::Status JsonSplitter::Unclosed(std::string_view sign) const {
  return InvalidArgument(
      "{}:{}: this record is still open when {}. It is truncated, or lacks a "
      "quote, comma or bracket: repair or remove it.",
      path_, record_.line, sign);
}

}  // namespace lockstep
