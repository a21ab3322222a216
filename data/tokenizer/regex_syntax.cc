#include "data/tokenizer/regex_syntax.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"

namespace lockstep {
namespace {

struct ClassRun {
  std::string_view name;
  char32_t first;
  char32_t last;
};

constexpr auto kClassRuns = std::to_array<ClassRun>({
#include "data/tokenizer/class_runs.inc"
});

// As they are written inside brackets. "L" has those of "Lu", "Ll" and the
// rest.
std::string RunsOf(std::string_view name) {
  std::string ranges;
  for (const ClassRun& run : kClassRuns) {
    if (run.name == name ||
        (run.name.size() == 2 && run.name.substr(0, 1) == name))
      ranges += fmt::format("\\x{{{:X}}}-\\x{{{:X}}}", uint32_t{run.first},
                            uint32_t{run.last});
  }
  return ranges;
}

class Translator {
 public:
  explicit Translator(std::string_view pattern) : rest_(pattern) {}

  absl::StatusOr<std::string> Run() {
    while (!rest_.empty())
      RETURN_IF_ERROR(rest_.starts_with('\\') ? Escape() : Plain());
    return out_;
  }

 private:
  absl::Status Untranslated(size_t bytes) const {
    return InvalidArgument("`{}` in a pattern", rest_.substr(0, bytes));
  }

  std::string_view Take(size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  absl::Status Plain() {
    // Each of these is something else in PCRE2.
    for (const std::string_view other : in_class_
                                            ? std::array{"[", "&&", "&&"}
                                            : std::array{"}+", "{,", "(?m"}) {
      if (rest_.starts_with(other)) return Untranslated(other.size());
    }
    if (rest_.starts_with('[') || rest_.starts_with(']'))
      in_class_ = rest_.starts_with('[');
    out_ += Take(1);
    return absl::OkStatus();
  }

  absl::Status Escape() {
    // PCRE2's own \s also has U+180E.
    constexpr std::string_view kWhitespace = R"(\t-\r\x{85}\p{Z})";
    const char kind = rest_.size() > 1 ? rest_[1] : ' ';
    const bool negated = absl::ascii_isupper(kind);
    const size_t brace = rest_.find('}');
    switch (absl::ascii_tolower(kind)) {
      case 's':
        return AddClass(2, std::string(kWhitespace), negated);
      case 'd':
        return AddClass(2, "\\p{Nd}" + RunsOf("Nd"), negated);
      case 'p': {
        if (rest_.substr(2, 1) != "{" || brace == std::string_view::npos)
          return Untranslated(2);
        const std::string_view name = rest_.substr(3, brace - 3);
        return AddClass(
            brace + 1, fmt::format("\\p{{{}}}{}", name, RunsOf(name)), negated);
      }
      case 'u':
        out_ += fmt::format("\\x{{{}}}", Take(6).substr(2));
        return absl::OkStatus();
      case 'w':
      case 'b':
      case 'h':
      case 'v':
      case 'q':
      case 'c':
        return Untranslated(2);
      default:
        out_ += Take(kind == 'x' && rest_.substr(2, 1) == "{" ? brace + 1 : 2);
        return absl::OkStatus();
    }
  }

  absl::Status AddClass(size_t bytes, const std::string& members,
                        bool negated) {
    if (!in_class_) {
      out_ += fmt::format("[{}{}]", negated ? "^" : "", members);
    } else {
      out_ += negated ? rest_.substr(0, bytes) : members;
    }
    Take(bytes);
    return absl::OkStatus();
  }

  std::string_view rest_;
  std::string out_;
  bool in_class_ = false;
};

}  // namespace

absl::StatusOr<std::string> ToPcre2Syntax(std::string_view pattern) {
  return Translator(pattern).Run();
}

std::string Pcre2Literal(std::string_view text) {
  std::string pattern;
  for (const char c : text) {
    if (absl::ascii_ispunct(c)) pattern += '\\';
    pattern += c;
  }
  return pattern;
}

std::string Pcre2Digit() { return "[" + RunsOf("Digits") + "]"; }

std::string Pcre2Punctuation() { return "[" + RunsOf("Punctuation") + "]"; }

}  // namespace lockstep
