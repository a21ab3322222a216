#include <sstream>

#include "base/json.h"
#include "base/random.h"
#include "config/foreign_keys.h"
#include "config/resolve.h"
#include "config/spec_fields.h"
#include "fit/fit.h"
#include "model/presets.h"
#include "plan/bucket_plan.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using testing::ElementsAre;

constexpr std::string_view kSmallestJob =
    "model: {preset: tiny}\ndata: {train: a.txt}\ntraining: {steps: "
    "5}\noutput_dir: out\n";

class JobFileTest : public testing::Test {
 protected:
  absl::StatusOr<v1::ResolvedJob> Resolve(
      std::string_view text,
      const std::vector<std::string>& overrides = {}) const {
    folder_.Write("a.txt", "text");
    ASSIGN_OR_RETURN(const JobFile file,
                     JobFile::Read(folder_.Write("job.yaml", text), overrides));
    ASSIGN_OR_RETURN(const Resolution resolution,
                     ResolveJobFile(file, ResolveFor::kTraining));
    return resolution.job;
  }

  TempFolder folder_;
};

TEST_F(JobFileTest, PathsAreRelativeToTheFileAndDefaultsAreFilled) {
  const v1::ResolvedJob job = ValueOf(Resolve(kSmallestJob));
  EXPECT_THAT(job.train_files(0).paths(), ElementsAre(folder_.Path("a.txt")));
  EXPECT_EQ(job.spec().output_dir(), folder_.Path("out"));
  EXPECT_EQ(job.spec().name(), "out");
  EXPECT_EQ(job.spec().training().precision(),
            v1::TrainingSpec::PRECISION_BF16);
  EXPECT_EQ(job.spec().optimizer().adamw().beta2(), 0.95);
}

TEST_F(JobFileTest, AnotherTrainersKeyPointsAtOurs) {
  for (const auto& [theirs, ours] :
       {std::pair{"optimizer.adamw.lr", "optimizer.adamw.learning_rate"},
        {"model.lora_r", "model.lora.rank"},
        {"warmup_ratio", "schedule.warmup_fraction"},
        {"data.micro_batch_size", "training.micro_batch_size"}})
    EXPECT_TRUE(FailsWith(Resolve(kSmallestJob, {std::string(theirs) + "=1"}),
                          {theirs, ours}));
  const std::string page = Contents(SourcePath("docs/other-trainers.md"));
  for (const auto& [theirs, ours] : ForeignKeys()) {
    const std::string key = ours.substr(0, ours.find('['));
    EXPECT_OK(
        JobFile::Read(folder_.Path("job.yaml"), {key + "=null"}).status());
    EXPECT_TRUE(Mentions(page, {"`" + theirs + "`"}));
  }
}

TEST_F(JobFileTest, TheKeysThatWeLackAreTheManualsWithItsLines) {
  const std::string page = Contents(SourcePath("docs/other-trainers.md"));
  const size_t table = page.find("| theirs | here |");
  std::istringstream rows(page.substr(table, page.find("\n\n", table) - table));
  std::map<std::string, std::string> documented;
  for (std::string row; std::getline(rows, row);) {
    const size_t bar = row.find(" | ");
    std::string line = row.substr(bar + 3, row.size() - bar - 5);
    std::erase(line, '[');
    for (size_t link = 0; (link = line.find("](")) != std::string::npos;)
      line.erase(link, line.find(')', link) + 1 - link);
    for (size_t open = row.find('`'); open < bar;) {
      const size_t close = row.find('`', open + 1);
      documented[row.substr(open + 1, close - open - 1)] = line;
      open = row.find('`', close + 1);
    }
  }
  EXPECT_EQ(documented, KeysWithNoEquivalent());
}

TEST_F(JobFileTest, AllUnknownKeysAreListedBeforeAnyOtherFault) {
  const auto job = Resolve(
      "optimizer: adamw_torch\nneftune_noise_alpha: 5\nlora_r: 8\n"
      "data: {train: [a.txt, {path: a.txt, wieght: 2}]}\nxformers: true\n");
  EXPECT_TRUE(FailsWith(
      job,
      {"job.yaml:2: neftune_noise_alpha is not a job key. There is no noise",
       "job.yaml:3: lora_r", "nearest is data.train[1].weight",
       "job.yaml:5: xformers is not a job key. docs/job-file.md"}));
}

