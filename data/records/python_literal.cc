#include "data/records/python_literal.h"

#include <algorithm>
#include <charconv>
#include <vector>

#include "base/text.h"
#include "data/jinja/python_string.h"

namespace lockstep {
namespace {

// Rewrites a literal token by token.
class LiteralTranslator {
 public:
  explicit LiteralTranslator(std::string_view text) : rest_(text) {}

  std::optional<std::string> Translate() {
    while (!(rest_ = StripLeft(rest_)).empty()) {
      if (!AddToken()) return std::nullopt;
    }
    return std::move(json_);
  }

 private:
  // What NumPy wraps around a value: array(...) or np.int64(...).
  static constexpr char kCall = 'c';

  bool AddToken() {
    const char first = rest_.front();
    if (std::string_view("[{(]}),:'\"").find(first) == std::string_view::npos)
      return AddWord();
    rest_.remove_prefix(1);
    if (first == '\'' || first == '"') return AddString(first);
    if (first == ':') {
      json_ += ':';
    } else if (first == '[' || first == '{' || first == '(') {
      AddValue(first == '{' ? "{" : "[");
      open_.push_back(first);
    } else if (open_.empty()) {
      return false;
    } else if (first != ',') {
      if (open_.back() != kCall) json_ += first == '}' ? '}' : ']';
      open_.pop_back();
    } else if (open_.back() == kCall) {
      // The array's dtype.
      rest_.remove_prefix(std::min(rest_.find(')'), rest_.size()));
    }
    return true;
  }

  // Commas are written here and not copied, since they may be missing.
  void AddValue(std::string_view start) {
    if (!json_.empty() && !json_.ends_with('[') && !json_.ends_with('{') &&
        !json_.ends_with(':'))
      json_ += ',';
    json_ += start;
  }

  bool AddWord() {
    std::string_view word =
        rest_.substr(0, rest_.find_first_of("[{(]}),:'\" \t\n"));
    rest_.remove_prefix(word.size());
    if (rest_.starts_with('(')) {
      rest_.remove_prefix(1);
      open_.push_back(kCall);
      return word == "array" || word.starts_with("np.");
    }
    if (word == "None" || word == "nan") {
      AddValue("null");
    } else if (word == "True" || word == "np.True_") {
      AddValue("true");
    } else if (word == "False" || word == "np.False_") {
      AddValue("false");
    } else {
      // NumPy prints 1.0 as "1." and 1e10 as "1.e+10".
      std::string number(word);
      const size_t point = number.find('.');
      if (point != std::string::npos &&
          (point + 1 == number.size() || number[point + 1] == 'e'))
        number.insert(point + 1, "0");
      AddValue(number);
      return word.find_first_not_of("0123456789+-.e") == std::string_view::npos;
    }
    return true;
  }

  bool AddString(char quote) {
    AddValue("\"");
    while (!rest_.empty() && rest_.front() != quote) {
      const char byte = rest_.front();
      rest_.remove_prefix(1);
      if (byte == '\\') {
        if (!AddEscape()) return false;
      } else if (byte == '"' || static_cast<uint8_t>(byte) < ' ') {
        json_ += fmt::format("\\u{:04x}", static_cast<int>(byte));
      } else {
        json_ += byte;
      }
    }
    if (rest_.empty()) return false;
    rest_.remove_prefix(1);
    json_ += '"';
    return true;
  }

  bool AddEscape() {
    if (rest_.empty()) return false;
    const char kind = rest_.front();
    rest_.remove_prefix(1);
    const size_t digits = kind == 'x'   ? 2
                          : kind == 'u' ? 4
                          : kind == 'U' ? 8
                                        : 0;
    if (digits == 0) {
      if (kind != '\'') json_ += '\\';
      json_ += kind;
      return true;
    }
    const std::string_view hex = rest_.substr(0, digits);
    uint32_t code = 0;
    if (hex.size() != digits ||
        std::from_chars(hex.begin(), hex.end(), code, 16).ptr != hex.end() ||
        code > 0x10FFFF)
      return false;
    rest_.remove_prefix(digits);
    if (code > 0xFFFF) {
      AppendCharacter(code, json_);
    } else {
      json_ += fmt::format("\\u{:04x}", code);
    }
    return true;
  }

  std::string_view rest_;
  std::string json_;
  std::vector<char> open_;  // Brackets, and kCall.
};

}  // namespace

std::optional<std::string> PythonLiteralAsJson(std::string_view text) {
  return LiteralTranslator(text).Translate();
}

}  // namespace lockstep
