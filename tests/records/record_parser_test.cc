#include "data/records/record_parser.h"

#include "data/jinja/value_parser.h"
#include "data/jinja/value_printer.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

absl::StatusOr<Example> Parse(const std::string& json,
                              const RecordOptions& options = {}) {
  Findings findings;
  return ParseRecord({.bytes = json, .line = 7}, options, "a.jsonl", findings);
}

Example Read(const std::string& json, const RecordOptions& options = {}) {
  return ValueOf(Parse(json, options));
}

Example Chat(std::vector<Message> messages) {
  return Conversation{std::move(messages)};
}

TEST(RecordParserTest, ReadsTextWithEscapesAndSurrogatePairs) {
  EXPECT_EQ(Read(R"({"id": 1, "text": "a\n\u00e9\ud83d\ude00"})"),
            Example(Document{"a\né😀"}));
}

TEST(RecordParserTest, PassesPlainTextThrough) {
  Findings findings;
  EXPECT_EQ(ValueOf(ParseRecord({.bytes = "{", .is_plain_text = true}, {}, "",
                                findings)),
            Example(Document{"{"}));
}

TEST(RecordParserTest, ReadsAPromptAndCompletion) {
  EXPECT_EQ(Read(R"({"prompt": "2+2=", "completion": 4})"),
            Example(Completion{"2+2=", "4"}));
}

TEST(RecordParserTest, TrainsOnlyTheCompletionOfMessageLists) {
  EXPECT_EQ(Read(R"({"prompt": [{"role": "assistant", "content": "a"}],
                     "completion": [{"role": "assistant", "content": "b"}]})"),
            Chat({{"assistant", "a", {}, false}, {"assistant", "b"}}));
}

TEST(RecordParserTest, PutsAnAlpacaInputAfterABlankLine) {
  EXPECT_EQ(Read(R"({"instruction": "Add", "input": "1 2", "output": "3"})"),
            Chat({{"user", "Add\n\n1 2"}, {"assistant", "3"}}));
  for (const std::string input : {"", R"("input": "",)", R"("input": null,)"}) {
    EXPECT_EQ(Read("{" + input + R"("instruction": "Go", "output": ""})"),
              Chat({{"user", "Go"}, {"assistant", ""}}));
  }
}

TEST(RecordParserTest, KeepsAnAlpacaSystemPromptAndHistory) {
  EXPECT_EQ(Read(R"({"system": "s", "history": [["a", "b"]],
                     "instruction": "c", "output": "d"})"),
            Chat({{"system", "s"},
                  {"user", "a"},
                  {"assistant", "b"},
                  {"user", "c"},
                  {"assistant", "d"}}));
}

TEST(RecordParserTest, RenamesShareGptRoles) {
  EXPECT_EQ(Read(R"({"conversations": [{"from": "system", "value": "s"},
      {"from": "Human", "value": "a"}, {"from": "gpt", "value": "b"}]})"),
            Chat({{"system", "s"}, {"user", "a"}, {"assistant", "b"}}));
}

TEST(RecordParserTest, JoinsTextPartsAndDropsFiller) {
  EXPECT_EQ(Read(R"({"text": null, "tools": [], "messages": [
      {"role": "assistant", "name": null, "tool_calls": [], "weight": 0,
       "content": [{"type": "text", "text": "a"},
                   {"type": "text", "text": "b"}]}]})"),
            Chat({{"assistant", "ab", {}, false}}));
}

TEST(RecordParserTest, KeepsToolsAndCallsInTheirKeyOrder) {
  const auto chat = std::get<Conversation>(Read(R"({
      "tools": "[{\"z\": 1, \"a\": 2.0}]", "messages": [
      {"role": "assistant", "content": null, "tool_calls": [{"z": 1, "a": 2}]},
      {"role": "tool", "content": {"ok": true}}]})"));
  EXPECT_EQ(PrintJson(chat.tools), R"([{"z": 1, "a": 2.0}])");
  EXPECT_EQ(chat.messages.at(0).content, std::nullopt);
  EXPECT_EQ(PrintJson(chat.messages.at(0).fields),
            R"({"tool_calls": [{"z": 1, "a": 2}]})");
  EXPECT_EQ(PrintJson(chat.messages.at(1).fields),
            R"({"content": {"ok": true}})");
}

