#include <array>
#include <filesystem>

#include "tests/data/reading.h"

namespace lockstep {
namespace {

class TokenCache : public ReadingTest {
 protected:
  // Each has about 60 tokens, as a completion or as either answer of a pair.
  static std::string ShortRecords(bool pairs) {
    std::string text;
    for (int i = 0; i < 100; ++i) {
      text += fmt::format(
          pairs ? fmt::runtime(R"({{"prompt": "{:x<50}", "chosen": "yes", )"
                               R"("rejected": "no"}})")
                : fmt::runtime(R"({{"prompt": "{:x<50}", "completion": "a"}})"),
          i);
    }
    return text;
  }

  // The path of its entry.
  static std::string EntryOf(const JobData& data) {
    return data.train_sources.at(0).stream->files().at(0).file.path();
  }
  std::string Tokenize(const std::string& text, const std::string& name) {
    return EntryOf(ValueOf(Open(text, name)));
  }

  double BytesForEachToken(bool pairs) {
    const OpenSource source =
        ValueOf(Open(ShortRecords(pairs))).train_sources.at(0);
    return static_cast<double>(source.stream->files().at(0).file.size()) /
           static_cast<double>(source.counts->tokens);
  }
};

TEST_F(TokenCache, HoldsNoPadding) {
  Set("data { sequence_length: 4096 packing: false }");
  EXPECT_LT(BytesForEachToken(/*pairs=*/false), 4.5);
  Set("training { objective: OBJECTIVE_DPO }");
  EXPECT_LT(BytesForEachToken(/*pairs=*/true), 4.5);
}

TEST_F(TokenCache, IsPrivateToItsUser) {
  namespace fs = std::filesystem;
  const auto mode_of = [](const fs::path& path) {
    return static_cast<int>(fs::status(path).permissions());
  };
  ASSERT_OK(Open(ShortRecords(/*pairs=*/false)).status());
  EXPECT_EQ(mode_of(folder_.Path("cache")), 0700);
  // As an earlier release left it.
  fs::permissions(folder_.Path("cache/tokens"), fs::perms{0755});
  ASSERT_OK(Open(R"({"prompt": "a", "completion": "b"})", "b.jsonl").status());
  EXPECT_EQ(mode_of(folder_.Path("cache/tokens")), 0700);
  std::vector<int> modes;
  for (const auto& file : fs::directory_iterator(folder_.Path("cache/tokens")))
    modes.push_back(mode_of(file));
  EXPECT_EQ(modes, std::vector(4, 0600));
}

TEST_F(TokenCache, DropsAnEditedFilesFormerTokensUnlessAJobUsesThem) {
  std::string text = ShortRecords(/*pairs=*/false);
  const std::string other = Tokenize(text + text, "other.jsonl");
  const JobData live = ValueOf(Open(text));
  const std::string not_ours = folder_.Write("cache/tokens/notes.txt", "");
  folder_.Write("cache/tokens/v2-0123456789abcdef", "An older format.");
  folder_.Write("cache/tokens/v3-0123456789abcdef.partial", "Killed.");
  std::string last;
  for (int edit = 0; edit < 5; ++edit) {
    text += R"({"prompt": "a", "completion": "b"})";
    last = Tokenize(text, "a.jsonl");
  }
  std::vector<std::string> want = {FileName(not_ours)};
  for (const std::string& entry : {other, EntryOf(live), last})
    want.insert(want.end(), {FileName(entry), FileName(entry) + ".lock"});
  EXPECT_THAT(ValueOf(ListFolder(folder_.Path("cache/tokens"))),
              testing::UnorderedElementsAreArray(want));
}

TEST_F(TokenCache, DropsTheLeastRecentlyUsedPastItsBound) {
  namespace fs = std::filesystem;
  const auto tokenize = [&](char letter) {
    return Tokenize(std::string(10'000, letter), letter + std::string(".txt"));
  };
  const JobData live = ValueOf(Open(std::string(10'000, 'z'), "z.txt"));
  const std::array entries = {EntryOf(live), tokenize('a'), tokenize('b'),
                              tokenize('c')};
  for (int i = 0; i < std::ssize(entries); ++i)
    fs::last_write_time(entries[i] + ".lock", fs::file_time_type::clock::now() -
                                                  std::chrono::hours(9 - i));
  tokenize('a');
  const double entry_gib =
      static_cast<double>(fs::file_size(entries[0])) / 0x1p30;
  {
    const ScopedVariable bound("LOCKSTEP_CACHE_GIB",
                               fmt::format("{}", 3.5 * entry_gib));
    tokenize('d');
  }
  std::vector<bool> kept(entries.size());
  std::transform(entries.begin(), entries.end(), kept.begin(), PathExists);
  EXPECT_THAT(kept, testing::ElementsAre(true, true, false, true));
  const ScopedVariable bound("LOCKSTEP_CACHE_GIB", "a lot");
  EXPECT_TRUE(FailsWith(Open("new", "e.txt").status(), {"LOCKSTEP_CACHE_GIB"}));
}

}  // namespace
}  // namespace lockstep
