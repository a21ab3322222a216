// `lockstep run` against what PyTorch made of the same weights and batches.
#include <algorithm>
#include <cmath>

#include "kernels/reference/reference_device.h"
#include "model/hf_config.h"
#include "model/safetensors.h"
#include "tests/end_to_end/command.h"
#include "worker/inference/loaded_model.h"
#include "worker/storage/hugging_face/hf_weights.h"

namespace lockstep {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

std::vector<double> Expected(const std::string& family,
                             const std::string& key) {
  return ValueOf(ReadJsonObject(Golden(family + "/expected.json")))[key];
}

MATCHER_P(RelativelyNear, tolerance, "") {
  return std::abs(std::get<0>(arg) / std::get<1>(arg) - 1) <= tolerance;
}

class Family : public JobTest, public testing::WithParamInterface<std::string> {
 protected:
  static std::string Model() { return "model.path=" + Golden(GetParam()); }
  static Json Want() {
    return ValueOf(ReadJsonObject(Golden(GetParam() + "/expected.json")));
  }
};

INSTANTIATE_TEST_SUITE_P(Each, Family,
                         testing::Values("gpt2", "llama", "mistral", "qwen2",
                                         "qwen3", "gemma3", "gemma3_text",
                                         "gemma4_e2b", "granite", "mistral3",
                                         "olmo2", "olmo3", "phi3", "smollm3",
                                         "qwen3_moe", "mixtral", "gpt_oss",
                                         "qwen3_5", "qwen3_5_moe_text"),
                         [](const auto& test) { return test.param; });

TEST_P(Family, DecodesFromItsCacheAsFromTheWholeSequence) {
  const auto device = CreateReferenceDevice();
  const v1::ModelShape shape =
      ValueOf(ReadModelConfig(Golden(GetParam()))).shape;
  const auto load = [&] {
    return ValueOf(LoadedModel::Load(
        ValueOf(OpenHfWeights(Golden(GetParam()), shape)).source,
        ModelDescription::Frozen(shape),
        {.compute = DType::kF64,
         .sequence_length = 24,
         .micro_batch_size = 1,
         .batch_size = 1},
        *device));
  };
  const auto decoder = load();
  std::vector<int32_t> tokens;
  // One token, several, and then another ending.
  for (const int length : {5, 6, 7, 19, 24, 12}) {
    tokens.resize(std::min<size_t>(tokens.size(), length - 1));
    while (std::ssize(tokens) < length)
      tokens.push_back((7 * length + 13 * std::ssize(tokens)) % 50);
    EXPECT_THAT(
        ValueOf(decoder->Predict(tokens)),
        Pointwise(testing::FloatNear(1e-4), ValueOf(load()->Predict(tokens))));
  }
}

TEST_P(Family, FollowsPyTorchInFp32AndExportsWhatItLearned) {
  ASSERT_TRUE(Succeeded(Run({Model(), "resources.workers=2",
                             "data.validation=" + Golden("tokens.bin")})));
  EXPECT_THAT(Column("loss"),
              Pointwise(DoubleNear(1e-4), Expected(GetParam(), "losses")));
  EXPECT_THAT(
      Column("grad_norm"),
      Pointwise(RelativelyNear(1e-3), Expected(GetParam(), "grad_norms")));
  EXPECT_THAT(
      Column("learning_rate"),
      Pointwise(RelativelyNear(1e-12), Expected(GetParam(), "learning_rates")));
  const double trained_loss = Want()["trained_loss"];
  EXPECT_THAT(Column("validation_loss"),
              testing::ElementsAre(DoubleNear(trained_loss, 1e-4)));

  const Result eval = Lockstep(
      {"eval", folder_.Path("out/model"), Golden("tokens.bin"), "--json"});
  ASSERT_TRUE(Succeeded(eval));
  EXPECT_NEAR(Json::parse(eval.out)["loss"], trained_loss, 1e-4);
  EXPECT_EQ(Json::parse(eval.out)["tokens"], 20 * 7 * 24);

  const auto device = CreateReferenceDevice();
  const v1::ModelShape shape =
      ValueOf(ReadModelConfig(folder_.Path("out/model"))).shape;
  const auto exported = ValueOf(LoadedModel::Load(
      ValueOf(OpenHfWeights(folder_.Path("out/model"), shape)).source,
      ModelDescription::Frozen(shape),
      {.compute = DType::kF64,
       .sequence_length = 24,
       .micro_batch_size = 1,
       .batch_size = 1},
      *device));
  EXPECT_THAT(
      ValueOf(exported->Predict(Want()["prompt"])),
      Pointwise(DoubleNear(1e-3), Expected(GetParam(), "trained_logits")));
}

using WrappedModel = JobTest;

TEST_F(WrappedModel, KeepsItsNamesAndEveryByteOfItsVisionTower) {
  ASSERT_TRUE(Succeeded(Run({"model.path=" + Golden("gemma3"),
                             "training={steps: 2, precision: fp32}"})));
  const Json files = ValueOf(ReadJsonObject(
      folder_.Path("out/model/model.safetensors.index.json")))["weight_map"];
  const SafetensorsFile before =
      ValueOf(SafetensorsFile::Open(Golden("gemma3/model.safetensors")));
  EXPECT_EQ(files.size(), before.tensors.size());
  for (const auto& [name, tensor] : before.tensors) {
    const SafetensorsFile after = ValueOf(SafetensorsFile::Open(
        folder_.Path("out/model/" + files.at(name).get<std::string>())));
    EXPECT_EQ(after.tensors.at(name).shape, tensor.shape);
    EXPECT_EQ(ValueOf(after.file.Read(after.tensors.at(name).bytes)) ==
                  ValueOf(before.file.Read(tensor.bytes)),
              name.find("language_model") == std::string::npos)
        << name;
  }
}

TEST_P(Family, FollowsPyTorchInHalfPrecision) {
  // Rounding sends a few tokens to other experts, and gpt-oss's reach its
  // clamps.
  const double tolerance =
      GetParam() == "gpt_oss" || GetParam() == "qwen3_5_moe_text" ? 5e-2 : 2e-2;
  for (const std::string precision : {"bf16", "fp16"}) {
    Arguments job = {Model(), "resources.workers=2",
                     "training.precision=" + precision,
                     Set("output_dir", precision)};
    // Qwen3.5's first steps overflow at the usual scale, and are skipped.
    if (precision == "fp16" && GetParam().starts_with("qwen3_5"))
      job.emplace_back("training.loss_scale.initial=2048");
    ASSERT_TRUE(Succeeded(Run(job)));
    EXPECT_THAT(
        Column("loss", precision),
        Pointwise(DoubleNear(tolerance), Expected(GetParam(), "losses")))
        << precision;
  }
}

TEST_P(Family, PackedChatsScoreAsTheyDoOneByOne) {
  const Json want = Want()["chats"];
  for (const auto& [workers, micro_batch] :
       {std::pair{1, 16}, {2, 1}, {3, 2}}) {
    const std::string output = fmt::format("workers-{}", workers);
    ASSERT_TRUE(Succeeded(Run(
        {Model(), "data.train=" + Golden("chats.jsonl"), "data.tokenizer=bytes",
         "data.chat_template=chatml", "data.sequence_length=256",
         "training={steps: null, epochs: 1, global_batch_size: 16}",
         fmt::format("training.micro_batch_size={}", micro_batch),
         fmt::format("resources.workers={}", workers),
         Set("output_dir", output)})));
    ASSERT_EQ(Metrics(output).size(), 1);
    const Json got = Metrics(output)[0];
    EXPECT_EQ(got["tokens"], want["tokens"]);
    EXPECT_NEAR(got["loss"], want["loss"], 1e-4);
    EXPECT_NEAR(
        got["grad_norm"].get<double>() / want["grad_norm"].get<double>(), 1,
        1e-3);
  }
}

using Training = JobTest;

TEST_F(Training, NoLayoutChangesWhatIsLearned) {
  int count = 0;
  for (const int workers : {1, 2, 3}) {
    for (const auto& [micro_batch, tuning] :
         {std::pair{7, "{overlap: false}"},
          {1, "{bucket_mib: 0.01}"},
          {2, "{sharding: optimizer, recompute: blocks, overlap: false}"},
          {3, "{sharding: gradients, bucket_mib: 0.01}"},
          {1, "{sharding: weights, recompute: blocks}"}}) {
      const std::string output = std::to_string(++count);
      ASSERT_TRUE(Succeeded(
          Run({fmt::format("resources.workers={}", workers),
               fmt::format("tuning={}", tuning),
               fmt::format("training.micro_batch_size={}", micro_batch),
               Set("output_dir", output)})));
      EXPECT_THAT(Column("loss", output),
                  Pointwise(DoubleNear(1e-4), Expected("llama", "losses")))
          << workers << " workers, " << tuning;
    }
  }
}

// The plan leaves out the all-reduce of seven totals, which sends each at most
// twice.
constexpr double kTotalsBytes = 2 * 7 * sizeof(double);

TEST_F(Training, NorDoShardGroups) {
  for (const std::string sharding : {"optimizer", "gradients", "weights"}) {
    const Arguments job = {
        "resources.workers=4", "training.micro_batch_size=1",
        "tuning={shard_group: 2, sharding: " + sharding + "}",
        "data.validation=" + Golden("tokens.bin"), Set("output_dir", sharding)};
    ASSERT_TRUE(Succeeded(Run(job)));
    EXPECT_THAT(Column("loss", sharding),
                Pointwise(DoubleNear(1e-4), Expected("llama", "losses")));
    EXPECT_THAT(
        Column("grad_norm", sharding),
        Pointwise(RelativelyNear(1e-3), Expected("llama", "grad_norms")));
    Arguments plan = With("plan", job);
    plan.push_back("--json");
    EXPECT_NEAR(Column("communication_bytes", sharding)[4],
                Json::parse(Lockstep(plan).out)["wire_bytes_per_step"],
                kTotalsBytes);
  }
}

TEST_F(Training, WorkersMayOutnumberSequencesFromRandomShuffledStart) {
  const Arguments job = {"model.init=random", "data.shuffle=true",
                         "training.global_batch_size=2"};
  ASSERT_TRUE(Succeeded(Run(job)));
  ASSERT_TRUE(Succeeded(
      Run({job[0], job[1], job[2], "resources.workers=3",
           "tuning.sharding=gradients", Set("output_dir", "three")})));
  EXPECT_THAT(Column("loss", "three"),
              Pointwise(DoubleNear(1e-4), Column("loss")));
  EXPECT_NEAR(Column("loss")[0], std::log(261), 0.1);
}

TEST_F(Training, LossScaleHalvesOnOverflowAndGrowsBack) {
  ASSERT_TRUE(
      Succeeded(Run({"training={precision: fp16, steps: 30, loss_scale: "
                     "{initial: 16777216, growth_steps: 3}}",
                     "resources.workers=2"})));
  const std::vector<Json> steps = Metrics();
  int clean = 0;
  int growths = 0;
  for (size_t i = 0; i + 1 < steps.size(); ++i) {
    const bool skipped = steps[i]["skipped"];
    clean = skipped ? 0 : clean + 1;
    const bool grows = clean > 0 && clean % 3 == 0;
    growths += grows ? 1 : 0;
    EXPECT_EQ(steps[i + 1]["loss_scale"].get<double>() /
                  steps[i]["loss_scale"].get<double>(),
              skipped ? 0.5
              : grows ? 2
                      : 1)
        << steps[i];
    EXPECT_EQ(steps[i]["grad_norm"].is_null(), skipped);
  }
  EXPECT_TRUE(steps[0]["skipped"]);
  EXPECT_GT(growths, 1);
  EXPECT_LT(steps.back()["loss"], steps[0]["loss"].get<double>() - 0.5);
}

TEST_F(Training, ReportsEachStepAndSaysWhereTheModelIs) {
  const Result result =
      Run({"resources.workers=2", "data.validation_fraction=0.1",
           "evaluation.every_steps=8"});
  EXPECT_TRUE(Exited(result, 0,
                     {"step 1/20", "step 20/20", "tokens/s", "left",
                      "validation", folder_.Path("out/model")}));
  EXPECT_EQ(result.out, "");
  EXPECT_EQ(result.err.find_first_of("\r\x1b"), std::string::npos);
  int step = 0;
  for (const Json& line : Metrics()) {
    EXPECT_EQ(line["step"], ++step);
    EXPECT_EQ(line["tokens"], 7 * 24);
    EXPECT_EQ(line["workers"], 2);
    EXPECT_DOUBLE_EQ(line["tokens_per_second"],
                     7 * 24 / line["step_seconds"].get<double>());
    EXPECT_GT(line["exposed_communication_seconds"], 0);
    EXPECT_LT(line["exposed_communication_seconds"].get<double>() +
                  line["data_wait_seconds"].get<double>(),
              line["step_seconds"]);
    EXPECT_EQ(line.contains("validation_loss"), step % 8 == 0 || step == 20);
  }
  EXPECT_EQ(step, 20);
}

TEST_F(Training, AStepsPartsFitInItAndItsTrafficIsThePlans) {
  for (const std::string sharding : {"none", "optimizer", "weights"}) {
    const Arguments job = {"resources.workers=3", "tuning.sharding=" + sharding,
                           "data.validation_fraction=0.1",
                           "evaluation.every_steps=8",
                           Set("output_dir", sharding)};
    ASSERT_TRUE(Succeeded(Run(job)));
    for (const Json& line : Metrics(sharding)) {
      double parts = line["checkpoint_seconds"].get<double>() +
                     line["validation_seconds"].get<double>();
      for (const std::string part : {"data_wait", "forward", "backward",
                                     "exposed_communication", "optimizer"}) {
        EXPECT_GT(line[part + "_seconds"], 0) << part;
        parts += line[part + "_seconds"].get<double>();
      }
      EXPECT_LT(parts, line["step_seconds"]);
      EXPECT_GT(line["communication_seconds"], 0);
      EXPECT_EQ(line["validation_seconds"] > 0,
                line["step"] == 9 || line["step"] == 17);
    }
    Arguments plan = With("plan", job);
    plan.push_back("--json");
    // The rest is the loss and the votes.
    EXPECT_NEAR(Column("communication_bytes", sharding)[4],
                Json::parse(Lockstep(plan).out)["wire_bytes_per_step"],
                kTotalsBytes);
  }
}

TEST_F(Training, ThePlanEstimatesFromGivenSpeedsWithOverlapAndWithout) {
  Arguments command = {
      "plan",        SourcePath("config/examples/llama-13b.yaml"),
      "--set",       "resources.workers=64",
      "--set",       "tuning={sharding: gradients, shard_group: 64}",
      "--gpu",       "a100-80gb",
      "--tflops",    "100",
      "--link-gbps", "80"};
  EXPECT_TRUE(Mentions(Lockstep(command).out,
                       {"estimates", "not measurements", "100 TFLOP/s",
                        "80 Gbit/s", "without overlap"}));
  command.push_back("--json");
  const Json plan = Json::parse(Lockstep(command).out);
  const double computing = plan["flops_per_step"].get<double>() / 64 / 100e12;
  const double sending = plan["wire_bytes_per_step"].get<double>() / 10e9;
  const double serial = plan["without_overlap"]["step_seconds"];
  EXPECT_NEAR(serial / (computing + sending), 1, 0.03);
  EXPECT_LT(plan["estimated_step_seconds"], serial - sending / 4);
  EXPECT_GT(plan["estimated_step_seconds"], computing);
}

TEST_F(Training, AFourLineJobLearnsTextThatSampleGivesBack) {
  std::string text;
  for (int i = 0; i < 100; ++i) text += "the caf\u00e9 opens at nine. ";
  folder_.Write("my text.txt", text);
  job_file_ = folder_.Write(
      "short.yaml",
      "model: {preset: tiny}\ndata: {train: my text.txt, sequence_length: 32}\n"
      "training: {steps: 200}\noutput_dir: out\n");
  ASSERT_TRUE(Exited(Run({"optimizer.adamw.learning_rate=5e-3"}), 0,
                     {"read as bytes"}));
  const Result sample =
      Lockstep({"sample", folder_.Path("out/model"), "--prompt", "the c",
                "--temperature", "0", "--max-tokens", "45"});
  EXPECT_EQ(sample.out, text.substr(0, 50) + "\n") << sample.err;
}

TEST_F(Training, TheDemosJobRuns) {
  job_file_ = SourcePath("config/examples/tiny.yaml");
  ASSERT_TRUE(Succeeded(Run({"training.steps=30", Set("output_dir", "out")})));
  EXPECT_LT(Column("validation_loss").back(), Column("loss").front() - 1);
}

TEST(Help, NoCommandPrintsTheUsageInLines) {
  EXPECT_TRUE(Mentions(Lockstep({}).err, {"Examples:\n  lockstep run"}));
}

TEST(Help, EveryCommandHasAnExample) {
  for (const std::string command :
       {"run", "plan", "preview", "tokenize", "eval", "sample", "coordinator",
        "agent", "submit", "jobs", "nodes", "status", "watch", "wait", "logs",
        "cancel"}) {
    const Result result = Lockstep({command, "--help"});
    EXPECT_TRUE(Succeeded(result));
    EXPECT_TRUE(Mentions(result.out, {"Examples:\n  lockstep " + command}));
  }
}

}  // namespace
}  // namespace lockstep
