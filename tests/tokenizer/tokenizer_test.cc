#include "data/tokenizer/tokenizer.h"

#include <algorithm>

#include "base/json.h"
#include "base/random.h"
#include "data/tokenizer/byte_tokenizer.h"
#include "data/tokenizer/regex_syntax.h"
#include "data/tokenizer/splitter.h"
#include "data/tokenizer/tokenizer_json.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Ids = std::vector<int32_t>;
using Ends = std::vector<uint32_t>;

std::string GoldenPath(const std::string& name) {
  return SourcePath("tests/tokenizer/golden/" + name);
}

std::shared_ptr<const Tokenizer> Golden(const std::string& family) {
  return ValueOf(Tokenizer::Load(GoldenPath(family)));
}

std::string GoldenJson(const std::string& family) {
  return Contents(GoldenPath(family + "/tokenizer.json"));
}

// The family's file with the first `from` changed to `to`.
absl::StatusOr<std::shared_ptr<const Tokenizer>> Edited(
    const std::string& family, std::string_view from, std::string_view to) {
  std::string json = GoldenJson(family);
  json.replace(json.find(from), from.size(), to);
  return Tokenizer::Parse(json, "", "edited.json");
}

Ids Encode(Encoder& encoder, std::string_view text,
           Encoder::Options options = {}) {
  Ids ids;
  EXPECT_OK(encoder.Encode(text, ids, options));
  return ids;
}

Ends EndsOf(const std::shared_ptr<const Tokenizer>& tokenizer,
            std::string_view text) {
  Encoder encoder(tokenizer);
  Ends ends;
  Encode(encoder, text, {.ends = &ends});
  return ends;
}

std::string Repeat(std::string_view text, size_t count) {
  std::string result;
  for (size_t i = 0; i < count; ++i) result += text;
  return result;
}

// clang-format off
// Every family gives these back unchanged.
constexpr std::string_view kPlainParts[] = {
    "the", " the", "window", " of", "é", "中文", "слово", " ", "  ", "\n",
    "\r\n", "\t", "　", "1", "2023", "²", "'s", "'", "ll", ".", "。", "(", "😀",
    "Ā", "=", "가"};
constexpr std::string_view kAwkwardParts[] = {
    "\u0301", "\u0323", "\u0338", "\u11A8", "\u212B", "e", "▁", "\x04", "<",
    "|>", "<|endoftext", "<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<s>",
    "</s>", "[INST]", "<l>", "<r>", "x", "[both]", "the café 7", "the cafe",
    " 7"};
// clang-format on

std::string RandomText(Random& random, bool awkward) {
  const auto pick = [&](const auto& parts) {
    return parts[random.Between(0, std::ssize(parts) - 1)];
  };
  std::string text;
  for (int64_t i = random.Between(1, 24); i > 0; --i) {
    text += awkward && random.Uniform() < 0.3 ? pick(kAwkwardParts)
                                              : pick(kPlainParts);
  }
  return text;
}

class FamilyTest : public ::testing::TestWithParam<std::string> {
 protected:
  std::shared_ptr<const Tokenizer> tokenizer_ = Golden(GetParam());
  Encoder encoder_{tokenizer_};
  Random random_{1};
};

INSTANTIATE_TEST_SUITE_P(All, FamilyTest,
                         ::testing::Values("gpt2", "smollm2", "llama3", "qwen2",
                                           "qwen2_extended", "llama2",
                                           "llama2_old", "mistral",
                                           "mistral_extended", "qwen3_5"),
                         [](const auto& test) { return test.param; });

using AnyPipelineTest = FamilyTest;

INSTANTIATE_TEST_SUITE_P(All, AnyPipelineTest,
                         ::testing::Values("gpt2", "smollm2", "llama3", "qwen2",
                                           "qwen2_extended", "llama2",
                                           "llama2_old", "mistral",
                                           "mistral_extended", "dolma", "gemma",
                                           "falcon", "gpt_oss",
                                           "split_in_steps", "qwen3_5"),
                         [](const auto& test) { return test.param; });

TEST_P(AnyPipelineTest, GivesTheReferenceIdsAndText) {
  const Json golden =
      ValueOf(ReadJsonObject(GoldenPath(GetParam() + "/cases.json")));
  ASSERT_FALSE(golden["cases"].empty());
  for (const Json& sample : golden["cases"]) {
    const std::string text = sample["text"];
    Ids ids(tokenizer_->prefix().begin(), tokenizer_->prefix().end());
    ASSERT_OK(encoder_.Encode(text, ids, {}));
    EXPECT_EQ(ids, sample["ids"].get<Ids>()) << text;
    EXPECT_EQ(tokenizer_->Decode(ids), sample.value("decoded", text));
  }
}

