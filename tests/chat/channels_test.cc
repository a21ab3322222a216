// Templates such as Harmony, whose replies are several messages.
#include "data/chat/chat_template.h"
#include "data/jinja/value_parser.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

Message MessageFrom(const Value& given) {
  Message message = {.role = std::string(given["role"].text())};
  if (given["content"].is_string()) message.content = given["content"].text();
  for (const Value& key : given.keys()) {
    if (key.text() != "content")
      message.fields = message.fields.With(key.text(), given[key.text()]);
  }
  return message;
}

class ChannelsTest : public ::testing::Test {
 protected:
  // `later` is the messages after a question, as JSON.
  TrainingText Render(const std::string& later) const {
    Conversation conversation = {{{"user", "Q"}}};
    const Value messages = ValueOf(ParseValue("[" + later + "]", "messages"));
    for (const Value& message : messages.items())
      conversation.messages.push_back(MessageFrom(message));
    return ValueOf(chat_.RenderForTraining(conversation));
  }

  std::string LastReply(const std::string& later) const {
    const TrainingText text = Render(later);
    const Range span = text.trained.at(text.trained.size() - 1);
    return text.text.substr(span.begin, span.size());
  }

  static std::string Calling(const std::string& fields) {
    return R"({"role": "assistant", "tool_calls": [{"function":
        {"name": "f", "arguments": "{\"x\": \"<|end|>\"}"}}], )" +
           fields + "}";
  }

  const std::string reasoning_ =
      "<|channel|>analysis<|message|>Hm so<|end|><|start|>assistant";
  const ChatTemplate chat_ = ValueOf(ChatTemplate::Named(
      SourcePath("tests/chat/templates/with_channels.jinja"), {}));
};

TEST_F(ChannelsTest, ReasoningGoesToItsChannelWhereverTheDataHasIt) {
  for (const std::string fields :
       {R"("content": "A", "thinking": "Hm so")",
        R"("content": "A", "reasoning": "Hm so")",
        R"("content": "A", "reasoning_content": "Hm so")",
        R"("content": "<think>\nHm so\n</think>\n\nA")",
        R"("content": "<think>Hm so</think>A", "thinking": "")",
        R"("content": "Hm so", "channel": "analysis"},
           {"role": "assistant", "content": "A", "channel": "final")"}) {
    EXPECT_EQ(LastReply(R"({"role": "assistant", )" + fields + "}"),
              reasoning_ + "<|channel|>final<|message|>A<|return|>")
        << fields;
  }
}

TEST_F(ChannelsTest, ACallIsTrainedWithItsReasoningThroughItsOwnTerminator) {
  const std::string call =
      R"( to=functions.f<|channel|>commentary json<|message|>{"x": "<|end|>"})"
      "<|call|>";
  EXPECT_EQ(LastReply(Calling(R"("content": null)")), call);
  for (const char* fields :
       {R"("thinking": "Hm so")", R"("content": "Hm so")"}) {
    EXPECT_EQ(LastReply(Calling(fields)), reasoning_ + call);
    EXPECT_TRUE(Render(Calling(fields)).findings.empty());
  }
}

TEST_F(ChannelsTest, TextBesideAnAnsweredCallIsDroppedAsReasoning) {
  const TrainingText text = Render(Calling(R"("content": "Let me see.")") + R"(,
      {"role": "tool", "content": "2"}, {"role": "assistant", "content": "A"})");
  EXPECT_EQ(text.trained.size(), 2);
  ASSERT_EQ(text.findings.size(), 1);
  EXPECT_EQ(text.findings[0].kind, Finding::Kind::kNotice);
  EXPECT_EQ(text.findings[0].what,
            "with reasoning that the chat template drops");
}

TEST_F(ChannelsTest, AReplyDoesNotStopWhereItsReasoningEnds) {
  EXPECT_THAT(chat_.stop_texts(),
              testing::ElementsAre("<|return|>", "<|call|>"));
  EXPECT_EQ(chat_.AnswerIn(reasoning_), std::nullopt);
  EXPECT_EQ(chat_.AnswerIn(reasoning_ + "<|channel|>final<|message|>A"), "A");

  const ChatTemplate chatml = ValueOf(ChatTemplate::Named("chatml", {}));
  EXPECT_THAT(chatml.stop_texts(), testing::ElementsAre("<|im_end|>"));
  EXPECT_EQ(chatml.AnswerIn("<think>Hm</think>A"), "<think>Hm</think>A");
}

}  // namespace
}  // namespace lockstep
