#include <fcntl.h>

#include <cmath>
#include <csignal>
#include <filesystem>
#include <map>

#include "base/allowed_paths.h"
#include "base/durable_file.h"
#include "base/file_pattern.h"
#include "base/half.h"
#include "base/input_file.h"
#include "base/json.h"
#include "base/network.h"
#include "base/nf4.h"
#include "base/random.h"
#include "base/subprocess.h"
#include "base/text.h"
#include "base/text_decoder.h"
#include "base/units.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using testing::ElementsAre;

// Each finite value must survive, and the point between two must go to the even
// one.
void ExpectRoundingToNearestEven(float (*widen)(uint16_t),
                                 uint16_t (*narrow)(float), uint16_t infinity) {
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = widen(bits);
    const float middle = low + (widen(bits + 1) - low) / 2;
    ASSERT_EQ(narrow(low), bits);
    ASSERT_EQ(narrow(-low), bits | 0x8000);
    ASSERT_EQ(narrow(middle), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(narrow(std::nextafter(middle, INFINITY)), bits + 1);
  }
  EXPECT_EQ(narrow(std::numeric_limits<float>::max()), infinity);
  EXPECT_TRUE(std::isnan(widen(narrow(NAN))));
}

TEST(Half, EveryValueRoundsToNearestEven) {
  ExpectRoundingToNearestEven(Bf16ToFloat, FloatToBf16, 0x7F80);
  ExpectRoundingToNearestEven(F16ToFloat, FloatToF16, 0x7C00);
  EXPECT_EQ(F16ToFloat(0x7BFF), 65504);
  EXPECT_EQ(F16ToFloat(1), 0x1p-24F);
  EXPECT_EQ(Bf16ToFloat(0x3FC0), 1.5);
}

TEST(Text, ReadsTheSameHoweverItWasSaved) {
  for (const std::string& saved :
       {std::string("\u00e9\nb"), std::string("\xEF\xBB\xBF\u00e9\r\nb"),
        std::string("\u00e9\rb"), std::string("\xFF\xFE\xE9\0\r\0\n\0b\0", 10),
        std::string("\xFE\xFF\0\xE9\0\n\0b", 8)}) {
    EXPECT_EQ(ValueOf(NormalizeText(saved, "f")), "\u00e9\nb");
  }
  EXPECT_TRUE(FailsWith(NormalizeText("a\nb\xE9", "f.txt"),
                        {"f.txt:2", "0xE9", "UTF-8"}));
}

TEST(FilePattern, TakesFilesFoldersAndGlobsInOrder) {
  const TempFolder folder;
  const std::string b = folder.Write("old [2]/b.txt", "");
  const std::string a = folder.Write("old [2]/a.txt", "");
  const std::string deep = folder.Write("old [2]/sub/c.md", "");
  folder.Write("old [2]/.hidden.txt", "");
  EXPECT_THAT(ValueOf(ExpandFilePattern(folder.Path("old [2]"), 9)),
              ElementsAre(a, b, deep));
  EXPECT_THAT(ValueOf(ExpandFilePattern(folder.Path("old [2]/*.txt"), 9)),
              ElementsAre(a, b));
  EXPECT_THAT(ValueOf(ExpandFilePattern(folder.Path("*/s?b/*"), 9)),
              ElementsAre(deep));
  EXPECT_TRUE(
      FailsWith(ExpandFilePattern(folder.path(), 2), {"too many files"}));
  EXPECT_TRUE(FailsWith(ExpandFilePattern(folder.Path("**/*.md"), 9), {"**"}));
}

TEST(DurableFile, LeavesTheOldContentUntilCommit) {
  const TempFolder folder;
  const std::string path = folder.Write("f", "old");
  {
    DurableFile abandoned = ValueOf(DurableFile::Create(path));
    EXPECT_OK(abandoned.Append("new"));
  }
  EXPECT_EQ(Contents(path), "old");
  EXPECT_THAT(ValueOf(ListFolder(folder.path())), ElementsAre("f"));
  EXPECT_OK(WriteFileDurably(path, "new"));
  EXPECT_EQ(Contents(path), "new");
}

TEST(Subprocess, SaysHowItEnded) {
  EXPECT_EQ(
      ValueOf(Subprocess::Start({.arguments = {"/bin/sh", "-c", "exit 3"}}))
          ->Wait()
          .code,
      3);
  const auto sleeper = ValueOf(Subprocess::Start(
      {.arguments = {"/bin/sleep", "100"}, .supervised = true}));
  sleeper->Signal(SIGTERM);
  sleeper->Signal(SIGKILL);
  EXPECT_EQ(sleeper->Wait().signal, SIGKILL)
      << "a supervised child holds SIGTERM until it asks";
  EXPECT_TRUE(FailsWith(Subprocess::Start({.arguments = {"/no/such/program"}}),
                        {"/no/such/program"}));
}