TEST(WordScanner, CutsWherePcre2Does) {
  Random random(1);
  for (const WordPattern pattern :
       {WordPattern::kGpt2, WordPattern::kLlama3, WordPattern::kQwen2,
        WordPattern::kQwen35}) {
    const Splitter splitter =
        ValueOf(Splitter::Create(ValueOf(ToPcre2Syntax(RegexOf(pattern))),
                                 SplitBehavior::kIsolated, /*invert=*/false));
    for (int trial = 0; trial < 3000; ++trial) {
      // U+180E is a space only to PCRE2, and U+11F04 a letter only since
      // Unicode 15.
      const std::string text =
          RandomText(random, /*awkward=*/true) +
          std::array{"\u180E", "\U00011F04", "'ſ", "'LL"}.at(trial % 4) +
          RandomText(random, /*awkward=*/false);
      std::vector<Range> want = {{0, std::ssize(text)}};
      ASSERT_OK(splitter.Split(text, want));
      for (const Range word : want)
        ASSERT_EQ(WordScanner(pattern, text).WordEnd(word.begin), word.end)
            << text;
    }
  }
}

TEST_P(FamilyTest, CutPartsEncodeLikeTheWholeWhateverFollows) {
  int cuts = 0;
  for (int trial = 0; trial < 500; ++trial) {
    const std::string text = RandomText(random_, /*awkward=*/true);
    const Ids whole = Encode(encoder_, text);
    size_t previous = 0;
    for (size_t seen = 0; seen <= text.size(); ++seen) {
      const size_t cut = tokenizer_->SafeCut(text.substr(0, seen));
      if (cut == 0 || cut == std::exchange(previous, cut)) continue;
      ++cuts;
      Ids parts = Encode(encoder_, text.substr(0, cut));
      ASSERT_OK(encoder_.Encode(text.substr(cut), parts, {.continues = true}));
      ASSERT_EQ(parts, whole) << text << " cut at " << cut;
    }
  }
  EXPECT_GT(cuts, 200);
}

TEST_P(FamilyTest, FindsCutsInProseCodeAndChinese) {
  // This one's merges cross spaces, as no real family's do.
  const char* prose = GetParam() == "mistral_extended"
                          ? "the window of the morning\n"
                          : "the window of the morning ";
  for (const std::string_view line :
       {prose, "if(x[i]){\n\treturn;\n}\n", "模型训练中文，日本語です。"}) {
    const std::string text = Repeat(line, 20);
    EXPECT_GT(tokenizer_->SafeCut(text), text.size() - 80) << line;
  }
}

TEST(Tokenizer, DoesNotSearchAGrowingTextForCutsAgain) {
  const std::string text = "a b" + std::string(100, 'c');
  EXPECT_EQ(Golden("gpt2")->SafeCut(text), 1);
  EXPECT_EQ(Golden("gpt2")->SafeCut(text, /*from=*/50), 0);
}

