#include "data/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/text.h"
#include "data/jinja/failure.h"
#include "data/jinja/python_string.h"

namespace lockstep::jinja {
namespace {

using Kind = Token::Kind;
constexpr size_t kNowhere = std::string_view::npos;

bool IsDigit(char c) { return c >= '0' && c <= '9'; }
bool IsNamePart(char c) {
  return IsDigit(c) || c == '_' || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {
    if (rest_.ends_with('\n')) rest_.remove_suffix(1);
  }

  std::vector<Token> Run() {
    for (ReadText(); !rest_.empty(); ReadText()) {
      const char type = At(1);
      const int line = line_;
      Take(At(2) == '-' || At(2) == '+' ? 3 : 2);
      if (type == '#') {
        SkipComment();
      } else {
        Add(type == '{' ? Kind::kOpenPrint : Kind::kOpenStatement, "");
        ReadTag(type == '{' ? "}}" : "%}", line);
      }
    }
    Add(Kind::kEnd, "the end of the template");
    return std::move(tokens_);
  }

 private:
  char At(size_t i) const { return i < rest_.size() ? rest_[i] : '\0'; }

  std::string_view Take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    line_ += std::count(taken.begin(), taken.end(), '\n');
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    return taken;
  }

  void SkipSpace() { Take(rest_.size() - StripLeft(rest_).size()); }

  void Add(Kind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }

  void ReadText() {
    size_t tag = rest_.find('{');
    while (tag != kNowhere && At(tag + 1) != '{' && At(tag + 1) != '%' &&
           At(tag + 1) != '#') {
      tag = rest_.find('{', tag + 1);
    }
    std::string_view text = rest_.substr(0, tag);
    if (tag != kNowhere && At(tag + 2) == '-') {
      text = StripRight(text);
    } else if (tag != kNowhere && At(tag + 2) != '+' && At(tag + 1) != '{') {
      const size_t indent = text.rfind('\n') + 1;
      if ((indent > 0 || at_line_start_) &&
          StripLeft(text.substr(indent)).empty()) {
        text = text.substr(0, indent);
      }
    }
    if (!text.empty()) Add(Kind::kText, text);
    Take(tag);
  }

  // `sign` is the character before the tag's closing pair.
  void TrimAfterTag(char sign, bool is_print) {
    if (sign == '-') {
      SkipSpace();
    } else if (sign != '+' && !is_print && At(0) == '\n') {
      Take(1);
    }
  }

  void SkipComment() {
    const size_t end = rest_.find("#}");
    if (end == kNowhere) FailAt(line_, "a comment is never closed. Add #}}");
    const char sign = end > 0 ? At(end - 1) : ' ';
    Take(end + 2);
    TrimAfterTag(sign, /*is_print=*/false);
  }

  void ReadTag(std::string_view closer, int line) {
    const bool is_print = closer == "}}";
    int open_braces = 0;
    for (SkipSpace(); !rest_.empty(); SkipSpace()) {
      const char first = At(0);
      const size_t sign = first == '-' || (first == '+' && !is_print) ? 1 : 0;
      if (open_braces == 0 && rest_.substr(sign).starts_with(closer)) {
        Add(Kind::kClose, closer);
        Take(sign + 2);
        TrimAfterTag(first, is_print);
        return;
      }
      if (first == '{') ++open_braces;
      if (first == '}' && open_braces > 0) --open_braces;
      ReadToken();
    }
    FailAt(line, "a tag is never closed. Add {}", closer);
  }

  void ReadToken() {
    constexpr std::string_view kSymbols = "+-*/%~|.,:=<>()[]{}";
    const std::string_view pair = rest_.substr(0, 2);
    if (IsDigit(At(0))) {
      Add(Kind::kNumber, Take(NumberSize()));
    } else if (IsNamePart(At(0))) {
      size_t size = 1;
      while (IsNamePart(At(size))) ++size;
      Add(Kind::kName, Take(size));
    } else if (At(0) == '\'' || At(0) == '"') {
      Add(Kind::kString, ReadString());
    } else if (pair == "==" || pair == "!=" || pair == "<=" || pair == ">=" ||
               pair == "//" || pair == "**") {
      Add(Kind::kSymbol, Take(2));
    } else if (kSymbols.find(At(0)) != kNowhere) {
      Add(Kind::kSymbol, Take(1));
    } else {
      FailAt(line_, "'{}' cannot appear in a tag", TakeCharacter(rest_).bytes);
    }
  }

  size_t NumberSize() const {
    const auto digits_from = [&](size_t at) {
      while (IsDigit(At(at))) ++at;
      return at;
    };
    size_t size = digits_from(0);
    // In `rows.0.1` the numbers are two indexes.
    if (tokens_.back().kind == Kind::kSymbol && tokens_.back().text == ".") {
      return size;
    }
    if (At(size) == '.' && IsDigit(At(size + 1))) size = digits_from(size + 1);
    if (At(size) != 'e' && At(size) != 'E') return size;
    const size_t exponent =
        size + (At(size + 1) == '-' || At(size + 1) == '+' ? 2 : 1);
    return IsDigit(At(exponent)) ? digits_from(exponent) : size;
  }

  std::string ReadString() {
    const int line = line_;
    const char quote = Take(1).front();
    std::string text;
    while (!rest_.empty()) {
      const char next = Take(1).front();
      if (next == quote) return text;
      if (next == '\\') {
        ReadEscape(text);
      } else {
        text += next;
      }
    }
    FailAt(line, "a string is never closed. Add {}", quote);
  }

  void ReadEscape(std::string& text) {
    constexpr std::string_view kLetters = "ntrabfv\\'\"";
    constexpr std::string_view kMeanings = "\n\t\r\a\b\f\v\\'\"";
    const char letter = At(0);
    uint32_t code = 0;
    if (const size_t at = kLetters.find(letter); at != kNowhere) {
      text += kMeanings[at];
      Take(1);
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
      const size_t count = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
      const std::string_view digits = Take(1 + count).substr(1);
      const char* end =
          std::from_chars(digits.begin(), digits.end(), code, 16).ptr;
      if (end - digits.begin() != static_cast<ptrdiff_t>(count) ||
          code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
        FailAt(line_, "\\{} needs {} hexadecimal digits that name a character",
               letter, count);
      }
      AppendCharacter(code, text);
    } else if (letter >= '0' && letter <= '7') {
      const std::string_view digits = rest_.substr(0, 3);
      Take(std::from_chars(digits.begin(), digits.end(), code, 8).ptr -
           digits.begin());
      AppendCharacter(code, text);
    } else if (letter == 'N') {
      Unsupported("the escape \\N", line_);
    } else if (letter == '\n') {
      Take(1);
    } else {
      text += '\\';
    }
  }

  std::string_view rest_;
  int line_ = 1;
  bool at_line_start_ = true;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Tokenize(std::string_view source) {
  return Lexer(source).Run();
}

}  // namespace lockstep::jinja