TEST(HostPort, ParsesAndKnowsLoopback) {
  EXPECT_EQ(ValueOf(HostPort::Parse("[::1]:80")).host, "::1");
  EXPECT_EQ(ValueOf(HostPort::Parse("[::1]:80")).ToString(), "[::1]:80");
  EXPECT_TRUE(ValueOf(HostPort::Parse("127.0.0.2:0")).IsLoopback());
  EXPECT_FALSE(ValueOf(HostPort::Parse("0.0.0.0:1")).IsLoopback());
  for (const char* bad :
       {"host", "host:", ":1", "host:65536", "host:1x", "http://host:1"}) {
    EXPECT_TRUE(FailsWith(HostPort::Parse(bad), {bad, "HOST:PORT"}));
  }
}

TEST(Units, ReadWellAtTheirEdges) {
  EXPECT_EQ(FormatBytes(1023), "0.999 KiB");
  EXPECT_EQ(FormatBytes(int64_t{3} << 29), "1.5 GiB");
  EXPECT_EQ(FormatCount(999.6), "1k");
  EXPECT_EQ(FormatCount(124'439'808), "124M");
  EXPECT_EQ(FormatSeconds(59.7), "1m00s");
  EXPECT_EQ(FormatSeconds(7620), "2h07m");
}

TEST(AllowedPaths, AgreeWithTheKernelOnWhereRandomPathsLead) {
  const TempFolder folder;
  const std::string root = std::filesystem::canonical(folder.path());
  for (const char* name : {"in/deep/file", "in-not/deep/file"})
    folder.Write(name, "");
  for (const auto& [link, target] : {std::pair{"in/out", "../in-not/deep"},
                                     {"in/deep/out", "../.."},
                                     {"in-not/deep/in", "../../in"},
                                     {"in/file", "deep/file"}})
    std::filesystem::create_symlink(target, folder.Path(link));
  const AllowedPaths allowed({folder.Path("in")});
  constexpr std::array kParts = {"in",  "in-not", "deep", "file",
                                 "out", "..",     "."};
  Random random(1);
  std::map<bool, int> verdicts;
  for (int i = 0; i < 5000; ++i) {
    std::string path = folder.Path("in");
    for (int64_t depth = random.Between(1, 5); depth > 0; --depth)
      path = JoinPath(path, kParts[random.Between(0, kParts.size() - 1)]);
    const auto fd = OpenFile(path, O_PATH);
    if (!fd.ok()) continue;
    const bool inside = (std::filesystem::canonical(path) / "")
                            .string()
                            .starts_with(root + "/in/");
    ASSERT_EQ(allowed.Check(path).ok(), inside) << path;
    ASSERT_EQ(allowed.CheckOpened(fd->get(), path).ok(), inside) << path;
    ++verdicts[inside];
  }
  EXPECT_GT(std::min(verdicts[true], verdicts[false]), 100);
}

TEST(Text, ControlsBecomeEscapes) {
  const std::string text = "a\tb\n\x1b\xC2\x9B\xE2\x80\xAE\xFF\u00e9";
  EXPECT_EQ(Printable(text), "a\tb\n\\x1b\\x9b\\u202e\uFFFD\u00e9");
  EXPECT_EQ(OneLine(text), "a\\x09b\\n\\x1b\\x9b\\u202e\uFFFD\u00e9");
  EXPECT_EQ(Excerpt("ab\u00e9", 3), "ab...");
}

TEST(InputFile, ReadsOnWhenMovedButNotWhenWrittenTo) {
  const TempFolder folder;
  const InputFile file =
      ValueOf(InputFile::Open(folder.Write("a", "0123456789")));
  std::filesystem::rename(folder.Path("a"), folder.Path("b"));
  folder.Write("a", "another");
  EXPECT_EQ(ValueOf(file.Read({7, 99})), "789");
  std::filesystem::resize_file(folder.Path("b"), 5);
  for (const Range bytes : {Range{0, 2}, Range{7, 9}}) {
    const absl::Status status =
        WithContext("step 3", file.Read(bytes).status());
    EXPECT_TRUE(FailsWith(status, {"/a changed"}));
    EXPECT_EQ(BlameOf(status), Blame::kNobody);
  }
}

TEST(Nf4, CodesAndScalesAreThoseOfBitsandbytes) {
  const Json want =
      ValueOf(ReadJsonObject(SourcePath("tests/golden/nf4.json")));
  const std::vector<float> values = want["values"];
  std::vector<uint8_t> codes(want["codes"].size());
  std::vector<float> scales(want["scales"].size());
  QuantizeNf4(values, codes.data(), scales.data());
  EXPECT_EQ(Json(codes), want["codes"]);
  EXPECT_EQ(Json(scales), want["scales"]);
}

TEST(SystemError, OnlyAWantOfMemoryIsAnExhaustedResource) {
  for (const int number : {ENOMEM, ENOSPC, EDQUOT, EMFILE}) {
    errno = number;
    EXPECT_EQ(absl::IsResourceExhausted(SystemError("write", "file")),
              number == ENOMEM);
  }
}

}  // namespace
}  // namespace lockstep
