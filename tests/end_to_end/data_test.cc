// Users' own files through `preview`, `tokenize`, `plan` and an export.
#include <filesystem>

#include "tests/end_to_end/command.h"

namespace lockstep {
namespace {

using OwnData = JobTest;

TEST_F(OwnData, PreviewMarksTrainedTokensAndCountsWhatIsLost) {
  const std::string data = folder_.Write(
      "pairs.jsonl",
      fmt::format("{{\"q\": \"2+2=\", \"a\": \"4\"}}\n{{\"q\": \"{0}\", \"a\": "
                  "\"b\"}}\n{{\"q\": \"c\", \"a\": \"{0}\"}}\n",
                  std::string(30, 'x')));
  const Result result = Lockstep(With(
      "preview", {"data.tokenizer=bytes", "training={steps: null, epochs: 1}",
                  "data.train={path: '" + data +
                      "', fields: {prompt: q, completion: a}}"}));
  ASSERT_TRUE(Succeeded(result));
  EXPECT_TRUE(
      Mentions(result.out, {"2+2=[[4\\x00]]",
                            "1 example longer than the sequence length of 24, "
                            "and cut to it; the first is at " +
                                data + ":3",
                            "1 example with nothing to train in the first 24 "
                            "tokens, and left out; the first is at " +
                                data + ":2"}));
  EXPECT_THAT(result.out, testing::ContainsRegex("trained tokens +25\n"));
}

TEST_F(OwnData, TokenizeWritesLlmcsLayoutHoweverTheTextWasSaved) {
  folder_.Write("corpus/a.txt", "\xEF\xBB\xBFhi\r\n");
  folder_.Write("corpus/b.jsonl",
                "{\"text\": \"y\"}\n\n{\"text\": \"\"}\n{\"text\": \"z\"}");
  const Result result =
      Lockstep({"tokenize", "--tokenizer", "bytes", folder_.Path("corpus"),
                "--output", folder_.Path("t.bin")});
  EXPECT_TRUE(
      Exited(result, 0, {"8 tokens from 3 documents", "1 empty document"}));
  std::string want(1024, '\0');
  want.replace(0, 9, std::string("\x88\xD8\x34\x01\x01\0\0\0\x08", 9));
  EXPECT_EQ(Contents(folder_.Path("t.bin")),
            want + std::string("h\0i\0\n\0\0\0y\0\0\0z\0\0\0", 16));
  EXPECT_TRUE(Exited(
      Lockstep({"tokenize", "--tokenizer", "bytes", Golden("chats.jsonl"),
                "--output", folder_.Path("t.bin")}),
      1, {"chats.jsonl:1"}));
  EXPECT_EQ(Contents(folder_.Path("t.bin")).size(), 1040);
}

TEST_F(OwnData, ACorpusIsTokenizedOnceAndAgainOnlyIfItChanges) {
  const auto entries = [&] {
    std::map<std::string, std::filesystem::file_time_type> times;
    for (const auto& entry :
         std::filesystem::directory_iterator(folder_.Path("cache/tokens"))) {
      if (entry.path().extension() != ".lock")
        times[entry.path()] = entry.last_write_time();
    }
    return times;
  };
  const std::string text(500, 'a');
  ASSERT_TRUE(Succeeded(Run({"data.train=" + folder_.Write("a.txt", text),
                             "data.tokenizer=bytes", "resources.workers=3"})));
  const auto first = entries();
  ASSERT_EQ(first.size(), 1);
  const Arguments moved = With(
      "preview",
      {"data.train=" + folder_.Write("b.txt", text), "data.tokenizer=bytes"});
  const Result before = Lockstep(moved);
  EXPECT_EQ(entries(), first);

  std::filesystem::resize_file(first.begin()->first, 1000);
  EXPECT_EQ(Lockstep(moved).out, before.out) << "a damaged entry is made again";
  folder_.Write("b.txt", text + "b");
  EXPECT_NE(Lockstep(moved).out, before.out);
  ASSERT_EQ(entries().size(), 1) << "the former contents' entry is pruned";
  EXPECT_NE(entries().begin()->first, first.begin()->first);
}

TEST_F(OwnData, AChatExportCarriesItsTemplateAndStopsAtItsEndOfTurn) {
  std::string chats;
  for (int i = 0; i < 40; ++i)
    chats += "{\"instruction\": \"Hi\", \"output\": \"Hello!\"}\n";
  ASSERT_TRUE(Exited(Run({"model={path: null, preset: tiny}",
                          "data.train=" + folder_.Write("a.jsonl", chats),
                          "data.sequence_length=48", "training.steps=40"}),
                     0, {"`plain`"}));
  const std::string model = folder_.Path("out/model");
  EXPECT_THAT(ValueOf(ListFolder(model)),
              testing::ElementsAre("chat_template.jinja", "config.json",
                                   "generation_config.json", "lockstep",
                                   "model.safetensors", "tokenizer.json",
                                   "tokenizer_config.json"));
  EXPECT_EQ(ValueOf(ReadJsonObject(model +
                                   "/generation_config.json"))["eos_token_id"],
            Json::array({0}));
  EXPECT_EQ(ValueOf(ReadJsonObject(model +
                                   "/lockstep/job.json"))["training"]["steps"],
            40);
  const auto check = ValueOf(Subprocess::Start(
      {.arguments = {"/usr/bin/env", "-C", model, "sha256sum", "--quiet", "-c",
                     "lockstep/SHA256SUMS"}}));
  EXPECT_EQ(check->Wait().code, 0);
  EXPECT_THAT(Lockstep({"sample", model, "--chat", "--prompt", "Hi",
                        "--temperature", "0"})
                  .out,
              testing::MatchesRegex(" ?Hello!\n"));
}

TEST(Plan, ThirteenBillionParametersFitOnEightGpusButNotOnOne) {
  const Arguments plan = {"plan", SourcePath("config/examples/llama-13b.yaml"),
                          "--gpu", "a100-80gb", "--json"};
  const Result eight = Lockstep(plan);
  ASSERT_TRUE(Succeeded(eight));
  const Json fitted = Json::parse(eight.out);
  EXPECT_EQ(fitted["parameters"], 13'015'864'320);
  EXPECT_EQ(fitted["fits"], true);
  EXPECT_LT(fitted["bytes_per_worker"], 80.0 * (1 << 30));

  Arguments alone = plan;
  alone.insert(alone.end(), {"--set", "resources.workers=1"});
  const Result one = Lockstep(alone);
  EXPECT_TRUE(Exited(one, 1, {"does not fit", "--set resources.workers=4"}));
  EXPECT_EQ(Json::parse(one.out)["fits"], false);
}

}  // namespace
}  // namespace lockstep
