// Over generated records and templates, a part is reported if and only if the
// template was made to drop it.
#include <map>
#include <set>

#include "base/json.h"
#include "base/random.h"
#include "data/chat/chat_template.h"
#include "data/records/record_parser.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

enum class Treatment : uint8_t {
  kPrinted,
  kTrimmed,
  kEscaped,
  kDropped,
  kOnlyInLastTurn,
  kCutShort
};

// By the words that a finding has for the part.
using Treatments = std::map<std::string, Treatment>;

constexpr std::array kPartNames = {
    "a system prompt", "a user's message", "an answer", "reasoning",
    "a tool call",     "a tool's result",  "tools"};

std::string Print(const std::string& text, Treatment treatment) {
  switch (treatment) {
    case Treatment::kPrinted:
      return "{{ " + text + " }}";
    case Treatment::kTrimmed:
      return "{{ " + text + " | trim }}";
    case Treatment::kEscaped:
      return "{{ (" + text + " | tojson(ensure_ascii=true))[1:-1] }}";
    case Treatment::kOnlyInLastTurn:
      return "{{ " + text + " if is_last }}";
    case Treatment::kCutShort:
      return "{{ " + text + ".rstrip()[:-1] }}";
    default:
      return "";
  }
}

std::string TemplateFor(const Treatments& how) {
  const auto print = [&](const std::string& text, const char* part) {
    return Print(text, how.at(part));
  };
  return "{% for t in tools or [] %}" + print("t.name", "tools") +
         ";{% endfor %}{% for m in messages %}{% set is_last = loop.last %}<{{ "
         "m.role }}>"
         "{% if m.role == 'system' %}" +
         print("m.content", "a system prompt") + "{% elif m.role == 'user' %}" +
         print("m.content", "a user's message") +
         "{% elif m.role == 'tool' %}" + print("m.content", "a tool's result") +
         "{% else %}{% if m.reasoning_content %}" +
         print("m.reasoning_content", "reasoning") + "|{% endif %}" +
         print("m.content", "an answer") +
         "{% for c in m.tool_calls %}|{{ c.name }}|" +
         print("c.arguments.x", "a tool call") +
         "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt "
         "%}<assistant>{% endif %}";
}

class RecordMaker {
 public:
  RecordMaker(const Treatments& how, Random& random)
      : how_(how), random_(random) {}

  Json Make() {
    Json record;
    Json& messages = record["messages"];
    if (Chance()) record["tools"].push_back({{"name", Text("tools", false)}});
    if (Chance()) messages.push_back(Turn("system", "a system prompt", false));
    for (int64_t left = random_.Between(1, 3); left > 0; --left) {
      messages.push_back(Turn("user", "a user's message", false));
      if (Chance()) {
        messages.push_back(Answer(false));
        messages.back()["tool_calls"].push_back(
            {{"name", "f"},
             {"arguments", {{"x", Text("a tool call", false)}}}});
        messages.push_back(Turn("tool", "a tool's result", false));
      }
      messages.push_back(Answer(left == 1));
    }
    return record;
  }

  const std::set<std::string>& lost() const { return lost_; }

 private:
  bool Chance() { return random_.Between(0, 1) == 1; }

  // From so few words that parts often say the same as each other, or as the
  // template. Each ends in a letter that nothing after it has.
  std::string Text(const std::string& part, bool in_last_turn) {
    constexpr std::array kPieces = {"user", "end",  " ", "\n",    "\"",
                                    "é",    "日本", "7", "<end>", "\\"};
    const Treatment how = how_.at(part);
    if (how == Treatment::kDropped || how == Treatment::kCutShort ||
        (how == Treatment::kOnlyInLastTurn && !in_last_turn))
      lost_.insert(part);
    std::string text;
    for (int64_t count = random_.Between(0, 4); count > 0; --count)
      text += kPieces[random_.Between(0, kPieces.size() - 1)];
    return text +
           (how == Treatment::kCutShort
                ? " qz" + std::to_string(++serial_) + "q"
                : "k") +
           (Chance() ? " \n" : "");
  }

  Json Turn(const char* role, const char* part, bool last) {
    return {{"role", role}, {"content", Text(part, last)}};
  }

  Json Answer(bool last) {
    Json turn = Turn("assistant", "an answer", last);
    if (Chance())
      turn[std::string(kReasoningKeys[random_.Between(0, 2)])] =
          Text("reasoning", last);
    return turn;
  }

  const Treatments& how_;
  Random& random_;
  std::set<std::string> lost_;
  int serial_ = 0;
};

TEST(LostParts, NoneDisappearsUnreportedAndNoneIsReportedFalsely) {
  Random random(13);
  int records = 0;
  int with_losses = 0;
  for (int trial = 0; trial < 150; ++trial) {
    Treatments how;
    for (const char* part : kPartNames)
      how[part] = static_cast<Treatment>(
          random.Between(0, random.Between(0, 2) == 0 ? 5 : 2));
    const auto chat = ChatTemplate::Parse(TemplateFor(how), "made.jinja", {});
    if (how["an answer"] >= Treatment::kDropped) {
      EXPECT_TRUE(FailsWith(chat, {"does not print each assistant message"}));
      continue;
    }
    ASSERT_OK(chat);
    for (int i = 0; i < 10; ++i, ++records) {
      RecordMaker maker(how, random);
      const std::string record = maker.Make().dump();
      Findings findings;
      const Example example =
          ValueOf(ParseRecord({.bytes = record}, {}, "made.jsonl", findings));
      const TrainingText text =
          ValueOf(chat->RenderForTraining(std::get<Conversation>(example)));
      findings.insert(findings.end(), text.findings.begin(),
                      text.findings.end());
      std::set<std::string> reported;
      bool refused = false;
      for (const Finding& finding : findings) {
        refused = refused || finding.kind == Finding::Kind::kRefusal;
        for (const char* part : kPartNames) {
          if (finding.what.find(part) != std::string::npos)
            reported.insert(part);
        }
      }
      ASSERT_EQ(reported, maker.lost()) << TemplateFor(how) << "\n"
                                        << record << "\n"
                                        << text.text;
      ASSERT_EQ(refused, maker.lost().contains("a tool call"));
      ASSERT_EQ(findings.empty(), reported.empty());
      with_losses += reported.empty() ? 0 : 1;
    }
  }
  EXPECT_GT(with_losses, records / 4);
  EXPECT_LT(with_losses, records * 3 / 4);
}

}  // namespace
}  // namespace lockstep
