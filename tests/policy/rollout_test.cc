#include <cmath>
#include <functional>

#include "data/rollouts/rollout_file.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

constexpr const char* kSoundLine =
    R"({"prompt_ids": [1, 2], "completion_ids": [3, 9], "logprobs": [-0.5, -1], "advantage": 0.25})"
    "\n";

absl::StatusOr<Rollouts> ReadText(const std::string& text) {
  const TempFolder folder;
  return ReadRolloutFile(folder.Write("step", text));
}

absl::StatusOr<std::string> CheckAll(const Rollouts& rollouts) {
  RolloutChecker checker({.vocab_size = 10, .sequence_length = 4});
  RETURN_IF_ERROR(checker.Add(rollouts));
  return checker.Finish();
}

// Of two sound rollouts, the second of which is changed.
absl::StatusOr<std::string> CheckChanged(
    const std::function<void(v1::Rollout&)>& change) {
  Rollouts rollouts = ValueOf(ReadText(std::string(kSoundLine) + kSoundLine));
  change(rollouts[1]);
  return CheckAll(rollouts);
}

TEST(RolloutFileTest, TakesOneAdvantageOrAListAndIgnoresOtherKeys) {
  const Rollouts rollouts = ValueOf(ReadText(
      std::string(kSoundLine) +
      R"({"prompt_ids": [1], "completion_ids": [3, 4], "logprobs": [0, -2], "advantage": [1, -3], "reward": 1})"));
  ASSERT_EQ(rollouts.size(), 2);
  EXPECT_THAT(rollouts[0].completion_ids(), testing::ElementsAre(3, 9));
  EXPECT_THAT(rollouts[0].logprobs(), testing::ElementsAre(-0.5, -1));
  EXPECT_EQ(AdvantageAt(rollouts[0], 1), 0.25);
  EXPECT_EQ(AdvantageAt(rollouts[1], 1), -3);
}

TEST(RolloutFileTest, NamesTheLineAndTheValueThatIsOfTheWrongKind) {
  for (const auto& [from, to, complaint] :
       {std::array<std::string, 3>{"[3, 9]", "[3, 9.5]", "completion_ids[1]"},
        {"[3, 9]", "[3, 4294967299]", "completion_ids[1]"},
        {"[1, 2]", "\"ab\"", "prompt_ids is \"ab\""},
        {"-1]", "null]", "logprobs[1] is null"},
        {"-1]", "-1e39]", "finite"},
        {"-1]", "-Infinity]", "finite"},
        {"0.25", "NaN", "finite"},
        {"0.25", "true", "advantage is true"},
        {"logprobs", "log_probs", "logprobs is missing"}}) {
    std::string line = kSoundLine;
    line.replace(line.find(from), from.size(), to);
    EXPECT_TRUE(FailsWith(ReadText(kSoundLine + ("\n" + line)),
                          {"step:3", "rollout 2", complaint}));
  }
}

TEST(RolloutCheckerTest, NamesTheRolloutAndItsFault) {
  using Change = std::function<void(v1::Rollout&)>;
  for (const auto& [change, complaint] :
       {std::pair<Change, std::string>{[](auto& r) { r.set_prompt_ids(1, -1); },
                                       "prompt_ids[1] is -1"},
        {[](auto& r) { r.set_completion_ids(0, 10); },
         "completion_ids[0] is 10"},
        {[](auto& r) { r.clear_prompt_ids(); }, "prompt_ids is empty"},
        {[](auto& r) { r.clear_completion_ids(); }, "completion_ids is empty"},
        {[](auto& r) { r.add_logprobs(0); }, "logprobs has 3 values"},
        {[](auto& r) { r.clear_advantage(); }, "advantage has 0 values"},
        {[](auto& r) { r.set_logprobs(1, -INFINITY); }, "logprobs[1] is -inf"},
        {[](auto& r) { r.set_advantage(0, NAN); }, "advantage[0] is nan"},
        {[](auto& r) { r.add_prompt_ids(0); }, "data.sequence_length is 4"}})
    EXPECT_TRUE(FailsWith(CheckChanged(change), {"rollout 2", complaint}));
  EXPECT_TRUE(FailsWith(CheckAll({}), {"at least one rollout"}));
}

TEST(RolloutCheckerTest, ChecksumFollowsEveryValueButNotHowTheyWereSent) {
  const std::string same = ValueOf(CheckChanged([](auto&) {}));
  RolloutChecker in_two({.vocab_size = 10, .sequence_length = 4});
  ASSERT_OK(in_two.Add(ValueOf(ReadText(kSoundLine))));
  ASSERT_OK(in_two.Add(ValueOf(ReadText(kSoundLine))));
  EXPECT_EQ(ValueOf(in_two.Finish()), same);
  for (const auto& change : std::vector<std::function<void(v1::Rollout&)>>{
           [](auto& r) { r.set_prompt_ids(0, 0); },
           [](auto& r) { r.set_completion_ids(0, 0); },
           [](auto& r) { r.set_logprobs(0, 0); },
           [](auto& r) { r.set_advantage(0, 0); }})
    EXPECT_NE(ValueOf(CheckChanged(change)), same);
}

TEST(FiguresTest, NeedPlainNamesAndFiniteValues) {
  const auto check = [](const std::string& name, double value) {
    Figures figures;
    figures[name] = value;
    return CheckFigures(figures);
  };
  EXPECT_OK(check("reward.mean_2", -1));
  EXPECT_TRUE(FailsWith(check("a\"b", 1), {"needs a name"}));
  EXPECT_TRUE(FailsWith(check("", 1), {"needs a name"}));
  EXPECT_TRUE(FailsWith(check("reward", NAN), {"reward", "finite"}));
}

}  // namespace
}  // namespace lockstep
