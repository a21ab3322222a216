// The keys that say what trains, and what the plan makes of them.
#include "base/json.h"
#include "config/resolve.h"
#include "fit/fit.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

class Adaptation : public testing::Test {
 protected:
  absl::StatusOr<Resolution> Resolved(
      const std::vector<std::string>& settings) const {
    const std::string path =
        folder_.Write("job.yaml",
                      "model: {preset: llama3-8b}\ndata: {train: "
                      "a.txt}\ntraining: {steps: 5}\noutput_dir: out\n");
    ASSIGN_OR_RETURN(const JobFile file, JobFile::Read(path, settings));
    return ResolveJobFile(file, ResolveFor::kPlanning);
  }

  v1::Plan PlanOn(const std::string& gpu,
                  std::vector<std::string> settings) const {
    settings.insert(settings.begin(), "data.sequence_length=4096");
    v1::ResolvedJob job = ValueOf(Resolved(settings)).job;
    return FitJob(job, ValueOf(NamedGpu(gpu)));
  }

  // The golden Llama's adapter, with `changes` to its config.
  absl::StatusOr<Resolution> WithAdapter(
      const Json& changes, const std::string& setting = "name=a") const {
    const std::string golden = SourcePath("tests/golden/llama");
    Json config =
        ValueOf(ReadJsonObject(golden + "/adapter/adapter_config.json"));
    config.update(changes);
    folder_.Write("my adapter/adapter_config.json",
                  "\xEF\xBB\xBF" + config.dump());
    folder_.Write("my adapter/adapter_model.safetensors",
                  Contents(golden + "/adapter/adapter_model.safetensors"));
    return Resolved({"model.preset=null", "model.path=" + golden,
                     "model.adapter=" + folder_.Path("my adapter"), setting});
  }

  TempFolder folder_;
};

