#include "model/safetensors.h"

#include "base/random.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

std::string WithHeader(const std::string& json, size_t data_bytes) {
  const uint64_t size = json.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) +
         json + std::string(data_bytes, '\0');
}

TEST(Safetensors, RefusesWhatTheFormatForbids) {
  const auto parse = [](const std::string& file) {
    return ParseSafetensors(file, file.size(), "m.safetensors").status();
  };
  const std::string a =
      R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]})";
  EXPECT_OK(parse(WithHeader(a + "}", 8)));
  EXPECT_TRUE(
      FailsWith(parse(WithHeader(a + "}", 7)), {"m.safetensors", "truncated"}));
  EXPECT_TRUE(FailsWith(parse(WithHeader(a + "}", 9)), {"bytes follow"}));
  EXPECT_TRUE(FailsWith(
      parse(WithHeader(
          a + R"(,"b":{"dtype":"F32","shape":[2],"data_offsets":[4,12]}})",
          12)),
      {"overlap"}));
  EXPECT_TRUE(FailsWith(
      parse(WithHeader(
          R"({"a":{"dtype":"F32","shape":[4611686018427387903,4],"data_offsets":[0,8]}})",
          8)),
      {"shape"}));
  EXPECT_TRUE(FailsWith(
      parse(WithHeader(
          R"({"a":{"dtype":"F8_E4M3","shape":[1],"data_offsets":[0,1]}})", 1)),
      {"F8_E4M3", "unquantized"}));
  EXPECT_TRUE(FailsWith(parse(WithHeader(std::string(1'000'000, '['), 0)),
                        {"levels deep"}));
  EXPECT_TRUE(FailsWith(parse("version https://git-lfs.github.com/spec/v1\n"),
                        {"git lfs pull"}));
  EXPECT_TRUE(FailsWith(parse(std::string(64, '\xFF')), {"does not start as"}));
}

TEST(Safetensors, EveryTruncationIsRefused) {
  const std::string file =
      Contents(SourcePath("tests/golden/qwen3/model.safetensors"));
  Random random(1);
  for (int i = 0; i < 200; ++i) {
    const std::string cut = file.substr(
        0, random.Between(0, i < 100 ? 4000 : std::ssize(file) - 1));
    EXPECT_TRUE(
        FailsWith(ParseSafetensors(cut, cut.size(), "cut"), {"truncated"}))
        << cut.size();
  }
}

}  // namespace
}  // namespace lockstep
