// Jobs on GPUs, against what PyTorch and the CPU make of the same weights and
// batches.
#include "base/random.h"
#include "tests/cuda/gpu_job.h"
#include "tests/end_to_end/preference_job.h"
#include "tests/support/scoped_variable.h"

namespace lockstep {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

struct GoldenCase {
  std::string family;
  std::string precision;
  int workers;
  bool graph;
};

class GoldenJob : public GpuJob,
                  public testing::WithParamInterface<GoldenCase> {
 protected:
  GoldenJob() : GpuJob(GetParam().workers) {}
};

// Each family in each precision on one GPU; on two, with graphs and without.
std::vector<GoldenCase> GoldenCases() {
  std::vector<GoldenCase> cases;
  for (const char* precision : {"fp32", "bf16", "fp16"}) {
    for (const char* family : {"gpt2", "llama", "mistral", "qwen2", "qwen3"})
      cases.push_back({family, precision, 1, true});
    for (const bool graph : {true, false})
      cases.push_back({"llama", precision, 2, graph});
  }
  for (const char* family :
       {"gemma3", "gemma3_text", "granite", "mistral3", "olmo2", "olmo3",
        "phi3", "smollm3", "qwen3_moe", "mixtral", "gpt_oss"})
    cases.push_back({family, "fp32", 1, true});
  for (const char* family : {"gemma3_text", "granite", "olmo3", "phi3"})
    cases.push_back({family, "bf16", 1, true});
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Each, GoldenJob, testing::ValuesIn(GoldenCases()),
                         [](const auto& test) {
                           return fmt::format(
                               "{}_{}_on{}{}", test.param.family,
                               test.param.precision, test.param.workers,
                               test.param.graph ? "" : "_no_graph");
                         });

TEST_P(GoldenJob, FollowsPyTorch) {
  const auto& [family, precision, workers, graph] = GetParam();
  ASSERT_TRUE(Succeeded(
      Train({"model.path=" + Golden(family), "training.precision=" + precision,
             fmt::format("tuning.cuda_graph={}", graph),
             // Left alone, it might never be chosen.
             precision == "fp16" ? "tuning.attention=builtin"
                                 : "tuning.attention=auto"})));
  const double tolerance = precision == "fp32" ? 1e-4 : 2e-2;
  EXPECT_THAT(Column("loss"), Pointwise(DoubleNear(tolerance), Losses(family)));
  EXPECT_THAT(Column("workers"), testing::Each(workers));
  for (const std::string phase : {"forward", "backward", "optimizer"})
    EXPECT_THAT(Column(phase + "_seconds"), testing::Each(testing::Gt(0)));
  for (const char* key : {"communication_seconds", "communication_bytes"}) {
    for (const double value : Column(key)) EXPECT_EQ(value > 0, workers > 1);
  }
  const Result eval =
      Lockstep({"eval", folder_.Path("out/model"), Golden("tokens.bin"),
                "--json", "--device", "cpu"});
  ASSERT_TRUE(Succeeded(eval));
  EXPECT_NEAR(Json::parse(eval.out)["loss"], Want(family)["trained_loss"],
              tolerance);
}

struct AdapterCase {
  std::string family;
  std::string key;  // lora or qlora
  std::string tuning;
};

class GpuAdapterJob : public GpuJob,
                      public testing::WithParamInterface<AdapterCase> {
 protected:
  GpuAdapterJob() : GpuJob(GetParam().tuning.empty() ? 1 : 2) {}
};

INSTANTIATE_TEST_SUITE_P(
    Each, GpuAdapterJob,
    testing::Values(
        AdapterCase{"gpt2", "lora"}, AdapterCase{"llama", "qlora"},
        AdapterCase{"mistral", "lora"}, AdapterCase{"gemma3", "lora"},
        AdapterCase{"granite", "lora"}, AdapterCase{"olmo2", "lora"},
        AdapterCase{"phi3", "lora"},
        AdapterCase{"qwen2", "qlora", "sharding: weights, recompute: blocks"},
        AdapterCase{"qwen3", "lora", "sharding: gradients"},
        AdapterCase{"llama", "lora", "sharding: weights, cuda_graph: false"}),
    [](const auto& test) {
      return fmt::format("{}_{}_on{}", test.param.family, test.param.key,
                         test.param.tuning.empty() ? 1 : 2);
    });

TEST_P(GpuAdapterJob, FollowsPeft) {
  const auto& [family, key, tuning] = GetParam();
  const std::vector<double> want = ValueOf(
      ReadJsonObject(Golden(family + "/adapter/expected.json")))[key]["losses"];
  for (const std::string precision : {"fp32", "bf16"}) {
    // Once is enough for BF16, whose attention is slow to emulate.
    if (precision == "bf16" && !(family == "llama" && key == "qlora")) continue;
    ASSERT_TRUE(Succeeded(Train(
        {"model.path=" + Golden(family),
         "model.adapter=" + Golden(family + "/adapter"),
         key == "qlora" ? "model.quantize=nf4" : "model.quantize=none",
         "tuning={" + tuning + "}", "training.micro_batch_size=3",
         "training.precision=" + precision, Set("output_dir", precision)})));
    EXPECT_THAT(Column("loss", precision),
                Pointwise(DoubleNear(precision == "fp32" ? 1e-4 : 2e-2), want));
  }
}

TEST_F(GpuJob, PreferencePairsFollowTrl) {
  ASSERT_TRUE(Succeeded(Train(
      PreferenceSettings("texts", {"training={steps: 6, micro_batch_size: 1}",
                                   "tuning.sharding=weights"}))));
  std::vector<double> want = TrlResult("texts", "loss");
  want.resize(6);
  EXPECT_THAT(Column("loss"), Pointwise(DoubleNear(1e-3), want));
}

using ResumedJob = GpuJob;

TEST_F(ResumedJob, WithCompactStateAndShardedWeightsEndsWithTheSameBits) {
  const Arguments job = {
      "training={precision: bf16, steps: 6, micro_batch_size: 3}",
      "schedule.kind=constant", "optimizer.state=compact",
      "tuning.sharding=weights", "checkpoint.every_steps=3"};
  ASSERT_TRUE(Succeeded(Train(job)));
  const std::string undisturbed = Weights();
  RollBackTo(3);
  ASSERT_TRUE(Exited(Train(job), 0, {"Resuming from step 3"}));
  EXPECT_TRUE(Weights() == undisturbed);
  EXPECT_NEAR(Column("loss").back(), Losses("llama")[5], 2e-2);
}

TEST_F(ResumedJob, WithDropoutFollowsPyTorchAndEndsWithTheSameBits) {
  const Arguments job = {"model.adapter=" + Golden("llama/adapter"),
                         "model.lora.dropout=0.25",
                         "training={precision: fp16, seed: 5, steps: 4}",
                         "training.loss_scale.initial=256",
                         "training.micro_batch_size=3",
                         "tuning={recompute: mlp, attention: builtin}",
                         "checkpoint.every_steps=2"};
  const Result first = Train(job);
  ASSERT_TRUE(Succeeded(first));
  EXPECT_FALSE(Mentions(first.err, {"slower kernels"}));
  const std::string undisturbed = Weights();
  RollBackTo(2);
  ASSERT_TRUE(Exited(Train(job), 0, {"Resuming from step 2"}));
  EXPECT_TRUE(Weights() == undisturbed);
  std::vector<double> want = Want("lora_options")["llama"]["losses"];
  want.resize(4);
  EXPECT_THAT(Column("loss"), Pointwise(DoubleNear(1e-3), want));
}

TEST_F(OneGpuJob, DropoutInFp8FollowsBf16) {
  if (!HasFp8()) GTEST_SKIP() << "the GPU has no FP8";
  for (const std::string precision : {"bf16", "fp8"}) {
    Arguments job = AlignedModel();
    job.insert(
        job.end(),
        {"model.lora={rank: 4, dropout: 0.5, modules_to_save: k_proj}",
         "data.sequence_length=16", "optimizer.adamw.learning_rate=0.02",
         "training={steps: 3, global_batch_size: 2}",
         "training.precision=" + precision, Set("output_dir", precision)});
    ASSERT_TRUE(Succeeded(Train(job)));
  }
  EXPECT_THAT(Column("loss", "fp8"),
              Pointwise(DoubleNear(2e-2), Column("loss", "bf16")));
  EXPECT_NEAR(
      Column("grad_norm", "fp8").back() / Column("grad_norm", "bf16").back(), 1,
      0.2);
}

class FourGpuJob : public GpuJob {
 protected:
  FourGpuJob() : GpuJob(4) {}
  void SetUp() override {
    if (OnHarness()) machine_.emplace("LOCKSTEP_HARNESS_MACHINE", "gpus=4");
    GpuJob::SetUp();
  }