TEST(Tokenizer, AVeryLongWordGetsTheIdsOfMergingItWhole) {
  const std::string json = GoldenJson("gpt2");
  const auto pipeline = ValueOf(ParsePipeline({"gpt2", json}, {}));
  Encoder encoder(Golden("gpt2"));
  Random random(3);
  for (const std::vector<std::string>& parts :
       {std::vector<std::string>{"the", "window", "in", "g", "e", "слово"},
        {"l"},
        {"="}}) {
    std::string word;
    while (word.size() < 200'001)
      word += parts[random.Between(0, std::ssize(parts) - 1)];
    std::vector<Symbol> symbols(word.size());
    for (uint32_t i = 0; i < word.size(); ++i)
      symbols[i] = {pipeline->byte_ids[static_cast<uint8_t>(word[i])], i + 1};
    WordMerger().Apply(pipeline->merges, symbols);
    Ends ends;
    const Ids ids = Encode(encoder, word, {.ends = &ends});
    EXPECT_TRUE(std::ranges::equal(ids, symbols, {}, {}, &Symbol::id))
        << parts[0];
    EXPECT_TRUE(std::ranges::equal(ends, symbols, {}, {}, &Symbol::end))
        << parts[0];
  }
}

TEST_P(AnyPipelineTest, EndsRiseToTheEndOfTheText) {
  for (int trial = 0; trial < 300; ++trial) {
    const std::string text = RandomText(random_, /*awkward=*/true) + ".";
    Ends ends;
    const Ids ids = Encode(encoder_, text, {.ends = &ends});
    ASSERT_EQ(ids, Encode(encoder_, text));
    ASSERT_EQ(ends.size(), ids.size());
    ASSERT_TRUE(std::is_sorted(ends.begin(), ends.end())) << text;
    ASSERT_EQ(ends.back(), text.size()) << text;
  }
}

TEST_P(FamilyTest, TokensDecodeToTheTextUpToTheirEnd) {
  for (int trial = 0; trial < 200; ++trial) {
    // Metaspace loses a leading space.
    const std::string text = "a" + RandomText(random_, /*awkward=*/false);
    Ends ends;
    const Ids ids = Encode(encoder_, text, {.ends = &ends});
    ASSERT_EQ(tokenizer_->Decode(ids), text);
    for (size_t i = 0; i < ids.size(); ++i) {
      ASSERT_EQ(tokenizer_->Decode(std::span(ids).first(i + 1)),
                text.substr(0, ends[i]));
    }
  }
}

// Anything quadratic would run into the test's time limit.
TEST_P(FamilyTest, EncodesMegabyteRuns) {
  for (const std::string_view unit : {"the", " ", " \n", "\u0301\u0323"}) {
    const std::string text = "0" + Repeat(unit, (1 << 20) / unit.size());
    const std::string decoded = tokenizer_->Decode(Encode(encoder_, text));
    // NFC may have sorted the marks.
    EXPECT_EQ(decoded.size(), text.size());
    EXPECT_TRUE(decoded == text || unit == "\u0301\u0323");
  }
}

TEST(EncoderTest, EndsPointIntoTheTextBeforeNfc) {
  // The angstrom sign's three bytes become two, which are a token each.
  EXPECT_THAT(EndsOf(Golden("qwen2"), "1\u212B2<|im_end|>3"),
              ElementsAre(1, 4, 4, 5, 15, 16));
}

TEST(EncoderTest, PrependedMarkHasNoWidth) {
  EXPECT_THAT(EndsOf(Golden("llama2"), "\n</s>\n"), ElementsAre(0, 1, 5, 5, 6));
  EXPECT_THAT(EndsOf(Golden("mistral"), "\n</s>\n"), ElementsAre(0, 1, 5, 6));
}

TEST(EncoderTest, RefusesTextThatIsNotUtf8) {
  Encoder encoder(Golden("gpt2"));
  for (const char* text :
       {"ab\xFF", "ab\xE4\xB8", "ab\xC0\x80", "ab\xED\xA0\x80"}) {
    Ids ids;
    EXPECT_TRUE(FailsWith(encoder.Encode(text, ids, {}), {"UTF-8", "byte 2"}));
    EXPECT_THAT(ids, IsEmpty());
  }
}

TEST(TokenizerTest, DescribesItsTokens) {
  const auto tokenizer = Golden("llama3");
  const int32_t last = tokenizer->vocab_size() - 1;
  EXPECT_EQ(tokenizer->IdOf("<|eot_id|>"), last);
  EXPECT_EQ(tokenizer->end_of_text(), last - 1);
  EXPECT_THAT(Ids(tokenizer->prefix().begin(), tokenizer->prefix().end()),
              ElementsAre(last - 2));
  EXPECT_EQ(tokenizer->IdOf("no such token"), std::nullopt);
  EXPECT_TRUE(tokenizer->IsAdded(last));
  for (const int32_t id : {-1, 0, last + 1}) {
    EXPECT_FALSE(tokenizer->IsAdded(id));
  }
  EXPECT_EQ(tokenizer->Decode(Ids{-1, *tokenizer->IdOf("Ġ"), last + 1}), " ");
}

TEST(TokenizerTest, TakesSpecialTokensFromTheConfigAndThenTheMap) {
  const TempFolder folder;
  folder.Write("tokenizer.json", GoldenJson("smollm2"));
  folder.Write("tokenizer_config.json",
               R"({"bos_token": null, "eos_token": "<|im_end|>"})");
  folder.Write("special_tokens_map.json",
               R"({"bos_token": {"content": "<|im_start|>"},
                   "eos_token": "<|endoftext|>"})");
  const auto tokenizer = ValueOf(Tokenizer::Load(folder.path()));
  EXPECT_EQ(tokenizer->bos_token(), "<|im_start|>");
  EXPECT_EQ(tokenizer->eos_token(), "<|im_end|>");
  EXPECT_EQ(tokenizer->end_of_text(), 2);
  EXPECT_THAT(tokenizer->prefix(), IsEmpty());

  folder.Write("tokenizer_config.json", R"({"eos_token": 2})");
  EXPECT_TRUE(FailsWith(Tokenizer::Load(folder.path()),
                        {"tokenizer_config.json", "eos_token is 2"}));
}

