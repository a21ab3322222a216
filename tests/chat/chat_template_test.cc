#include "data/chat/chat_template.h"

#include <thread>

#include "base/random.h"
#include "data/jinja/value_printer.h"
#include "tests/chat/chat_cases.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;

TemplateInputs Tokens() { return {.bos = "<s>", .eos = "</s>"}; }

ChatTemplate Named(const std::string& name) {
  return ValueOf(ChatTemplate::Named(name, Tokens()));
}

absl::StatusOr<ChatTemplate> Parse(const std::string& source) {
  return ChatTemplate::Parse(source, "t.jinja", Tokens());
}

std::string SourceOf(const std::string& name) {
  return Contents(SourcePath("tests/chat/templates/" + name + ".jinja"));
}

// Turns the comments that mark a reply into {% generation %} tags.
std::string WithGenerationTags(std::string source) {
  for (const std::string word : {"generation", "endgeneration"}) {
    const std::string comment = "{#- " + word + " #}";
    source.replace(source.find(comment), comment.size(), "{%- " + word + " %}");
  }
  return source;
}

std::vector<std::string> Trained(const ChatTemplate& chat,
                                 const Conversation& conversation) {
  const TrainingText rendered = ValueOf(chat.RenderForTraining(conversation));
  std::vector<std::string> parts;
  parts.reserve(rendered.trained.size());
  for (const Range& span : rendered.trained) {
    parts.push_back(rendered.text.substr(span.begin, span.size()));
  }
  return parts;
}

Conversation TwoExchanges() {
  return {{{"user", "Hi"},
           {"assistant", "Hi"},
           {"user", "And?"},
           {"assistant", "Bye"}}};
}

Conversation WithToolCall() {
  const Value fields = ValueOf(ParseValue(
      R"({"tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]})",
      "fields"));
  return {{{"user", "Go"}, {"assistant", "", fields}, {"tool", "2"}}};
}

class GoldenTest : public ::testing::TestWithParam<std::string> {
 protected:
  static void ExpectGoldenOutput(const ChatTemplate& chat) {
    const std::vector<Value> rows = ValueOf(ParseCases(
        Contents(SourcePath("tests/chat/golden/" + GetParam() + ".jsonl"))));
    ASSERT_FALSE(rows.empty());
    for (const Value& row : rows) {
      SCOPED_TRACE(row["text"].text());
      const Conversation conversation = ConversationOf(row);
      EXPECT_EQ(ValueOf(chat.Render(conversation,
                                    row["add_generation_prompt"].Truth())),
                row["text"].text());
      std::vector<Range> want;
      for (const Value& span : row["trained"].items()) {
        want.push_back({span.items()[0].integer(), span.items()[1].integer()});
      }
      EXPECT_EQ(ValueOf(chat.RenderForTraining(conversation)).trained, want);
    }
  }
};

TEST_P(GoldenTest, FindsUnaidedTheSpansThatTransformersIsToldOf) {
  ExpectGoldenOutput(ValueOf(Parse(SourceOf(GetParam()))));
}

TEST_P(GoldenTest, MatchesTransformersWithGenerationTags) {
  ExpectGoldenOutput(ValueOf(Parse(WithGenerationTags(SourceOf(GetParam())))));
}

TEST_P(GoldenTest, LeavesOutUntrainedTurns) {
  const std::string source = SourceOf(GetParam());
  for (const std::string& variant : {source, WithGenerationTags(source)}) {
    const ChatTemplate chat = ValueOf(Parse(variant));
    Conversation conversation = TwoExchanges();
    const std::vector<std::string> both = Trained(chat, conversation);
    conversation.messages[1].trained = false;
    EXPECT_THAT(Trained(chat, conversation), ElementsAre(both.at(1)));
  }
}

INSTANTIATE_TEST_SUITE_P(Templates, GoldenTest,
                         ::testing::Values("brackets", "headers", "reasoning",
                                           "with_channels"),
                         [](const auto& test) { return test.param; });

TEST(ChatTemplateTest, ProbesTheEndOfTurn) {
  EXPECT_EQ(Named("chatml").end_of_turn(), "<|im_end|>");
  EXPECT_EQ(Named("plain").end_of_turn(), "</s>");
  EXPECT_EQ(ValueOf(Parse(SourceOf("brackets"))).end_of_turn(), "</s>");
  EXPECT_EQ(ValueOf(Parse(SourceOf("reasoning"))).end_of_turn(), "<|over|>");
}

