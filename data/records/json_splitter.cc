#include "data/records/json_splitter.h"

#include "base/units.h"
#include "data/chat/python_string.h"
#include "data/chat/value_parser.h"

namespace lockstep {

absl::StatusOr<std::optional<RawRecord>> JsonSplitter::Split(
    std::string_view& text) {
  if (depth_ == 0) {
    ASSIGN_OR_RETURN(const size_t skipped, SkipToRecord(text));
    text.remove_prefix(skipped);
    if (text.empty()) return std::nullopt;
    record_ = {.line = line_};
    expects_value_ = true;
  }
  ASSIGN_OR_RETURN(const size_t size, ScanRecord(text));
  if (record_.bytes.size() + size > kMaxRecordBytes) {
    return InvalidArgument(
        "{}:{}: this record is over the limit of {}. Split it into several. If "
        "it wraps the list of records, unwrap them: `jq -c '.data[]'`.",
        path_, record_.line, FormatBytes(kMaxRecordBytes));
  }
  record_.bytes += text.substr(0, size);
  text.remove_prefix(size);
  if (depth_ > 0) return std::nullopt;
  return std::move(record_);
}

absl::Status JsonSplitter::Finish() const {
  if (depth_ > 0) return Unclosed("the file ends");
  if (!in_array_) return absl::OkStatus();
  return InvalidArgument(
      "{}:{}: the file ends before the array's closing ], so it may be "
      "truncated. Copy it again, or add the bracket.",
      path_, line_);
}

absl::StatusOr<size_t> JsonSplitter::SkipToRecord(std::string_view text) {
  std::string_view rest = text;
  while (!rest.empty() && rest.front() != '{') {
    const TakenCharacter next = TakeCharacter(rest);
    // Joining files with `cat` leaves their byte-order marks between records.
    const bool is_filler =
        IsSpace(next.code) || next.code == ',' || next.code == 0xFEFF;
    if (next.code == '\n') {
      ++line_;
    } else if (next.bytes == (in_array_ ? "]" : "[")) {
      in_array_ = !in_array_;
    } else if (!is_filler) {
      return InvalidArgument(
          "{}:{}: found '{}' where a record should start. Write each record "
          "as a JSON object such as {{\"text\": \"...\"}}, or set `format: "
          "text` to read the file as plain text.",
          path_, line_, next.bytes);
    }
  }
  return text.size() - rest.size();
}

// Stops at a closing quote, a line break or the end of `text`.
size_t JsonSplitter::SkipStringBody(std::string_view text, size_t at) {
  bool escaped = escaped_;
  for (; at < text.size() && text[at] != '\n'; ++at) {
    if (text[at] == '"' && !escaped) break;
    escaped = text[at] == '\\' && !escaped;
  }
  escaped_ = escaped;
  return at;
}

absl::StatusOr<size_t> JsonSplitter::ScanRecord(std::string_view text) {
  for (size_t at = 0; at < text.size(); ++at) {
    if (in_string_) at = SkipStringBody(text, at);
    if (at == text.size()) break;
    const char byte = text[at];
    if (byte == '\n' && in_string_) {
      return InvalidArgument(
          "{}:{}: a string is still open at the end of the line. Close it, and "
          "write a line break inside a string as \\n and a quote as \\\".",
          path_, line_);
    }
    if (byte == '\n') ++line_;
    if (byte == '\n' || byte == ' ' || byte == '\t') continue;
    if (byte == '"') in_string_ = !in_string_;
    // Otherwise one missing brace would swallow the rest of a JSONL file.
    if (byte == '{' && !expects_value_) {
      return Unclosed(fmt::format("another object starts on line {}", line_));
    }
    if ((byte == '{' || byte == '[') && ++depth_ > kMaxValueDepth) {
      return InvalidArgument(
          "{}:{}: this record nests more than {} levels deep. Flatten it.",
          path_, record_.line, kMaxValueDepth);
    }
    if ((byte == '}' || byte == ']') && --depth_ == 0) return at + 1;
    expects_value_ = byte == ':' || byte == ',' || byte == '[';
  }
  return text.size();
}

absl::Status JsonSplitter::Unclosed(std::string_view sign) const {
  return InvalidArgument(
      "{}:{}: this record is still open when {}. It is truncated, or lacks a "
      "quote, comma or bracket: repair or remove it.",
      path_, record_.line, sign);
}

}  // namespace lockstep
