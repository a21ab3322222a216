#include "data/jinja/interpreter.h"

#include "base/random.h"
#include "tests/jinja/golden_cases.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep::jinja {
namespace {

absl::StatusOr<std::string> Render(std::string_view source) {
  ASSIGN_OR_RETURN(const Program program, ParseProgram(source, "t.jinja"));
  const Input inputs[] = {
      {"messages", ValueOf(ParseValue(R"([{"role": "user"}])", "messages"))},
      {"tools", Value::None()},
      {"documents", Value::None()}};
  ASSIGN_OR_RETURN(Rendering rendering, RunProgram(program, inputs));
  return std::move(rendering.text);
}

std::string Repeated(std::string_view part, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += part;
  return text;
}

std::vector<Value> Snippets() {
  return ValueOf(
      ParseCases(Contents(SourcePath("tests/jinja/golden/snippets.jsonl"))));
}

TEST(InterpreterTest, RendersEachConstructAsTransformersDoes) {
  const std::vector<Value> snippets = Snippets();
  ASSERT_FALSE(snippets.empty());
  for (const Value& snippet : snippets) {
    SCOPED_TRACE(snippet["name"].text());
    const auto text = Render(snippet["source"].text());
    ASSERT_OK(text);
    EXPECT_EQ(*text, snippet["text"].text());
  }
}

TEST(InterpreterTest, RefusesWhatIsNotImplementedByNameAndLine) {
  const std::pair<std::string, std::string> cases[] = {
      {"{% include 'x' %}", "the statement 'include'"},
      {"{% if true %}{{ 1 | wordwrap }}{% endif %}", "the filter 'wordwrap'"},
      {"{{ 1 is callable }}", "the test 'callable'"},
      {"{{ [].append(1) }}", "the method 'append'"},
      {"{{ lipsum() }}", "the function 'lipsum'"},
      {"{{ [] | join(attribute='a') }}", "the argument 'attribute'"},
      {"{{ [1] | select('prime') }}", "the test 'prime'"},
      {"{{ 2 ** 3 }}", "the operator **"},
      {"{{ 1 < 2 < 3 }}", "a chain of comparisons"},
      {"{{ '%s' % 1 }}", "formatting a string"},
      {"{{ 9223372036854775807 + 1 }}", "more than 64 bits"},
      {"{% for x in [1] %}{{ loop.depth }}{% endfor %}", "loop.depth"},
      {"{% macro m() %}{% generation %}", "'generation' inside a macro"}};
  for (const auto& [source, what] : cases) {
    EXPECT_TRUE(FailsWith(Render("{# one\n#}two\n" + source),
                          {"t.jinja:3: ", what, "is not supported"}));
  }
}

TEST(InterpreterTest, NamesTheLineOfAMistake) {
  const std::pair<std::string, std::string> cases[] = {
      {"{% if 1 %}\n\n", "Add {% endif %}"},
      {"{{ 'a\n\n", "a string is never closed"},
      {"{{ a\n\n", "a tag is never closed"},
      {"{# a\n\n", "a comment is never closed"},
      {"{% endfor %}", "does not match an open block"},
      {"{% break %}", "outside a loop"},
      {"{{ 1 + }}", "expected an expression"},
      {"{{ 'a' + messages[0].content }}", "'content' is needed here"},
      {"{{ 'a' + 1 }}", "cannot add a string and a number"},
      {"{{ 1 % 0 }}", "division by zero"},
      {"{% for a, b in [[1]] %}{% endfor %}", "cannot unpack"},
      {"{{ raise_exception('No ' ~ 1) }}", "\"No 1\""},
      {"\xFF", "not UTF-8"}};
  for (const auto& [source, what] : cases) {
    EXPECT_TRUE(FailsWith(Render("\n" + source), {"t.jinja:2: ", what}));
  }
}

TEST(InterpreterTest, BoundsTheSizeAndDepthOfTheSource) {
  EXPECT_TRUE(FailsWith(Render(std::string(kMaxTemplateBytes + 1, 'a')),
                        {"over the limit"}));
  for (const char* opener : {"(", "[", "not ", "-", "1 if 1 else "}) {
    EXPECT_TRUE(FailsWith(Render("{{ " + Repeated(opener, 9000) + "1 }}"),
                          {"nests more than"}));
  }
  EXPECT_TRUE(FailsWith(Render(Repeated("{% if 1 %}", 9000)), {"nests"}));
  EXPECT_TRUE(
      FailsWith(Render("{{ 1" + Repeated("+1", 9000) + " }}"), {"chains"}));
}

TEST(InterpreterTest, StopsARunawayTemplate) {
  const auto grow = [](const std::string& step) {
    return Render("{% set n = namespace(x='ab') %}{% for i in range(999) %}" +
                  step + "{% endfor %}");
  };
  EXPECT_TRUE(FailsWith(
      grow("{% for j in range(99999) %}{% set k = i + j %}{% endfor %}"),
      {"steps"}));
  EXPECT_TRUE(FailsWith(grow("{% set n.x = n.x + n.x %}"), {"bytes"}));
  EXPECT_TRUE(FailsWith(grow("{% set n.x = [n.x, n.x] %}"), {"bytes"}));
  EXPECT_TRUE(FailsWith(grow("{% set n.x = [n.x] %}"), {"nests data"}));
  EXPECT_TRUE(FailsWith(grow(std::string(50000, 'a')), {"bytes"}));
  EXPECT_TRUE(FailsWith(Render("{{ 'a' * 999999999999 }}"), {"steps"}));
  EXPECT_TRUE(FailsWith(Render("{{ range(100001) }}"), {"range"}));
  EXPECT_TRUE(FailsWith(
      Render("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"), {"recurses"}));
}

// Taken to their ends, these searches would be 4 * 10^8 passes.
TEST(InterpreterTest, EndsALoopOnceAFlagMakesItsPassesIdle) {
  EXPECT_EQ(ValueOf(Render(
                "{% set all = namespace(sum=0) %}{% for i in range(30000) %}"
                "{% set n = namespace(found=false) %}"
                "{% for j in range(i, -1, -1) %}{% if not n.found %}"
                "{% if j % 3 == 0 %}{% set n.found = true %}"
                "{% set all.sum = all.sum + i - j %}{% endif %}"
                "{% endif %}{% endfor %}{% endfor %}{{ all.sum }}")),
            "30000");
}

TEST(InterpreterTest, GoesOnWithALoopWhosePassesCouldDiffer) {
  for (const auto& [body, want] :
       {std::pair{"{% if i == 2 %}x{% endif %}", "x"},
        {"{% if loop.last %}x{% endif %}", "x"},
        {"{% set n.k = n.k + 1 %}{% if n.k == 4 %}x{% endif %}", "x"},
        {"{% if n.held is none %}{% set n.held = loop %}"
         "{% elif n.held.last %}x{% endif %}",
         "x"},
        {"{{ loop.previtem }}{{ loop.nextitem }},", "2,31,20,1,"}}) {
    EXPECT_EQ(
        ValueOf(Render(std::string("{% set n = namespace(k=0, held=none) %}"
                                   "{% for i in range(3, -1, -1) %}") +
                       body + "{% endfor %}")),
        want)
        << body;
  }
}

TEST(InterpreterTest, RendersOrNamesTheTemplateWhateverIsCutOutOfIt) {
  Random random(1);
  for (const Value& snippet : Snippets()) {
    for (int i = 0; i < 100; ++i) {
      std::string source(snippet["source"].text());
      const int64_t at = random.Between(0, std::ssize(source));
      source.erase(at, random.Between(1, 12));
      const auto text = Render(source);
      EXPECT_TRUE(text.ok() || FailsWith(text, {"t.jinja:"})) << source;
    }
  }
}

}  // namespace
}  // namespace lockstep::jinja