  std::optional<ScopedVariable> machine_;
};

TEST_F(FourGpuJob, ShardGroupsFollowPyTorch) {
  ASSERT_TRUE(Succeeded(Train({"tuning={sharding: weights, shard_group: 2}",
                               "training.micro_batch_size=1"})));
  EXPECT_THAT(Column("loss"), Pointwise(DoubleNear(1e-4), Losses("llama")));
}

TEST_F(ResumedJob, EndsWithTheSameBits) {
  const Arguments job = {"training={precision: bf16, steps: 6}",
                         "tuning.sharding=optimizer",
                         "checkpoint.every_steps=3"};
  ASSERT_TRUE(Succeeded(Train(job)));
  if (!OnCpu()) {
    EXPECT_TRUE(Mentions(Contents(folder_.Path("out/kernel-choices.txt")),
                         {"attention="}));
  }
  const std::string undisturbed = Weights();
  RollBackTo(3);
  ASSERT_TRUE(Exited(Train(job), 0, {"Resuming from step 3"}));
  EXPECT_TRUE(Weights() == undisturbed);
}

TEST_F(ResumedJob, TwoWorkersBucketsChangeNoBit) {
  const std::string job = "training={precision: bf16, steps: 3}";
  const std::string untimed =
      "tuning={attention: builtin, measure_matmuls: false}";
  ASSERT_TRUE(Succeeded(Train({job, untimed})));

  ASSERT_TRUE(Succeeded(Train(
      {job, untimed, "tuning.bucket_mib=0.001", Set("output_dir", "given")})));
  EXPECT_TRUE(Weights() == Weights("given"));
}

TEST_F(ResumedJob, MovesBetweenShardingModesWorkerCountsAndDevices) {
  int step = 0;
  for (Arguments layout : std::vector<Arguments>{
           {"tuning={sharding: gradients, recompute: blocks, bucket_mib: "
            "0.01}"},
           {"resources.workers=1"},
           {"tuning={sharding: optimizer, algorithm: tree}"},
           {"resources={device: cpu, workers: 3}"},
           {"tuning={sharding: gradients, cuda_graph: false, algorithm: "
            "auto}"}}) {
    layout.push_back("checkpoint={every_steps: 4, keep: 10}");
    const Result result = Train(layout);
    ASSERT_TRUE(
        Exited(result, 0, {step > 0 ? fmt::format("from step {}", step) : ""}));
    EXPECT_THAT(Column("loss"), Pointwise(DoubleNear(1e-4), Losses("llama")))
        << layout[0];
    RollBackTo(step += 4);
  }
}

// Documents and chats of many lengths, some longer than a tile.
class PackedJob
    : public GpuJob,
      public testing::WithParamInterface<std::tuple<std::string, std::string>> {
 protected:
  std::string WriteRecords() const {
    Random random(1);
    const auto words = [&] {
      std::string text;
      for (int64_t count = random.Between(1, 7) * random.Between(1, 5);
           count > 0; --count)
        text +=
            std::array{"to ", "be ", "or ", "not "}.at(random.Between(0, 3));
      return text;
    };
    std::string lines;
    for (int i = 0; i < 60; ++i) {
      const Json chat =
          Json::array({{{"role", "user"}, {"content", "Go on."}},
                       {{"role", "assistant"}, {"content", words()}}});
      lines +=
          (std::get<0>(GetParam()) == "text" ? Json{{"text", words() + words()}}
                                             : Json{{"messages", chat}})
              .dump() +
          "\n";
    }
    return folder_.Write("records.jsonl", lines);
  }
};

INSTANTIATE_TEST_SUITE_P(Each, PackedJob,
                         testing::Combine(testing::Values("text", "chats"),
                                          testing::Values("bf16", "fp8")),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" +
                                  std::get<1>(test.param);
                         });

