#include "base/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

namespace lockstep {
namespace {

bool IsControl(int32_t code) {
  return code < ' ' || (code >= 0x7F && code <= 0x9F) ||
         // Line and paragraph separators, and bidirectional controls.
         code == 0x061C || code == 0x200E || code == 0x200F ||
         (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

std::string EscapeControls(std::string_view bytes, bool keep_layout) {
  std::string shown;
  while (!bytes.empty()) {
    utf8proc_int32_t code = 0;
    const utf8proc_ssize_t size = utf8proc_iterate(
        reinterpret_cast<const utf8proc_uint8_t*>(bytes.data()),
        std::ssize(bytes), &code);
    if (size < 0) {
      shown += "\uFFFD";
    } else if (!IsControl(code) ||
               (keep_layout && (code == '\n' || code == '\t'))) {
      shown += bytes.substr(0, size);
    } else if (code == '\n') {
      shown += "\\n";
    } else {
      shown += code < 0x100 ? fmt::format("\\x{:02x}", code)
                            : fmt::format("\\u{:04x}", code);
    }
    bytes.remove_prefix(std::max<utf8proc_ssize_t>(1, size));
  }
  return shown;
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

void AppendCharacter(char32_t code, std::string& text) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size =
      utf8proc_encode_char(static_cast<int32_t>(code), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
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

std::string Printable(std::string_view bytes) {
  return EscapeControls(bytes, /*keep_layout=*/true);
}

std::string OneLine(std::string_view bytes) {
  return EscapeControls(bytes, /*keep_layout=*/false);
}

std::string Excerpt(std::string_view bytes, size_t max_bytes) {
  if (bytes.size() <= max_bytes) return OneLine(bytes);
  bytes = bytes.substr(0, max_bytes);
  bytes.remove_suffix(UnfinishedUtf8Bytes(bytes));
  return OneLine(bytes) + "...";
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