TEST_F(JobFileTest, ValuesThatLookUnsetStillOverrideDefaults) {
  const auto keys =
      Flatten(ValueOf(Resolve(kSmallestJob,
                              {"data.shuffle=false", "training.max_grad_norm=0",
                               "training.seed=0", "training.steps=1e3",
                               "checkpoint={keep: 1_000}"}))
                  .spec(),
              "");
  const std::map<std::string, std::string> want = {
      {"data.shuffle", "false"},   {"training.max_grad_norm", "0"},
      {"training.seed", "0"},      {"training.steps", "1000"},
      {"checkpoint.keep", "1000"}, {"checkpoint.every_steps", "200"}};
  EXPECT_THAT(keys, testing::IsSupersetOf(want));
}

TEST_F(JobFileTest, APlainOverrideIsTakenAsTyped) {
  for (const std::string name : {"run #3", "*.txt", "a: b", "&c", "~"}) {
    EXPECT_EQ(ValueOf(Resolve(kSmallestJob, {"name=" + name})).spec().name(),
              name);
  }
}

TEST_F(JobFileTest, ReadsTheSameWithABomCrlfAndDocumentMarkers) {
  const auto saved = Resolve(
      "\xEF\xBB\xBF---\r\nmodel:\r\n  preset: tiny\r\n\r\ndata: {train: "
      "['a.txt']}\r\ntraining: {steps: \"5\"}\r\n"
      "tuning:\r\noutput_dir: ./out/\r\n...\r\n");
  EXPECT_EQ(Flatten(ValueOf(saved).spec(), ""),
            Flatten(ValueOf(Resolve(kSmallestJob)).spec(), ""));
}

TEST_F(JobFileTest, ErrorsNameTheLineTheCauseAndTheFix) {
  const auto with = [&](const std::string& more) {
    return Resolve(std::string(kSmallestJob) + more);
  };
  EXPECT_TRUE(FailsWith(with("schedule:\n  warmup_step: 3\n"),
                        {"job.yaml:6", "schedule.warmup_step ",
                         "nearest is schedule.warmup_steps"}));
  EXPECT_TRUE(FailsWith(with("learning_rate: 1\n"),
                        {"job.yaml:5", "optimizer.adamw.learning_rate"}));
  EXPECT_TRUE(
      FailsWith(with("training: {seed: 2}\n"),
                {"job.yaml:5", "training is given twice", "job.yaml:3"}));
  EXPECT_TRUE(FailsWith(with("schedule: {kind: step}\n"),
                        {"job.yaml:5", "cosine, constant, linear or wsd"}));
  EXPECT_TRUE(FailsWith(with("resources: {workers: 1.5}\n"),
                        {"resources.workers", "whole number"}));
  EXPECT_TRUE(FailsWith(with("resources: {workers: 1.000}\n"),
                        {"resources.workers", "whole number"}));
  EXPECT_TRUE(FailsWith(with("optimizer:\n  adamw:\n    beta1: 1\n"),
                        {"job.yaml:7", "below 1"}));
  EXPECT_TRUE(FailsWith(with("optimizer: {adamw: {epsilon: .nan}}\n"),
                        {"epsilon", "a number"}));
  EXPECT_TRUE(FailsWith(with("name: [a]\n"), {"job.yaml:5", "one value"}));
  EXPECT_TRUE(FailsWith(with("tuning: fast\n"), {"job.yaml:5", "mapping"}));
  EXPECT_TRUE(FailsWith(with("tuning: {overlap: true\n"), {"not valid YAML"}));
  EXPECT_TRUE(
      FailsWith(with("tuning:\n\toverlap: true\n"), {"Line 6 has a tab"}));
  EXPECT_TRUE(FailsWith(with("name:\u00A0a\ntuning: {}\n"),
                        {"Line 5 has a no-break space"}));
  EXPECT_TRUE(FailsWith(with("tuning:\n  overlap:\u00A0true\n"),
                        {"Line 6 has a no-break space"}));
  EXPECT_TRUE(FailsWith(Resolve("# nothing\n"), {"job.yaml is empty"}));
  EXPECT_TRUE(FailsWith(with("---\nname: b\n"),
                        {"job.yaml:6", "second YAML document"}));
  EXPECT_TRUE(FailsWith(with("api_version: lockstep/v9\n"),
                        {"job.yaml:5", "lockstep/v1"}));
  EXPECT_TRUE(
      FailsWith(Resolve(kSmallestJob, {"training={steps: 2, epochs: 1}"}),
                {"job.yaml:3", "both"}));
  EXPECT_TRUE(FailsWith(Resolve(kSmallestJob, {"training.step=1"}),
                        {"nearest is training.steps"}));
  EXPECT_TRUE(FailsWith(Resolve(kSmallestJob, {"output_dir="}),
                        {"output_dir is missing"}));
}