TEST(TokenizerTest, FingerprintFollowsMeaningAndNotLayout) {
  const std::string original = Golden("mistral")->fingerprint();
  const auto after = [](std::string_view from, std::string_view to) {
    return ValueOf(Edited("mistral", from, to))->fingerprint();
  };
  EXPECT_EQ(after("{", "{\n  "), original);
  EXPECT_NE(after(R"("first")", R"("always")"), original);
  EXPECT_NE(after("[INST]", "[ASK]"), original);
  EXPECT_NE(after(R"("lstrip":false)", R"("lstrip":true)"), original);
  EXPECT_NE(after(R"("merges":[)", R"("merges":[["▁","▁"],)"), original);
}

TEST(TokenizerTest, RefusesWhatItCannotReproduceByName) {
  struct Edit {
    const char *family, *from, *to, *message;
  };
  const Edit edits[] = {
      {"gpt2", R"("BPE")", R"("Unigram")", "model.type: \"Unigram\""},
      {"gpt2", R"("dropout":null)", R"("dropout":0.1)", "model.dropout"},
      {"gpt2", R"(suffix":null)", R"(suffix":"</w>")", "end_of_word_suffix"},
      {"gpt2", R"(space":false)", R"(space":true)", "add_prefix_space"},
      {"gpt2", R"(regex":true)", R"(regex":false)", "no regex"},
      {"gpt2", R"(word":false)", R"(word":true)", "single_word"},
      {"gpt2", R"("merges":[)", R"("merges":["a zzz",)", "model.merges[0]"},
      {"gpt2", R"("!":0)", R"("!":-1)", "model.vocab"},
      {"gpt2", R"("!":0)", R"("!":1)", "its own id"},
      {"gpt2", R"("id":)", R"("id":1)", "added_tokens[0]"},
      {"gpt2", R"("model")", R"("other")", "model: it is missing"},
      {"gpt2", "{", "", "not valid JSON"},
      {"qwen2", R"("NFC")", R"("NFKC")", "normalizer: the step \"NFKC\""},
      {"qwen2", R"("Isolated")", R"("Other")", "the behavior \"Other\""},
      {"llama3", "{1,3}", "{1,3}+", "`}+` in a pattern"},
      {"llama3", "{1,3}", "{3,1}", "PCRE2 refuses"},
      {"smollm2", R"("Digits")", R"("Whitespace")", "Whitespace"},
      {"smollm2", R"("unk_token":null)", R"("unk_token":"a")", "0x04"},
      {"mistral", R"("split":false)", R"("split":true)", "Metaspace"},
      {"llama2", R"(fallback":true)", R"(fallback":false)", "byte_fallback"},
      {"llama2", R"("Fuse")", R"("CTC")", "decoder"},
      {"llama2", "TemplateProcessing", "BertProcessing", "BertProcessing"},
      {"llama2", R"(],"pair")", R"(,{"SpecialToken":{"id":"<s>"}}],"pair")",
       "after the text"},
  };
  for (const Edit& edit : edits) {
    EXPECT_TRUE(FailsWith(Edited(edit.family, edit.from, edit.to),
                          {"edited.json", edit.message}))
        << edit.to;
  }
}

TEST(TokenizerTest, SaysHowToGetAMissingFile) {
  const TempFolder folder;
  EXPECT_TRUE(FailsWith(Tokenizer::Load(folder.path()),
                        {folder.Path("tokenizer.json"), "save_pretrained"}));
}

TEST(ByteTokenizerTest, EachIdIsItsByte) {
  const auto tokenizer = ValueOf(Tokenizer::Parse(
      ByteTokenizerJson(), ByteTokenizerConfigJson(), "bytes"));
  EXPECT_EQ(tokenizer->vocab_size(), 256);
  EXPECT_EQ(tokenizer->end_of_text(), 0);
  for (int32_t id = 0; id < 256; ++id) {
    EXPECT_EQ(tokenizer->Decode(Ids{id}), std::string(1, id));
    EXPECT_EQ(tokenizer->IsAdded(id), id == 0);
  }
  Encoder encoder(tokenizer);
  const std::string text = std::string("Ā \"") + '\0' + "\\";
  EXPECT_THAT(Encode(encoder, text),
              ElementsAre(0xC4, 0x80, ' ', '"', 0, '\\'));
  EXPECT_THAT(EndsOf(tokenizer, text), ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_EQ(tokenizer->SafeCut("aaaa\xC4"), 3);
}

}  // namespace
}  // namespace lockstep