TEST(RecordParserTest, FollowsDottedPaths) {
  const std::string json = R"({"text": "t", "instruction": "Do", "a.b": "dots",
                               "cases": [{"in": "x", "out": "y"}]})";
  EXPECT_EQ(
      Read(json, {.fields = {.input = "cases.0.in", .output = "cases.0.out"}}),
      Chat({{"user", "Do\n\nx"}, {"assistant", "y"}}));
  EXPECT_EQ(Read(json, {.fields = {.text = "a.b"}}), Example(Document{"dots"}));
  EXPECT_TRUE(FailsWith(
      Parse(json, {.fields = {.input = "cases.1.in", .output = "text"}}),
      {"a.jsonl:7:", "no \"cases.1.in\"", "fields.input"}));
}

TEST(RecordParserTest, FindsTheLastValueOfAKeyInAWideRecord) {
  std::string json = R"({"text": "first")";
  for (int i = 0; i < 100'000; ++i) json += fmt::format(", \"k{}\": 0", i);
  EXPECT_EQ(Read(json + R"(, "text": "last"})"), Example(Document{"last"}));
}

TEST(RecordParserTest, RefusesAnAmbiguousRecordUntilTheFormatIsSet) {
  const std::string json =
      R"({"text": "t", "instruction": "i", "output": "o"})";
  EXPECT_TRUE(FailsWith(Parse(json), {"json_text or alpaca", "`format`"}));
  EXPECT_EQ(Read(json, {.format = RecordFormat::kJsonText}),
            Example(Document{"t"}));
}

TEST(RecordParserTest, RefusesFieldsOfDifferentShapes) {
  EXPECT_TRUE(FailsWith(ImpliedFormat({.fields = {.text = "a", .output = "b"}}),
                        {"fields.output", "fields.text"}));
  EXPECT_TRUE(FailsWith(ImpliedFormat({RecordFormat::kText, {.text = "a"}}),
                        {"fields.text", "format: text"}));
  EXPECT_OK(ImpliedFormat({RecordFormat::kShareGpt, {.messages = "a"}}));
}

TEST(RecordParserTest, NamesTheLineAndCauseOfABadRecord) {
  const std::pair<std::string, std::string> cases[] = {
      {R"({"body": "a"})", "no known shape: it has \"body\""},
      {R"({"text": null})", "it has \"text\" (null)"},
      {R"({"text": ["a"]})", "\"text\" is a list"},
      {R"({"text": "a",})", "not valid JSON"},
      {R"({"text": "\ud83d"})", "surrogate"},
      {R"({"text": 1e999})", "overflow"},
      {R"({"messages": []})", "has no messages"},
      {R"({"messages": "hi"})", "Make it a list"},
      {R"({"messages": [{"content": "a"}]})", "has no role"},
      {R"({"messages": [{"role": "user"}]})", "has no content"},
      {R"({"conversations": [{"from": "bob", "value": ""}]})",
       R"(message 1 of "conversations": the role "bob")"},
      {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})",
       "not only text"},
      {R"({"messages": [{"role": "user", "content": [{"type": "text"}]}]})",
       "with no text"},
      {R"({"prompt": "a", "completion": [{}]})", "\"prompt\" is a string"},
      {R"({"instruction": "", "output": "", "tools": "x"})", "\"tools\""},
      {std::string(kMaxValueDepth + 1, '['), "levels deep"}};
  for (const auto& [json, what] : cases) {
    EXPECT_TRUE(FailsWith(Parse(json), {"a.jsonl:7: ", what}));
  }
  EXPECT_TRUE(FailsWith(Parse("{\n\"a\": 1,\n\"b\": NaN\n}"), {"a.jsonl:9: "}));
}

}  // namespace
}  // namespace lockstep
