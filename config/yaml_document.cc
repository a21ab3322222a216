#include "config/yaml_document.h"

#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <optional>
#include <sstream>

namespace lockstep {
namespace {

// The parser's own words miss the causes that come with pasting, and cannot be
// seen.
std::string SyntaxAdvice(const std::string& text) {
  for (const auto& [pattern, cause] :
       {std::pair{"\u00A0", "a no-break space; use an ordinary one"},
        {"\n\t", "a tab; indent with spaces"},
        {"\n```", "a Markdown fence; remove it"}}) {
    const std::string lines = "\n" + text;
    const size_t at = lines.find(pattern);
    if (at == std::string::npos) continue;
    return fmt::format("Line {} has {}.",
                       std::ranges::count(lines.substr(0, at + 1), '\n'),
                       cause);
  }
  return "Check the indentation, quotes and brackets.";
}

// Notes where a document starts, and where it first holds anything.
struct DocumentProbe final : YAML::EventHandler {
  using Mark = YAML::Mark;
  using Anchor = YAML::anchor_t;
  using Style = YAML::EmitterStyle::value;

  void OnDocumentStart(const Mark& mark) override { start = mark; }
  void OnScalar(const Mark& mark, const std::string&, Anchor,
                const std::string&) override {
    Note(mark);
  }
  void OnSequenceStart(const Mark& mark, const std::string&, Anchor,
                       Style) override {
    Note(mark);
  }
  void OnMapStart(const Mark& mark, const std::string&, Anchor,
                  Style) override {
    Note(mark);
  }
  void OnNull(const Mark&, Anchor) override {}
  void OnAlias(const Mark&, Anchor) override {}
  void OnSequenceEnd() override {}
  void OnMapEnd() override {}
  void OnDocumentEnd() override {}
  void Note(const Mark& mark) { content = content.value_or(mark); }

  Mark start;
  std::optional<Mark> content;
};

}  // namespace

absl::StatusOr<YAML::Node> ParseYamlDocument(
    const std::string& text,
    const std::function<std::string(const YAML::Mark&)>& place) {
  const auto invalid = [&](const YAML::Mark& mark, std::string_view cause) {
    return InvalidArgument("{}: this is not valid YAML ({}). {}", place(mark),
                           cause, SyntaxAdvice(text));
  };
  try {
    // Not YAML::LoadAll: at a stray comma it makes empty documents for ever.
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    int previous_start = -1;
    for (DocumentProbe probe; parser.HandleNextDocument(probe);
         probe.content.reset()) {
      if (probe.start.pos == previous_start)
        return invalid(probe.start, "stray punctuation");
      if (previous_start >= 0 && probe.content) {
        return InvalidArgument(
            "{}: a second YAML document starts here. Keep one job in a file.",
            place(*probe.content));
      }
      previous_start = probe.start.pos;
    }
    return YAML::Load(text);
  } catch (const YAML::Exception& error) {
    return invalid(error.mark, error.msg);
  }
}

}  // namespace lockstep
