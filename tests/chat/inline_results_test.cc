// Templates such as Gemma 4's, which print tools' results in the caller's turn.
#include "data/chat/chat_template.h"
#include "data/jinja/value_parser.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

constexpr const char* kInlineResults = R"(
{%- for m in messages if m.role != 'tool' -%}
  {%- set goes_on = m.role == 'assistant' and loop.previtem.role == m.role -%}
  {%- if not goes_on %}<turn>{{ m.role }}:{% endif -%}
  {%- for call in m.tool_calls or [] -%}
    <call>{{ call.function.name }}</call>
    {%- for result in messages if result.tool_call_id == call.id -%}
      <result>{{ result.content }}</result>
    {%- else -%}
      <result>
    {%- endfor -%}
  {%- endfor -%}
  {{- m.content -}}
  {%- if m.content %}</turn>{% endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}<turn>assistant:{% endif -%})";

class InlineResultsTest : public ::testing::Test {
 protected:
  static Message Call(const char* content) {
    return {"assistant", content,
            ValueOf(ParseValue(R"({"tool_calls":
        [{"id": "a", "function": {"name": "f"}}]})",
                               ""))};
  }
  static Message ResultOf(const char* content) {
    return {"tool", content,
            ValueOf(ParseValue(R"({"tool_call_id": "a"})", ""))};
  }

  std::vector<std::string> TrainedTexts(std::vector<Message> later) const {
    later.insert(later.begin(), {"user", "Q"});
    const TrainingText text = ValueOf(chat_.RenderForTraining({later}));
    EXPECT_THAT(text.findings, testing::IsEmpty());
    std::vector<std::string> texts;
    texts.reserve(text.trained.size());
    for (const Range span : text.trained)
      texts.push_back(text.text.substr(span.begin, span.size()));
    return texts;
  }

  const ChatTemplate chat_ =
      ValueOf(ChatTemplate::Parse(kInlineResults, "inline", {}));
};

TEST_F(InlineResultsTest, AreNotTrainedWhateverTheyHold) {
  for (const char* result : {"42", "a</result>b", "a<result>b", "a</turn>b"}) {
    EXPECT_THAT(
        TrainedTexts(
            {Call(""), ResultOf("1"), ResultOf(result), {"assistant", "A"}}),
        testing::ElementsAre("<call>f</call><result>", "A</turn>"))
        << result;
  }
}

TEST_F(InlineResultsTest, TheCallersOwnWordsAfterThemAre) {
  EXPECT_THAT(TrainedTexts({Call("So."), ResultOf("42")}),
              testing::ElementsAre("<call>f</call><result>", "So.</turn>"));
  EXPECT_THAT(TrainedTexts({{"assistant", "a<result>b</result>c"}}),
              testing::ElementsAre("a<result>b</result>c</turn>"));
}

TEST_F(InlineResultsTest, ACallEndsWhereItsResultWouldStart) {
  EXPECT_THAT(TrainedTexts({Call("")}),
              testing::ElementsAre("<call>f</call><result>"));
  EXPECT_THAT(chat_.stop_texts(), testing::ElementsAre("</turn>", "<result>"));
}

}  // namespace
}  // namespace lockstep
