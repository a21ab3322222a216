// Each is refused with its cause and its exit status, and nothing is
// overwritten.
#include "tests/end_to_end/command.h"

namespace lockstep {
namespace {

class BadInput : public JobTest {
 protected:
  void ExpectRefusal(const Arguments& settings, int code,
                     std::initializer_list<std::string> mentioning) {
    EXPECT_TRUE(Exited(Run(settings), code, mentioning));
    EXPECT_FALSE(PathExists(folder_.Path("out")));
  }
};

TEST_F(BadInput, WrongCommandLineOrJobFile) {
  EXPECT_TRUE(Exited(Lockstep({}), 2, {"Usage"}));
  EXPECT_TRUE(Exited(Lockstep({"train"}), 2, {"train"}));
  EXPECT_TRUE(Exited(Lockstep({"run", folder_.Path("none.yaml")}), 2,
                     {"none.yaml", "No such file"}));
  ExpectRefusal({"training.step=3"}, 2,
                {"--set training.step=3", "training.steps"});
  ExpectRefusal({"resources.device=cuda"}, 2, {"no GPU can be used"});
  ExpectRefusal({Set("model.path", "none")}, 2,
                {"model.path", "none does not exist"});
  ExpectRefusal({Set("data.train", "*.txt")}, 2,
                {"data.train[0]", "matches no file"});
  std::string text = Contents(job_file_);
  folder_.Write("job.yaml",
                text.replace(text.find("length: 24"), 10, "length: 4096"));
  ExpectRefusal({}, 2,
                {"job.yaml:4: data.sequence_length is 4096", "256 positions",
                 "Set it to 256 or less"});
}

TEST_F(BadInput, AFlagsNumberMustBeInItsRange) {
  for (const char* text : {"nan", "inf", "-1", "warm", ""}) {
    EXPECT_TRUE(Exited(Lockstep({"sample", "model", "--temperature", text}), 2,
                       {"--temperature", "a number from 0 to 100."}));
  }
  EXPECT_TRUE(
      Exited(Lockstep({"plan", "job.yaml", "--tflops=nan"}), 2, {"--tflops"}));
  EXPECT_TRUE(Exited(Lockstep({"sample", "model", "--step=0"}), 2,
                     {"--step", "a whole number from 1 up"}));
}

TEST_F(BadInput, BrokenOrUnsupportedModel) {
  const std::string model = "model.path=" + CopyModel("llama");
  folder_.Write("model/model.safetensors",
                Contents(Golden("llama/model.safetensors")).substr(0, 30'000));
  ExpectRefusal({model, "resources.workers=2"}, 1,
                {"model.safetensors is truncated"});
  ASSERT_OK(RemoveRecursively(folder_.Path("model/model.safetensors")));
  ExpectRefusal({model}, 1, {"no model.safetensors"});
  folder_.Write("model/pytorch_model.bin", "");
  ExpectRefusal({model}, 1, {"pickle"});
  folder_.Write("model/config.json", R"({"model_type": "mamba"})");
  ExpectRefusal({model}, 2, {"config.json", "mamba", "gpt2, gpt_oss"});
}

TEST_F(BadInput, BrokenOrTooLittleData) {
  std::string shard = Contents(Golden("tokens.bin"));
  ExpectRefusal(
      {"data.train=" + folder_.Write("cut.bin", shard.substr(0, 2000))}, 1,
      {"cut.bin is truncated"});
  shard.replace(1024 + 2 * 3000, 2, "\x05\x01");
  ExpectRefusal(
      {"data.train=" + folder_.Write("big.bin", shard), "resources.workers=2"},
      1, {"big.bin: token 3000 has id 261", "261 entries"});
  ExpectRefusal(
      {"data.train=" + folder_.Write("few.bin", std::string(48, '\0'))}, 1,
      {"few.bin", "too little data", "24 tokens"});
  ExpectRefusal({"training.global_batch_size=141"}, 1,
                {"too little data", "140 sequences"});
  const std::string text = "data.train=" + folder_.Write("a.txt", "caf\xE9\n");
  ExpectRefusal({text}, 1, {"has no tokenizer.json", "data.tokenizer"});
  ExpectRefusal({text, "data.tokenizer=bytes"}, 1, {"a.txt:1", "UTF-8"});
  ExpectRefusal(
      {"data.train=" +
           folder_.Write("a.jsonl", "{\"text\": \"a\"}\n\n{\"text\": \n"),
       "data.tokenizer=bytes"},
      1, {"a.jsonl:3"});
}

TEST_F(BadInput, AJobThatCannotFitSaysSoBeforeItStarts) {
  ExpectRefusal(
      {"model={path: null, preset: llama-13b}", "resources.workers=4096"}, 1,
      {"does not fit in memory"});
}

TEST_F(BadInput, AnotherJobsOutputFolderIsLeftAlone) {
  const std::string shard =
      "data.train=" +
      folder_.Write("tokens.bin", Contents(Golden("tokens.bin")));
  ASSERT_TRUE(Succeeded(Run()));
  const std::string metrics = Contents(folder_.Path("out/metrics.jsonl"));
  EXPECT_TRUE(Exited(Run({shard, "model.path=" + CopyModel("llama")}), 0,
                     {"already done"}))
      << "only the paths differ";
  EXPECT_TRUE(
      Exited(Run({"training.seed=2"}), 1,
             {"different job", "training.seed is 1, and this job's is 2"}));
  EXPECT_TRUE(Exited(Run({"model.path=" + Golden("gpt2")}), 1,
                     {"different job", "model."}));
  folder_.Write("tokens.bin",
                Contents(Golden("tokens.bin"))
                    .replace(2000, 2, std::string("\x04\x01", 2)));
  EXPECT_TRUE(
      Exited(Run({shard}), 1, {"different job", folder_.Path("tokens.bin")}));
  EXPECT_EQ(Contents(folder_.Path("out/metrics.jsonl")), metrics);

  folder_.Write("theirs/metrics.jsonl", "precious");
  EXPECT_TRUE(Exited(Run({Set("output_dir", "theirs")}), 1,
                     {"metrics.jsonl", "did not write"}));
  EXPECT_THAT(ValueOf(ListFolder(folder_.Path("theirs"))),
              testing::ElementsAre("metrics.jsonl"));
}

TEST_F(BadInput, ALossThatTurnsNaNStopsTheJobAtThatStep) {
  for (const std::string precision : {"fp32", "bf16", "fp16"}) {
    const Result result =
        Run({"optimizer.adamw.learning_rate=1e30", "resources.workers=2",
             "checkpoint.every_steps=1", "training.precision=" + precision,
             Set("output_dir", precision)});
    const size_t failed_step = Metrics(precision).size() + 1;
    EXPECT_TRUE(Exited(
        result, 1, {fmt::format("NaN or infinite at step {}", failed_step)}));
    EXPECT_FALSE(PathExists(folder_.Path(fmt::format(
        "{}/checkpoints/attempt-0001/step-{:08}", precision, failed_step))));
    EXPECT_FALSE(PathExists(folder_.Path(precision + "/model")));
  }
}

}  // namespace
}  // namespace lockstep