TEST_P(PackedJob, FollowsTheCpuOnTheFastestKernelsAndResumesToTheSameBits) {
  const std::string precision = std::get<1>(GetParam());
  if (precision == "fp8" && !HasFp8()) GTEST_SKIP() << "this GPU has no FP8";
  Arguments job = AlignedModel();
  job.insert(job.end(),
             {"data.train=" + WriteRecords(), "data.tokenizer=bytes",
              "data.chat_template=plain", "data.sequence_length=208",
              "training={steps: 4, global_batch_size: 3}",
              "training.precision=" + precision, "checkpoint.every_steps=2"});
  ASSERT_TRUE(Succeeded(Train(job)));
  if (OnHarness()) {
    const std::string choices =
        Contents(folder_.Path("out/kernel-choices.txt"));
    EXPECT_TRUE(Mentions(choices, {"attention=hopper"}));
    for (const char* epilogue : {"SwiGLU", "SwiGLU's gradient"})
      EXPECT_THAT(choices, testing::ContainsRegex(fmt::format(
                               "with {}( summed fast)? on . SMs=1", epilogue)));
  }
  const std::string undisturbed = Weights();
  RollBackTo(2);
  ASSERT_TRUE(Exited(Train(job), 0, {"Resuming from step 2"}));
  EXPECT_TRUE(Weights() == undisturbed);
  job.insert(job.end(), {"resources.device=cpu", Set("output_dir", "cpu")});
  ASSERT_TRUE(Succeeded(Train(job)));
  EXPECT_THAT(Column("loss"),
              Pointwise(DoubleNear(1e-2), Column("loss", "cpu")));
}