TEST(ChatTemplateTest, PlainUsesOrdinaryTextAndEos) {
  const ChatTemplate chat = Named("plain");
  EXPECT_EQ(ValueOf(chat.RenderForTraining(TwoExchanges())).text,
            "User:\nHi\n\nAssistant:\nHi</s>\n"
            "User:\nAnd?\n\nAssistant:\nBye</s>\n");
  EXPECT_THAT(Trained(chat, TwoExchanges()), ElementsAre("Hi</s>", "Bye</s>"));
  EXPECT_EQ(ValueOf(chat.Render({{{"user", "Hi"}}}, true)),
            "User:\nHi\n\nAssistant:\n");
  EXPECT_TRUE(FailsWith(ChatTemplate::Named("plain", {}), {"eos_token"}));
}

TEST(ChatTemplateTest, ChatMlTrainsToolCallsButNotResults) {
  EXPECT_THAT(Trained(Named("chatml"), WithToolCall()),
              ElementsAre("<tool_call>\n{\"name\": \"f\", \"arguments\": "
                          "{\"x\": 1}}\n</tool_call><|im_end|>"));
}

TEST(ChatTemplateTest, SpansAreRightWhateverTheMessagesSay) {
  const std::vector<std::string> phrases = {
      "", "Hi", " ", "\n", "é", "<|im_end|>", "<|im_start|>assistant\n"};
  const std::vector<std::string> roles = {"system", "user", "assistant"};
  const ChatTemplate chat = Named("chatml");
  Random random(7);
  for (int trial = 0; trial < 500; ++trial) {
    Conversation conversation;
    TrainingText want;
    for (int64_t turns = random.Between(1, 6); turns > 0; --turns) {
      const std::string& role = roles[random.Between(0, 2)];
      std::string content = phrases[random.Between(0, 6)];
      content += phrases[random.Between(0, 6)];
      conversation.messages.push_back({role, content});
      want.text += "<|im_start|>" + role + "\n";
      const int64_t begin = std::ssize(want.text);
      want.text += content + "<|im_end|>";
      if (role == "assistant") {
        want.trained.push_back({begin, std::ssize(want.text)});
      }
      want.text += "\n";
    }
    const TrainingText got = ValueOf(chat.RenderForTraining(conversation));
    ASSERT_EQ(got.text, want.text);
    ASSERT_EQ(got.trained, want.trained) << got.text;
  }
}

TEST(ChatTemplateTest, FindsAHeaderThatIsNeverPromptedWith) {
  const ChatTemplate chat = ValueOf(
      Parse("{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token "
            "}}\n{% endfor %}"));
  EXPECT_THAT(Trained(chat, TwoExchanges()),
              ElementsAre(" Hi</s>", " Bye</s>"));
}

TEST(ChatTemplateTest, IncludesATerminatorPrintedAfterTheLoop) {
  const ChatTemplate chat = ValueOf(
      Parse("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
            "{{ '[assistant]' if add_generation_prompt else eos_token }}"));
  EXPECT_THAT(Trained(chat, TwoExchanges()), ElementsAre("Hi", "Bye</s>"));
}

TEST(ChatTemplateTest, TrainsTheNextTurnsTagWhereNothingElseEndsATurn) {
  const ChatTemplate chat =
      ValueOf(Parse("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% "
                    "endfor %}{{ '<assistant>' if add_generation_prompt }}"));
  EXPECT_THAT(Trained(chat, TwoExchanges()),
              ElementsAre("Hi<user>", "Bye<user>"));
}

TEST(ChatTemplateTest, GivesTypedPartsToATemplateThatReadsNothingElse) {
  const ChatTemplate chat = ValueOf(
      Parse("{% for m in messages %}[{{ m.role }}]{% for p in m.content %}{{ "
            "p.text }}{% endfor %}{{ eos_token }}{% endfor %}"));
  EXPECT_THAT(Trained(chat, TwoExchanges()), ElementsAre("Hi</s>", "Bye</s>"));
}

TEST(ChatTemplateTest, TrainsAnAnswerThatFollowsAResultWithNoHeader) {
  const ChatTemplate chat =
      ValueOf(Parse("{% for m in messages %}{{ '=' if loop.previtem and "
                    "loop.previtem.role == 'tool' else '[' + m.role + ']' }}"
                    "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls "
                    "}}{{ eos_token }}{% endfor %}"));
  Conversation conversation = WithToolCall();
  conversation.messages.push_back({"assistant", "Two"});
  EXPECT_EQ(Trained(chat, conversation).back(), "Two</s>");
}