TEST_F(JobFileTest, HugeOrDeepInputIsRefused) {
  EXPECT_TRUE(FailsWith(Resolve(std::string(2 << 20, '#')),
                        {"over the limit of 1 MiB"}));
  EXPECT_TRUE(
      FailsWith(Resolve("name: " + std::string(100'000, '[')), {"job.yaml:1"}));
  EXPECT_TRUE(FailsWith(Resolve("{name: a}\n,"), {"job.yaml:2", "stray"}));
  EXPECT_TRUE(FailsWith(Resolve(kSmallestJob, {"tuning={},"}),
                        {"--set tuning={},", "stray"}));
  EXPECT_TRUE(FailsWith(Resolve("data: &a {train: [*a]}"), {"job.yaml:1"}));
}

TEST(Resolve, RefusesWhatANewerClientSent) {
  v1::JobSpec spec;
  spec.mutable_training()->set_precision(
      static_cast<v1::TrainingSpec::Precision>(9));
  EXPECT_TRUE(FailsWith(ResolveJob(spec, ResolveFor::kPlanning),
                        {"TrainingSpec", "Upgrade"}));
}

absl::StatusOr<ModelConfig> Config(const std::string& family,
                                   const std::string& members) {
  return ParseModelConfig(
      fmt::format(R"({{"model_type": "{}", "num_hidden_layers": 2{}{}}})",
                  family, members.empty() ? "" : ", ", members),
      "config.json");
}

TEST(HfConfig, AbsentIsNotNull) {
  EXPECT_THAT(ValueOf(Config("mistral", "")).shape.windows(),
              ElementsAre(4096, 4096));
  EXPECT_THAT(
      ValueOf(Config("mistral", R"("sliding_window": null)")).shape.windows(),
      ElementsAre(0, 0));
  EXPECT_THAT(
      ValueOf(Config("qwen2", R"("sliding_window": 8, "max_window_layers": 0)"))
          .shape.windows(),
      ElementsAre(0, 0));
  EXPECT_EQ(ValueOf(Config("mistral", "")).shape.key_value_heads(), 8);
  EXPECT_EQ(ValueOf(Config("mistral", R"("num_key_value_heads": null)"))
                .shape.key_value_heads(),
            32);
  EXPECT_EQ(
      ValueOf(Config("qwen3", R"("hidden_size": 1024)")).shape.head_size(),
      128);
  EXPECT_TRUE(ValueOf(Config("gpt2", "")).asks_for_dropout);
}

TEST(HfConfig, BothSpellingsOfRopeAgreeAndAreBothExported) {
  const std::string scaling =
      R"("factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192)";
  const ModelConfig four = ValueOf(Config(
      "llama", R"("rope_theta": 500000, "rope_scaling": {"type": "llama3", )" +
                   scaling + "}"));
  const ModelConfig five = ValueOf(Config(
      "llama",
      R"("mine": 1, "rope_parameters": {"rope_theta": 5e5, "rope_type": "llama3", )" +
          scaling + "}"));
  EXPECT_EQ(Flatten(four.shape, ""), Flatten(five.shape, ""));
  const std::string exported =
      ValueOf(ExportModelConfig(five.json, five.shape, DType::kBF16));
  EXPECT_EQ(Flatten(ValueOf(ParseModelConfig(exported, "")).shape, ""),
            Flatten(five.shape, ""));
  const Json json = Json::parse(exported);
  EXPECT_EQ(json["rope_theta"], 500000);
  EXPECT_EQ(json["rope_scaling"]["factor"], 8);
  EXPECT_EQ(json["torch_dtype"], "bfloat16");
  EXPECT_EQ(json["mine"], 1);
}

TEST(HfConfig, RefusesByNameWhatItWouldComputeDifferently) {
  EXPECT_TRUE(FailsWith(
      Config("qwen2", R"("rope_scaling": {"type": "dynamic", "factor": 4})"),
      {"config.json", "dynamic"}));
  EXPECT_TRUE(FailsWith(Config("qwen2_moe", R"("num_experts": 60)"),
                        {"qwen2_moe", "mixture of experts"}));
  EXPECT_TRUE(FailsWith(
      Config("qwen3_next", R"("text_config": {"linear_num_value_heads": 32})"),
      {"qwen3_next", "linear attention"}));
  EXPECT_TRUE(
      FailsWith(Config("gemma3_text", R"("final_logit_softcapping": 30.0)"),
                {"final_logit_softcapping"}));
  EXPECT_TRUE(FailsWith(
      Config("mistral3", R"("text_config": {"model_type": "ministral3"})"),
      {"ministral3"}));
  EXPECT_TRUE(FailsWith(
      Config(
          "phi3",
          R"("rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]})"),
      {"short_factor", "48 numbers"}));
  EXPECT_TRUE(FailsWith(Config("llama", R"("partial_rotary_factor": 0.5)"),
                        {"partial_rotary_factor"}));
  EXPECT_TRUE(FailsWith(Config("llama", R"("hidden_act": "relu")"),
                        {"hidden_act", "silu"}));
  EXPECT_TRUE(FailsWith(Config("llama", R"("quantization_config": {})"),
                        {"unquantized"}));
  EXPECT_TRUE(FailsWith(
      Config("llama", R"("architectures": ["LlamaForSequenceClassification"])"),
      {"LlamaForCausalLM"}));
  EXPECT_TRUE(FailsWith(Config("llama", R"("num_key_value_heads": 5)"),
                        {"multiple of"}));
  EXPECT_TRUE(FailsWith(Config("llama", R"("hidden_size": 0)"),
                        {"hidden_size", "from 1 to"}));
  EXPECT_TRUE(FailsWith(Config("llama", R"("hidden_size": 16777216)"),
                        {"over 1e+13 parameters"}));
  EXPECT_TRUE(
      FailsWith(Config("gpt2", R"("scale_attn_by_inverse_layer_idx": true)"),
                {"scale_attn_by_inverse_layer_idx"}));
}

TEST(Presets, HaveThePublishedParameterCounts) {
  for (const auto& [name, count] :
       {std::pair<std::string, int64_t>{"gpt2-124m", 124'439'808},
        {"smollm2-135m", 134'515'008},
        {"qwen2.5-1.5b", 1'543'714'304},
        {"qwen2.5-7b", 7'615'616'512},
        {"qwen3-0.6b", 596'049'920},
        {"qwen3-4b", 4'022'468'096},
        {"gemma4-e2b", 4'628'569'344},
        {"gemma4-e4b", 7'463'013'376},
        {"gemma4-31b", 30'697'345'280},
        {"gemma4-26b-a4b", 25'233'141'760},
        {"llama3-70b", 70'553'706'496},
        {"llama-7b", 6'738'415'616},
        {"llama3-8b", 8'030'261'248},
        {"llama-13b", 13'015'864'320},
        {"mixtral-8x7b", 46'702'792'704},
        {"qwen3-30b-a3b", 30'532'122'624},
        {"qwen3.5-0.8b", 752'393'024},
        {"qwen3.5-4b", 4'205'751'296},
        {"qwen3.5-27b", 26'895'998'464},
        {"qwen3.5-35b-a3b", 34'660'610'688},
        {"gpt-oss-20b", 20'914'757'184},
        {"gpt-oss-120b", 116'829'156'672}}) {
    EXPECT_EQ(
        ModelDescription(ValueOf(PresetConfig(name)).shape).ParameterCount(),
        count)
        << name;
  }
}

TEST(Buckets, TileTheLayoutAndDivideAmongAnyWorkers) {
  Random random(1);
  for (int trial = 0; trial < 50; ++trial) {
    const auto workers = static_cast<int>(random.Between(1, 24));
    const ModelDescription model(
        ValueOf(PresetConfig(trial % 2 == 0 ? "gpt2-124m" : "llama3-8b"))
            .shape);
    const auto layout = ParameterLayout::OfTrained(model, workers);
    const std::vector<Bucket> buckets = PlanBuckets(
        layout, {.workers = workers,
                 .shard_weights = trial % 3 == 0,
                 .bucket_bytes = int64_t{1} << random.Between(0, 36)});
    int64_t covered = 0;
    for (const Bucket& bucket : buckets) {
      EXPECT_EQ(std::exchange(covered, bucket.extent.end), bucket.extent.begin);
      EXPECT_EQ(bucket.extent.size() % (128 * workers), 0);
      for (const Parameter* parameter : layout.parameters()) {
        if (Intersection(layout.ExtentOf(*parameter), bucket.extent).size() ==
            0)
          continue;
        EXPECT_EQ(parameter->is_vector(), bucket.holds_vectors)
            << parameter->name;
        EXPECT_THAT(bucket.fetched_with, testing::AnyOf(-1, parameter->block));
      }
    }
    EXPECT_EQ(covered, layout.size());
    EXPECT_FALSE(buckets.back().transient);
  }
}

TEST_F(JobFileTest, ThePlanKeepsWhatTheJobSetAndAdvisesOnTheRest) {
  const auto plan = [&](const std::string& tuning) {
    v1::ResolvedJob job = ValueOf(Resolve(
        kSmallestJob,
        {"model.preset=llama-13b", "resources.workers=8", "tuning=" + tuning}));
    return FitJob(job, ValueOf(NamedGpu("a100-80gb")));
  };
  const auto state_gib = [](const v1::Plan& p) {
    return (p.memory().weights() + p.memory().gradients() +
            p.memory().optimizer()) /
           0x1p30;
  };
  // 2 + 4 + 12 bytes a parameter, with the sharded parts divided by 8.
  EXPECT_NEAR(state_gib(plan("{sharding: none}")), 218, 1);
  EXPECT_NEAR(state_gib(plan("{sharding: optimizer}")), 91, 1);
  EXPECT_NEAR(state_gib(plan("{sharding: gradients}")), 49, 2);
  EXPECT_TRUE(Mentions(plan("{sharding: optimizer}").advice(),
                       {"It fits with --set tuning.sharding=gradients"}));
  EXPECT_EQ(plan("{}").sharding(), v1::TuningSpec::SHARDING_GRADIENTS);
}

TEST(Hardware, AGpuIsKnownByAWholeWordOfItsName) {
  for (const auto& [model, mib, name] :
       {std::tuple{"NVIDIA B200", 183359, "b200"},
        {"NVIDIA L4", 23034, "l4"},
        {"NVIDIA A10G", 23028, "a10g"},
        {"NVIDIA L40S", 46068, "l40s"},
        {"NVIDIA A100-SXM4-40GB", 40960, "a100-40gb"},
        {"NVIDIA GeForce RTX 4090", 24564, "rtx4090"},
        {"NVIDIA L40", 46068, ""}}) {
    v1::Gpu gpu;
    gpu.set_model(model);
    gpu.set_memory_bytes(int64_t{mib} << 20);
    const Hardware node = GpuNode(gpu, 1);
    ASSERT_EQ(node.known_model, *name != '\0') << model;
    if (!node.known_model) continue;
    EXPECT_EQ(node.half_flops, ValueOf(NamedGpu(name)).half_flops) << model;
  }
}

TEST_F(JobFileTest, MixturesOfExpertsFitTheGpusThatPeopleHave) {
  const std::string lora = "model.lora={rank: 8}";
  for (const auto& [preset, gpu, length, setting, workers] :
       {std::tuple{"qwen3-30b-a3b", "h100", 4096, lora, 1},
        {"gpt-oss-20b", "h100", 4096, lora, 1},
        {"gpt-oss-120b", "h200", 4096, lora, 1},
        {"gpt-oss-20b", "rtx4090", 2048, lora, 1},
        {"qwen3-30b-a3b", "h100", 4096, "optimizer.state=compact", 8}}) {
    v1::ResolvedJob job = ValueOf(
        Resolve(kSmallestJob, {fmt::format("model.preset={}", preset), setting,
                               fmt::format("data.sequence_length={}", length),
                               fmt::format("resources.workers={}", workers),
                               "training.global_batch_size=8"}));
    const v1::Plan plan = FitJob(job, ValueOf(NamedGpu(gpu)));
    EXPECT_TRUE(plan.fits())
        << preset << " on " << gpu << ": " << plan.advice();
  }
}

TEST_F(JobFileTest, ThePlanLeavesMemoryFreeWhereALayoutDoes) {
  const auto plan = [&](double memory_bytes, const std::string& tuning) {
    v1::ResolvedJob job = ValueOf(Resolve(
        kSmallestJob, {"model.preset=qwen2.5-1.5b", "data.sequence_length=1024",
                       "training.global_batch_size=1", "tuning=" + tuning}));
    Hardware gpu = ValueOf(NamedGpu("a100-80gb"));
    gpu.memory_bytes = memory_bytes;
    return FitJob(job, gpu);
  };
  const double tight = 1.01 * plan(1e12, "{}").bytes_per_worker();
  EXPECT_LE(plan(tight, "{}").bytes_per_worker(), 0.97 * tight);
  EXPECT_TRUE(plan(tight, "{recompute: none}").fits());
}

TEST_F(JobFileTest, ThePlanAdvisesNoMoreWorkersThanABatchHasSequences) {
  const auto advice = [&](int batch) {
    v1::ResolvedJob job = ValueOf(Resolve(
        kSmallestJob, {"model.preset=llama3-70b", "data.sequence_length=1024",
                       fmt::format("training.global_batch_size={}", batch)}));
    return FitJob(job, ValueOf(NamedGpu("a100-80gb"))).advice();
  };
  EXPECT_TRUE(
      Mentions(advice(8), {"workers=32 --set training.global_batch_size=32"}));
  EXPECT_THAT(advice(24), testing::HasSubstr("workers=24 or"));
}

}  // namespace
}  // namespace lockstep