// Its rows are shorter than the job's length, and differ from step to step.
TEST_F(GpuJob, UnpackedChatsInFp8FollowTheCpu) {
  if (!HasFp8()) GTEST_SKIP() << "this GPU has no FP8";
  Arguments job = AlignedModel();
  job.insert(
      job.end(),
      {"data.train=" + Golden("chats.jsonl"), "data.tokenizer=bytes",
       "data.chat_template=plain",
       "data={sequence_length: 256, packing: false}",
       "tuning.sharding=optimizer", "training={precision: fp8, steps: 6}",
       "training={global_batch_size: 3, micro_batch_size: 1}"});
  ASSERT_TRUE(Succeeded(Train(job)));
  job.insert(job.end(), {"resources.device=cpu", Set("output_dir", "cpu")});
  ASSERT_TRUE(Succeeded(Train(job)));
  EXPECT_THAT(Column("loss"),
              Pointwise(DoubleNear(1e-2), Column("loss", "cpu")));
}

TEST_F(OneGpuJob, EachFusionAndResidualTypeFollowsPyTorch) {
  for (const auto& [family, tuning] :
       {std::pair{"gpt2", "fusion: always"},
        {"qwen3", "fusion: never, residual_dtype: fp32, recompute: mlp"}}) {
    ASSERT_TRUE(Succeeded(Train(
        {"model.path=" + Golden(family), "training.precision=bf16",
         fmt::format("tuning={{{}}}", tuning), Set("output_dir", family)})));
    EXPECT_THAT(Column("loss", family),
                Pointwise(DoubleNear(2e-2), Losses(family)));
  }
}

TEST_F(OneGpuJob, InFp8FollowsTheCpuAndResumesToTheSameBits) {
  if (!HasFp8()) GTEST_SKIP() << "this GPU has no FP8";
  Arguments job = AlignedModel();
  job.insert(job.end(),
             {"data.sequence_length=32", "training={precision: fp8, steps: 8}",
              "training={global_batch_size: 4, micro_batch_size: 2}",
              "checkpoint.every_steps=4"});
  ASSERT_TRUE(Succeeded(Train(job)));
  const std::string undisturbed = Weights();
  RollBackTo(4);
  ASSERT_TRUE(Exited(Train(job), 0, {"Resuming from step 4", "in fp8"}));
  EXPECT_TRUE(Weights() == undisturbed);
  job.insert(job.end(), {"resources.device=cpu", Set("output_dir", "cpu")});
  ASSERT_TRUE(Succeeded(Train(job)));
  EXPECT_THAT(Column("loss"),
              Pointwise(DoubleNear(1e-2), Column("loss", "cpu")));
}

TEST_F(OneGpuJob, InFp8IsRefusedOnAmpere) {
  if (!OnHarness()) GTEST_SKIP() << "it needs a GPU of a given kind";
  const ScopedVariable machine("LOCKSTEP_HARNESS_MACHINE", "capability=8.0");
  const Result result =
      Train({"model={path: null, preset: tiny}", "data.sequence_length=32",
             "training.precision=fp8"});
  EXPECT_NE(result.exit_code, 0);
  EXPECT_TRUE(Mentions(result.err, {"compute capability 8.9", "Use bf16"}));
}