TEST(ChatTemplateTest, IncludesALastTerminatorThatDiffers) {
  const ChatTemplate chat =
      ValueOf(Parse("{% for m in messages %}[{{ m.role }}]{{ m.content }}"
                    "{{ eos_token if loop.last and m.role != 'user' else 'y' }}"
                    "{% endfor %}"));
  EXPECT_THAT(Trained(chat, TwoExchanges()), ElementsAre("Hiy", "Bye</s>"));
}

TEST(ChatTemplateTest, GenerationTagsWinOverTheLayout) {
  const ChatTemplate chat =
      ValueOf(Parse("{% for m in messages %}{% generation %}{{ m.content }}"
                    "{% endgeneration %};{% endfor %}"));
  EXPECT_THAT(Trained(chat, TwoExchanges()),
              ElementsAre("Hi", "Hi", "And?", "Bye"));
}

TEST(ChatTemplateTest, RendersAVeryLongConversationWithinItsBudget) {
  Conversation conversation;
  for (int i = 0; i < 50'000; ++i) {
    conversation.messages.push_back({i % 2 == 0 ? "user" : "assistant", "Hi"});
  }
  conversation.messages.back().content = std::string(20 << 20, 'a');
  const TrainingText got =
      ValueOf(Named("chatml").RenderForTraining(conversation));
  ASSERT_EQ(got.trained.size(), 25'000);
  EXPECT_EQ(got.trained.back().size(), (20 << 20) + 10);
}

TEST(ChatTemplateTest, ThreadsShareOneTemplate) {
  const ChatTemplate chat = ValueOf(Parse(SourceOf("reasoning")));
  const auto work = [&] {
    for (int i = 0; i < 200; ++i) {
      EXPECT_THAT(
          Trained(chat, TwoExchanges()),
          ElementsAre("Hi<|over|>", "<think>\n\n</think>\nBye<|over|>"));
    }
  };
  const std::jthread other(work);
  work();
}

TEST(ChatTemplateTest, RefusesATemplateThatCannotTrain) {
  EXPECT_TRUE(FailsWith(Parse("{{ messages | tojson }}"),
                        {"t.jinja", "{% generation %}"}));
  EXPECT_TRUE(
      FailsWith(Parse("{% for m in messages %}{{ m.content }}{% endfor %}"),
                {"t.jinja", "learn to stop"}));
}

TEST(ChatTemplateTest, RefusesWhatTheTemplateWouldDrop) {
  const ChatTemplate chat = ValueOf(
      Parse("{% for m in messages if m.content != 'Bye' %}{{ m.content }};"
            "{% endfor %}"));
  EXPECT_TRUE(FailsWith(chat.RenderForTraining(WithToolCall()),
                        {"message 2", "tool calls"}));
  EXPECT_TRUE(FailsWith(chat.RenderForTraining(TwoExchanges()), {"message 4"}));
}

TEST(ChatTemplateTest, LoadsFromAFolderInOrderOfPrecedence) {
  const TempFolder folder;
  const auto load = [&] { return ChatTemplate::Load(folder.path(), Tokens()); };
  const auto configure = [&](const std::string& entry) {
    folder.Write("tokenizer_config.json", "{\"chat_template\": " + entry + "}");
  };
  const std::string quoted = *PrintJson(Value::String(SourceOf("headers")));
  EXPECT_FALSE(ValueOf(load()).has_value());
  configure("null");
  EXPECT_FALSE(ValueOf(load()).has_value());
  configure(quoted);
  EXPECT_EQ(ValueOf(load())->source(), SourceOf("headers"));
  configure(R"([{"name": "rag", "template": "x"}])");
  EXPECT_TRUE(FailsWith(load(), {"tokenizer_config.json", "default"}));
  configure(R"([{"name": "rag"}, {"name": "default", "template": )" + quoted +
            "}]");
  EXPECT_EQ(ValueOf(load())->source(), SourceOf("headers"));
  const std::string path =
      folder.Write("chat_template.jinja", SourceOf("brackets"));
  EXPECT_EQ(ValueOf(load())->source(), SourceOf("brackets"));
  EXPECT_EQ(Named(path).source(), SourceOf("brackets"));
}

TEST(ChatTemplateTest, ListsTheNamesWhenOneIsUnknown) {
  EXPECT_TRUE(FailsWith(ChatTemplate::Named("chatlm", Tokens()),
                        {"chatlm", "chatml, plain"}));
}

}  // namespace
}  // namespace lockstep
