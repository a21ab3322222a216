#include "base/text.h"

#include <iconv.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "base/file.h"

namespace lockstep {
namespace {

constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";

absl::StatusOr<std::string> FromUtf16(std::string input,
                                      std::string_view path) {
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    return SystemError("convert from UTF-16 the file", path);
  }
  std::string output(input.size() * 2, '\0');
  char* from = input.data();
  char* to = output.data();
  size_t from_left = input.size();
  size_t to_left = output.size();
  iconv(converter, &from, &from_left, &to, &to_left);
  iconv_close(converter);
  if (from_left != 0) {
    return InvalidArgument(
        "{}: byte {} is not valid UTF-16. Save the file as UTF-8.", path,
        input.size() - from_left);
  }
  output.resize(output.size() - to_left);
  return output;
}

std::string WithUnixLineEnds(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) == "\r\n") continue;
    result += text[i] == '\r' ? '\n' : text[i];
  }
  return result;
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j] ? 0 : 1);
      diagonal = row[j + 1];
      row[j + 1] = std::min({replace, row[j] + 1, row[j + 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

size_t TextBytes(std::string_view bytes) {
  const auto* data = reinterpret_cast<const utf8proc_uint8_t*>(bytes.data());
  utf8proc_ssize_t at = 0;
  while (at < std::ssize(bytes) && data[at] != 0) {
    utf8proc_int32_t code_point = 0;
    const utf8proc_ssize_t length =
        data[at] < 0x80
            ? 1
            : utf8proc_iterate(data + at, std::ssize(bytes) - at, &code_point);
    if (length < 0) break;
    at += length;
  }
  return at;
}

absl::Status NotText(std::string_view path, int64_t line, char byte) {
  return InvalidArgument(
      "{}:{}: byte 0x{:02X} is not UTF-8 text. Save the file as UTF-8, for "
      "example with `iconv -f {} -t UTF-8`.",
      path, line, static_cast<uint8_t>(byte),
      byte == '\0' ? "UTF-16LE" : "WINDOWS-1252");
}

void AppendCharacter(char32_t code, std::string& text) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size =
      utf8proc_encode_char(static_cast<int32_t>(code), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
}

absl::StatusOr<std::string> NormalizeText(std::string_view bytes,
                                          std::string_view path) {
  std::string converted;
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    ASSIGN_OR_RETURN(converted, FromUtf16(std::string(bytes), path));
    bytes = converted;
  }
  if (bytes.starts_with(kUtf8Mark)) bytes.remove_prefix(kUtf8Mark.size());
  if (const size_t valid = TextBytes(bytes); valid < bytes.size()) {
    return NotText(path,
                   1 + std::count(bytes.begin(), bytes.begin() + valid, '\n'),
                   bytes[valid]);
  }
  return WithUnixLineEnds(bytes);
}

absl::StatusOr<std::string> ReadTextFile(const std::string& path,
                                         int64_t max_bytes) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, max_bytes));
  return NormalizeText(bytes, path);
}

std::string RepairUtf8(std::string_view bytes) {
  std::string result;
  while (true) {
    const size_t valid = TextBytes(bytes);
    result += bytes.substr(0, valid);
    if (valid == bytes.size()) return result;
    result += "\uFFFD";
    bytes.remove_prefix(valid + 1);
  }
}

size_t UnfinishedUtf8Bytes(std::string_view bytes) {
  for (size_t count = 1; count <= std::min<size_t>(3, bytes.size()); ++count) {
    const auto byte = static_cast<uint8_t>(bytes[bytes.size() - count]);
    const size_t length = std::countl_one(byte);
    if (length != 1) return length > count ? count : 0;
  }
  return 0;
}

std::string NearestWord(std::string_view word,
                        const std::vector<std::string>& candidates) {
  return *std::min_element(candidates.begin(), candidates.end(),
                           [&](const std::string& a, const std::string& b) {
                             return EditDistance(word, a) <
                                    EditDistance(word, b);
                           });
}

std::string ListAlternatives(const std::vector<std::string>& words) {
  std::string list;
  for (size_t i = 0; i < words.size(); ++i) {
    if (i > 0) list += i + 1 == words.size() ? " or " : ", ";
    list += words[i];
  }
  return list;
}

}  // namespace lockstep