TEST_F(OneGpuJob, KeepsTheResidualTypeThatItsFolderHad) {
  if (OnCpu()) GTEST_SKIP() << "it is about GPUs";
  const auto is_narrow = [&](const std::string& output, Arguments job) {
    job.insert(job.end(),
               {"training.precision=bf16", Set("output_dir", output)});
    EXPECT_TRUE(Succeeded(Train(job)));
    return ValueOf(
               ReadJsonObject(folder_.Path(output + "/lockstep-output.json")))
        .value("bf16_residual", false);
  };
  EXPECT_TRUE(is_narrow("new", {"training.steps=1"}));
  EXPECT_TRUE(is_narrow("new", {"training.steps=2", "resources.device=cpu"}));
  EXPECT_FALSE(is_narrow("old", {"training.steps=1", "resources.device=cpu"}));
  EXPECT_FALSE(is_narrow("old", {"training.steps=2"}));
}

TEST_F(OneGpuJob, PackedChatsScoreAsTheyDoOneByOne) {
  for (const std::string precision : {"fp32", "bf16"}) {
    ASSERT_TRUE(Succeeded(Train(
        {"data.train=" + Golden("chats.jsonl"), "data.tokenizer=bytes",
         "data.chat_template=chatml", "data.sequence_length=256",
         "training={steps: null, epochs: 1}", "training.global_batch_size=16",
         "training.micro_batch_size=1", "training.precision=" + precision,
         Set("output_dir", precision)})));
    EXPECT_NEAR(Column("loss", precision).at(0), Want("llama")["chats"]["loss"],
                precision == "fp32" ? 1e-4 : 2e-2);
  }
}

TEST_F(OneGpuJob, EvalAndSampleAgreeWithTheCpu) {
  const auto on = [&](const std::string& device, Arguments command) {
    command.insert(command.end(), {"--device", OnCpu() ? "cpu" : device});
    const Result result = Lockstep(command);
    EXPECT_TRUE(Succeeded(result));
    return result.out;
  };
  const Arguments eval = {"eval", Golden("gpt2"), Golden("tokens.bin"),
                          "--json"};
  EXPECT_NEAR(Json::parse(on("cuda", eval))["loss"],
              Json::parse(on("cpu", eval))["loss"], 1e-5);
  const Arguments sample = {
      "sample", Golden("llama"), "--tokenizer", "bytes",         "--prompt",
      "To be",  "--max-tokens",  "8",           "--temperature", "0"};
  EXPECT_EQ(on("cuda", sample), on("cpu", sample));
}

TEST_F(OneGpuJob, AMachineWithNoUsableGpuSaysWhy) {
  if (OnCpu()) GTEST_SKIP() << "it is about GPUs";
  setenv("CUDA_VISIBLE_DEVICES", "99", 1);
  for (const Result& result :
       {Train({}), Lockstep({"selftest", "--device", "cuda"})}) {
    EXPECT_NE(result.exit_code, 0);
    EXPECT_TRUE(Mentions(result.err, {"CUDA_VISIBLE_DEVICES holds \"99\""}));
  }
}

TEST_F(OneGpuJob, ThePlanIsForThisMachinesGpu) {
  if (OnCpu()) GTEST_SKIP() << "it is about GPUs";
  const auto hardware = [&](const std::string& device) {
    Arguments plan = With("plan", {"resources.device=" + device});
    plan.push_back("--json");
    return Json::parse(Lockstep(plan).out)["hardware"];
  };
  EXPECT_EQ(hardware("auto"), gpus_[0].model());
  EXPECT_EQ(hardware("cpu"), "cpu");
}

TEST_F(GpuJob, ThePlanIsForAsManyWorkersAsRunTakes) {
  if (OnCpu()) GTEST_SKIP() << "it is about GPUs";
  Arguments plan = With("plan", {});
  plan.push_back("--json");
  ASSERT_TRUE(Succeeded(Run({"training.steps=1"})));
  EXPECT_GT(Column("workers").at(0), 1);
  EXPECT_EQ(Json::parse(Lockstep(plan).out)["workers"], Column("workers")[0]);
}

TEST(SelfTest, PassesOnTheCpuAndNamesEachCase) {
  const Result result =
      Lockstep({"selftest", "--device", "cpu", "--only", "Ways"});
  EXPECT_TRUE(Succeeded(result));
  EXPECT_TRUE(Mentions(result.out, {"CPU", "ok     F16  RopeBothWays"}));
  EXPECT_THAT(result.out, testing::Not(testing::HasSubstr("Attention")));
  EXPECT_TRUE(
      Mentions(Lockstep({"selftest", "--device", "cpu", "--only", "ways"}).err,
               {"No case", "--only"}));
}

}  // namespace
}  // namespace lockstep