TEST_F(Adaptation, TrainsAsManyParametersAsPeftCounts) {
  const auto trained = [&](const std::string& model) {
    return PlanOn("h100", {"model=" + model}).trained_parameters();
  };
  EXPECT_EQ(trained("{lora: {}}"), 41'943'040);
  EXPECT_EQ(trained("{lora: {rank: 8, targets: [q_proj, v_proj]}}"), 3'407'872);
  EXPECT_EQ(trained("{lora: {}, freeze: 'model.layers.[0-7].*'}"),
            41'943'040 / 4 * 3);
  EXPECT_EQ(trained("{freeze: 'model.*'}"), 128'256 * 4096);
  EXPECT_EQ(trained("{freeze: '*', add_tokens: [<a>, <b>]}"), 2 * 2 * 4096);
}

TEST_F(Adaptation, ANameThatWouldDoNothingIsRefused) {
  for (const auto& [setting, cause, fix] :
       std::vector<std::array<std::string, 3>>{
           {"model.lora.targets=[q_proj, proj]", "model.lora.targets[1]",
            "gate_proj"},
           {"model.lora.targets=lm_head", "no linear layer of a block",
            "all-linear"},
           {"model.freeze=layers.0.*", "matches no tensor",
            "model.layers.0.self_attn"},
           {"model.freeze=*", "nothing to train", "Narrow"},
           {"model={lora: {}, freeze: '*'}", "no adapter to train", "Narrow"},
           {"model.quantize=nf4", "cannot train", "lora"},
           {"model.add_tokens=[<a>, <a>]", "already token 256", "Remove"},
           {"model.add_tokens=[[x]]", "model.add_tokens[0]", "quotes"},
           {"model.lora.rank=0", "model.lora.rank", "at least 1"},
           {"tuning={sharding: none, shard_group: 2}", "shard_group",
            "Remove"}}) {
    EXPECT_TRUE(
        FailsWith(Resolved({setting}), {"--set " + setting, cause, fix}));
  }
  EXPECT_TRUE(FailsWith(
      Resolved({"optimizer.state=compact", "training.precision=fp16"}),
      {"optimizer.state", "bf16"}));
  EXPECT_TRUE(
      FailsWith(Resolved({"resources.workers=6", "tuning.shard_group=4"}),
                {"must divide"}));
}

TEST_F(Adaptation, PeftsOptionsAreHonouredOrRefusedByName) {
  const Resolution dropout = ValueOf(
      WithAdapter({{"lora_dropout", 0.05}, {"a_later_option", nullptr}}));
  EXPECT_EQ(dropout.job.spec().model().lora().rank(), 4);
  EXPECT_EQ(dropout.job.spec().model().lora().dropout(), 0.05);
  v1::JobSpec queued = dropout.job.spec();
  const auto resolved_again = [&] {
    return ValueOf(ResolveJob(queued, ResolveFor::kPlanning))
        .job.spec()
        .model()
        .lora()
        .dropout();
  };
  EXPECT_EQ(resolved_again(), 0.05);
  // As a release that ignored it left the job in a coordinator's queue.
  queued.mutable_model()->mutable_lora()->clear_dropout();
  EXPECT_EQ(resolved_again(), 0);
  const Json refused = {{"use_dora", true},
                        {"lora_dropout", 1},
                        {"modules_to_save", {"lm_head"}},
                        {"bias", "all"},
                        {"lora_bias", true},
                        {"rank_pattern", {{"q_proj", 2}}},
                        {"alpha_pattern", {{"q_proj", 2}}},
                        {"target_parameters", {"a"}},
                        {"init_lora_weights", "pissa"},
                        {"peft_type", "IA3"},
                        {"task_type", "SEQ_CLS"},
                        {"trainable_token_indices", {5}},
                        {"a_later_option", 1}};
  for (const auto& [key, value] : refused.items())
    EXPECT_TRUE(FailsWith(WithAdapter({{key, value}}), {"model.adapter", key}));
  EXPECT_TRUE(FailsWith(WithAdapter(Json::object(), "model.lora.rank=8"),
                        {"Remove model.lora"}));
  EXPECT_TRUE(
      FailsWith(WithAdapter(Json::object(),
                            "model.path=" + SourcePath("tests/golden/gpt2")),
                {"no adapter for any layer"}));
}

TEST_F(Adaptation, LargeModelsFitFewGpus) {
  constexpr const char* kQlora = "model={lora: {}, quantize: nf4}";
  constexpr const char* k70b = "model.preset=llama3-70b";
  EXPECT_TRUE(PlanOn("h100", {"model.lora={}"}).fits());
  EXPECT_TRUE(PlanOn("h100", {"optimizer.state=compact"}).fits());
  EXPECT_TRUE(PlanOn("rtx4090", {kQlora}).fits());
  EXPECT_TRUE(PlanOn("h100", {k70b, kQlora}).fits());
  const v1::Plan sharded = PlanOn(
      "h100", {k70b, "resources.workers=32", "training.global_batch_size=32"});
  EXPECT_TRUE(sharded.fits());
  EXPECT_EQ(sharded.sharding(), v1::TuningSpec::SHARDING_WEIGHTS);
}

TEST_F(Adaptation, ARefusalNamesTheCheapestChangesAndMakesNone) {
  const v1::Plan plan = PlanOn("h100", {});
  EXPECT_FALSE(plan.fits());
  EXPECT_EQ(plan.trained_parameters(), plan.parameters());
  EXPECT_TRUE(Mentions(plan.advice(),
                       {"--set resources.workers=4", "changes what is learned",
                        "--set optimizer.state=compact"}));
  EXPECT_TRUE(
      Mentions(PlanOn("a100-40gb", {}).advice(), {"--set model.lora.rank=16"}));
  EXPECT_TRUE(Mentions(PlanOn("h100", {"model.preset=llama3-70b"}).advice(),
                       {"--set model.lora.rank=16 --set model.quantize=nf4"}));
}

TEST(ShardGroups, HideMostOfThe13bModelsTraffic) {
  for (const auto& [workers, most] : {std::pair{64, 0.1}, {512, 0.2}}) {
    const JobFile file =
        ValueOf(JobFile::Read(SourcePath("config/examples/llama-13b.yaml"),
                              {fmt::format("resources.workers={}", workers)}));
    v1::ResolvedJob job =
        ValueOf(ResolveJobFile(file, ResolveFor::kPlanning)).job;
    const v1::Plan plan = FitJob(job, ValueOf(NamedGpu("a100-80gb")));
    EXPECT_LT(plan.shard_group(), workers);
    EXPECT_LT(plan.with_overlap().exposed_communication_seconds() /
                  plan.estimated_step_seconds(),
              most);
  }
}

}  // namespace
}  // namespace lockstep
