#include <google/protobuf/text_format.h>
#include <gtest/gtest-spi.h>

#include <cmath>
#include <numeric>

#include "base/random.h"
#include "kernels/reference/reference_device.h"
#include "model/hf_config.h"
#include "model/presets.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"
#include "worker/engine/activation_offloader.h"
#include "worker/engine/dry_run.h"
#include "worker/engine/layers/balance_loss.h"
#include "worker/engine/objective/next_token.h"
#include "worker/engine/parameter_source.h"
#include "worker/engine/transformer.h"
#include "worker/engine/update/schedule.h"
#include "worker/engine/worker_plan.h"

namespace lockstep {
namespace {

// Random weights and their gradients, in FP64 on the host.
class HostParameters final : public WeightAccess, public GradientAccess {
 public:
  explicit HostParameters(const ModelDescription& model) {
    Random random(1);
    for (const Parameter& parameter : model.parameters()) {
      weights_.emplace_back(StoredElementsOf(parameter));
      gradients_.emplace_back(StoredElementsOf(parameter));
      const TensorStack view = TensorStack::Of(
          Stored(parameter), parameter.is_vector() ? 1 : parameter.matrices());
      const int64_t rows = parameter.rows / view.count;
      for (int64_t row = 0; row < parameter.rows; ++row) {
        for (int64_t col = 0; col < parameter.cols; ++col)
          view[row / rows].As<double>(row % rows)[col] =
              0.3 * random.Normal() + (parameter.is_vector() ? 1 : 0);
      }
    }
  }

  Tensor Stored(const Parameter& parameter) override {
    return Over(weights_, parameter);
  }
  Tensor Gradient(const Parameter& parameter) override {
    EXPECT_EQ(parameter.storage, Storage::kTrainable) << parameter.name;
    return Over(gradients_, parameter);
  }

 private:
  using Values = std::vector<std::vector<double>>;

  static Tensor Over(Values& values, const Parameter& parameter) {
    return ViewOf(parameter,
                  reinterpret_cast<std::byte*>(values[parameter.index].data()),
                  DType::kF64);
  }

  Values weights_;
  Values gradients_;
};

// Changes an op before it runs.
using OpFault = std::function<void(Op&, const LayerContext&)>;

struct StreamWithFault final : DryRunStream {
  void Run(const Op& op) override {
    Op own = op;
    if (fault) fault(own, *context);
    real->Run(own);
  }
  void Copy(const void* from, void* to, int64_t bytes) override {
    real->Copy(from, to, bytes);
  }
  absl::Status Synchronize() override { return real->Synchronize(); }

  std::unique_ptr<Stream> real;
  OpFault fault;
  const LayerContext* context = nullptr;
};

// The whole model in FP64 on the reference, whose memory the host can touch.
// The batch has two sequences, a document boundary and untrained tokens.
class ReferenceModel {
 public:
  ReferenceModel(const ModelDescription& model, const Workload& work,
                 const OpFault& fault = {})
      : arena_(ValueOf(Arena::Allocate(*device_, PlanMemory(model, work)))),
        parameters_(model),
        context_(model, work, arena_, parameters_, &parameters_, *stream_) {
    stream_->real = device_->CreateStream(StreamRole::kCompute);
    stream_->fault = fault;
    stream_->context = &context_;
    EXPECT_OK(PrepareTransformer(context_));
    offloader_ = ValueOf(ActivationOffloader::Create(arena_.plan(), *device_));
    context_.UseOffloader(offloader_.get());
    std::array<int32_t, 16> tokens = {5, 9, 5, 260, 1, 7, 7, 2,
                                      8, 5, 0, 4,   6, 9, 9, 1};
    std::array<int32_t, 16> targets = {
        9, 5, kNoTarget, 1, 7, 7, 2, 8, kNoTarget, 0, 4, 6, 9, 9, 1, 260};
    std::array<int32_t, 16> positions = {0, 1, 2, 0, 1, 2, 3, 4,
                                         0, 1, 2, 3, 4, 5, 6, 7};
    UploadBatch({tokens.data(), targets.data(), positions.data()},
                arena_[arena_.plan().batch], *stream_);
    Random random(3);
    const Tensor keys = arena_[arena_.plan().dropout_keys];
    for (int64_t i = 0; i < keys.cols; ++i)
      keys.As<uint32_t>()[i] = static_cast<uint32_t>(random.Bits());
  }

  double* Weights(const Parameter& parameter) {
    return parameters_.Stored(parameter).As<double>();
  }
  double* Gradients(const Parameter& parameter) {
    return parameters_.Gradient(parameter).As<double>();
  }

  // The sum of the cross-entropies, and the weighted balance loss.
  double Loss(bool backward) {
    constexpr double kDocuments = 3;
    const MemoryPlan& plan = arena_.plan();
    const StepInputs inputs;
    auto* state = new (arena_[plan.update_state].data) UpdateState();
    auto* totals = arena_[plan.totals].As<StepTotals>();
    const bool has_experts = plan.documents.present();
    if (has_experts) *arena_[plan.documents].As<double>() = kDocuments;
    stream_->Run(Zero{arena_[plan.totals]});
    MicroBatch batch =
        MicroBatch::Over(arena_[plan.batch], context_.work().sequence_length);
    batch.dropout_keys = arena_[plan.dropout_keys];
    ForwardTransformer(context_, batch);
    if (backward) {
      NextTokenObjective().Backward(context_, totals, &inputs, state);
      BackwardTransformer(context_);
    } else {
      NextTokenObjective().Score(context_, totals);
      BackwardBalanceLoss(context_);
    }
    EXPECT_OK(stream_->Synchronize());
    if (!has_experts) return totals->loss_sum;
    return totals->loss_sum + context_.work().training.router_balance() *
                                  *arena_[plan.balance_loss].As<double>() /
                                  kDocuments;
  }

 private:
  std::unique_ptr<Device> device_ = CreateReferenceDevice();
  std::unique_ptr<StreamWithFault> stream_ =
      std::make_unique<StreamWithFault>();
  Arena arena_;
  HostParameters parameters_;
  LayerContext context_;
  std::unique_ptr<ActivationOffloader> offloader_;
};

void ExpectFiniteDifferences(const ModelDescription& described, Workload work,
                             const OpFault& fault = {}) {
  work.compute = DType::kF64;
  work.sequence_length = 8;
  work.micro_batch_size = work.batch_size = 2;
  ReferenceModel model(described, work, fault);
  model.Loss(/*backward=*/true);
  Random random(2);
  for (const Parameter& parameter : described.parameters()) {
    if (parameter.storage != Storage::kTrainable) continue;
    // The slope along a random direction depends on every element's gradient.
    std::vector<double> direction(parameter.size());
    for (double& component : direction) component = random.Normal();
    const auto loss_after_moving = [&](double distance) {
      for (int64_t i = 0; i < parameter.size(); ++i)
        model.Weights(parameter)[i] += distance * direction[i];
      return model.Loss(/*backward=*/false);
    };
    const double slope = std::inner_product(direction.begin(), direction.end(),
                                            model.Gradients(parameter), 0.0);
    // Where the loss is steep, it curves sharply too.
    const double step = 1e-6 * std::min(1.0, 50 / std::abs(slope));
    const double above = loss_after_moving(step);
    const double below = loss_after_moving(-2 * step);
    loss_after_moving(step);
    EXPECT_GT(std::abs(slope), 1e-5) << parameter.name;
    EXPECT_NEAR(slope, (above - below) / (2 * step),
                1e-7 + 1e-6 * std::abs(slope))
        << parameter.name;
  }
}

class BackwardPass : public testing::TestWithParam<std::string> {
 protected:
  static v1::ModelShape Shape() {
    v1::ModelShape shape =
        ValueOf(
            ReadModelConfig(SourcePath(
                "tests/golden/" + GetParam().substr(0, GetParam().find('_')))))
            .shape;
    // Its row is given no gradient, though the loss has a slope there.
    shape.clear_padding_token();
    if (GetParam() == "gpt2_erf")
      shape.set_activation(v1::ModelShape::ACTIVATION_GELU_ERF);
    return shape;
  }
};

INSTANTIATE_TEST_SUITE_P(Families, BackwardPass,
                         testing::Values("gpt2", "gpt2_erf", "llama", "mistral",
                                         "qwen2", "qwen3", "gemma3", "granite",
                                         "olmo3", "phi3"),
                         [](const auto& test) { return test.param; });

TEST_P(BackwardPass, MatchesFiniteDifferencesForEveryParameter) {
  ExpectFiniteDifferences(ModelDescription(Shape()), {});
}

TEST_P(BackwardPass,
       MatchesThemWithFusedOpsANarrowResidualAndEachRecomputation) {
  for (const Recompute recompute :
       {Recompute::kNone, Recompute::kActivations, Recompute::kMlp}) {
    ExpectFiniteDifferences(
        ModelDescription(Shape()),
        {.on_gpu = true,
         .recompute = recompute,
         .narrow_residual = recompute != Recompute::kActivations,
         .fuses = true});
  }
}

TEST_P(BackwardPass, MatchesThemUnderAdaptersFreezingAndAddedTokens) {
  int trial = static_cast<int>(GetParam().size());
  for (
      const char* text :
      {R"(lora {rank: 3 alpha: 2 targets: "all-linear"})",
       R"(lora {rank: 2 alpha: 1 targets: ["v_proj", "up_proj", "c_fc", "qkv_proj"]} freeze: "*.0.*")",
       R"(freeze: ["*.k_proj.*", "*gate_proj*", "*.ln_1.*", "*embed*", "*.wte.*", "*.1.mlp.down_proj.*"])"}) {
    SCOPED_TRACE(text);
    v1::ModelSpec spec;
    ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &spec));
    v1::ModelShape shape = Shape();
    if (spec.lora().rank() != 2) {
      shape.mutable_added_tokens()->set_first_id(259);
      shape.mutable_added_tokens()->set_count(2);
    }
    ++trial;
    ExpectFiniteDifferences(ModelDescription(shape, spec),
                            {.on_gpu = trial % 2 == 0,
                             .recompute = static_cast<Recompute>(trial / 2 % 4),
                             .narrow_residual = trial % 3 == 0,
                             .fuses = trial % 2 == 0});
  }
}

// 16 tokens pick 2 of 12 experts, so some get none.
v1::ModelShape ExpertsShape(const std::string& keys) {
  return ValueOf(ParseModelConfig(R"({"vocab_size": 261, "hidden_size": 12,
      "intermediate_size": 10, "moe_intermediate_size": 6, "head_dim": 4,
      "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 3,
      "num_hidden_layers": 3, "num_local_experts": 12,
      "num_experts_per_tok": 2, )" + keys +
                                      "}",
                                  "config.json"))
      .shape;
}

TEST(ExpertsBackwardPass, MatchesFiniteDifferencesWithTheBalanceLoss) {
  int trial = 0;
  for (const char* keys :
       {R"("model_type": "qwen3_moe", "mlp_only_layers": [1])",
        R"("model_type": "mixtral")", R"("model_type": "gpt_oss")"}) {
    for (
        const char* text :
        {"", R"(lora {rank: 3 alpha: 2 targets: "all-linear"})",
         R"(lora {rank: 2 alpha: 1 targets: ["up_proj", "w3", "gate", "router", "down_proj"]})",
         R"(freeze: ["*.gate_proj.*", "*.w1.*", "*.gate_up_proj", "*.sinks"])",
         R"(freeze: ["*.experts.*", "*embed*", "*.0.*"])"}) {
      SCOPED_TRACE(std::string(keys) + " " + text);
      v1::ModelSpec spec;
      ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &spec));
      // Over the trials, each recomputation meets each kind of device.
      Workload work{.on_gpu = trial / 4 % 2 == 0,
                    .recompute = static_cast<Recompute>(trial % 4),
                    .narrow_residual = trial % 3 == 0,
                    .fuses = trial / 4 % 2 == 0};
      work.training.set_router_balance(++trial % 7 == 0 ? 0 : 0.5);
      ExpectFiniteDifferences(ModelDescription(ExpertsShape(keys), spec), work);
    }
  }
}

// With the usual epsilon, the norm of a head whose result is near 0 curves too
// sharply for finite differences.
TEST(Qwen35BackwardPass, MatchesFiniteDifferences) {
  int trial = 0;
  for (const std::string type : {"qwen3_5_text", "qwen3_5_moe_text"}) {
    const v1::ModelShape shape =
        ExpertsShape(R"("model_type": ")" + type + R"(",
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 1, "linear_num_value_heads": 2,
        "linear_key_head_dim": 7, "linear_value_head_dim": 3,
        "rms_norm_eps": 0.01,
        "partial_rotary_factor": 0.5, "shared_expert_intermediate_size": 5)");
    for (
        const char* text :
        {"", R"(lora {rank: 3 alpha: 2 targets: "all-linear"})",
         R"(lora {rank: 2 alpha: 1 targets: ["in_proj_z", "up_proj", "gate", "shared_expert_gate", "o_proj"]})",
         R"(lora {rank: 2 alpha: 1 dropout: 0.3 targets: ["all-linear", "gate", "shared_expert_gate"] modules_to_save: ["conv1d", "q_proj"]})",
         R"(freeze: ["*.in_proj_qkv.*", "*.conv1d.*", "*.A_log", "*.out_proj.*", "*.k_proj.*", "*.gate_proj.*"])"}) {
      SCOPED_TRACE(type + " " + text);
      v1::ModelSpec spec;
      ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &spec));
      ++trial;
      for (const int recompute : {trial % 4, (trial + 2) % 4})
        ExpectFiniteDifferences(ModelDescription(shape, spec),
                                {.on_gpu = trial % 3 == 0,
                                 .recompute = static_cast<Recompute>(recompute),
                                 .narrow_residual = recompute < 2,
                                 .fuses = trial % 3 == 0});
    }
  }
}

// Layers 0 and 1 lend, and the first has two borrowers.
v1::ModelShape Gemma4Shape(const std::string& keys) {
  return ValueOf(ParseModelConfig(R"({"model_type": "gemma4_text",
      "vocab_size": 261, "vocab_size_per_layer_input": 261, "hidden_size": 6,
      "intermediate_size": 4, "head_dim": 4, "global_head_dim": 6,
      "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 3,
      "rms_norm_eps": 0.1, "pad_token_id": null, "final_logit_softcapping": 2,
      "num_hidden_layers": 5, "num_kv_shared_layers": 3, "layer_types": [
        "sliding_attention", "full_attention", "sliding_attention",
        "sliding_attention", "full_attention"], )" +
                                      keys + "}",
                                  "config.json"))
      .shape;
}

TEST(Gemma4BackwardPass, MatchesFiniteDifferences) {
  int trial = 0;
  for (const char* keys :
       {R"("hidden_size_per_layer_input": 3, "use_double_wide_mlp": true)",
        R"("hidden_size_per_layer_input": 0, "attention_k_eq_v": true,
           "enable_moe_block": true, "num_experts": 4, "top_k_experts": 2,
           "moe_intermediate_size": 3)"}) {
    for (
        const char* text :
        {"",
         R"(lora {rank: 2 alpha: 1 dropout: 0.3 targets: ["all-linear", "proj"]})",
         R"(freeze: ["*embed_tokens.*", "*projection*", "*.experts.*", "*k_proj*"])",
         R"(freeze: ["*embed*", "model.per_layer*", "*.0.*"])"}) {
      SCOPED_TRACE(std::string(keys) + " " + text);
      v1::ModelSpec spec;
      ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &spec));
      ++trial;
      for (const int recompute : {trial % 4, (trial + 2) % 4})
        ExpectFiniteDifferences(ModelDescription(Gemma4Shape(keys), spec),
                                {.on_gpu = trial % 3 != 0,
                                 .recompute = static_cast<Recompute>(recompute),
                                 .narrow_residual = recompute < 2,
                                 .fuses = trial % 3 != 0});
    }
  }
}

// Neither changes a loss.
TEST(Gemma4BackwardPass, FaultsInTheSharedKeysGradientAreCaught) {
  v1::ModelSpec spec;
  spec.add_freeze("*mlp*");
  spec.add_freeze("*norm*");
  const ModelDescription model(
      Gemma4Shape(R"("hidden_size_per_layer_input": 0)"), spec);
  const BufferId sum =
      std::get<AttentionLayer>(model.blocks[0][0].layer).d_lent;
  const OpFault borrower_overwrites = [&](Op& op, const LayerContext& context) {
    auto* add = std::get_if<Convert>(&op);
    if (add != nullptr && add->out.data == context[sum].data) add->addend = {};
  };
  const OpFault lender_drops_keys = [&](Op& op, const LayerContext& context) {
    auto* add = std::get_if<Convert>(&op);
    if (add != nullptr && add->in.data == context[sum].data) add->scale = 0;
  };
  for (const OpFault& fault : {borrower_overwrites, lender_drops_keys}) {
    testing::TestPartResultArray failures;
    {
      const testing::ScopedFakeTestPartResultReporter reporter(&failures);
      ExpectFiniteDifferences(model, {.recompute = Recompute::kBlocks}, fault);
    }
    // The embedding's, and then the lender's own.
    ASSERT_EQ(failures.size(), 2);
    EXPECT_THAT(failures.GetTestPartResult(1).message(),
                testing::HasSubstr("blocks.0.qkv.weight"));
  }
}

TEST(DropoutBackwardPass, MatchesFiniteDifferencesBesideSavedModules) {
  v1::ModelSpec spec;
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(
      R"(lora {rank: 3 alpha: 2 dropout: 0.3 targets: ["all-linear", "gate"]
               modules_to_save: ["k_proj", "router", "lm_head"]})",
      &spec));
  int trial = 0;
  for (const v1::ModelShape& shape :
       {ValueOf(ReadModelConfig(SourcePath("tests/golden/gpt2"))).shape,
        ExpertsShape(R"("model_type": "qwen3_moe", "mlp_only_layers": [1])"),
        ExpertsShape(R"("model_type": "gpt_oss")")}) {
    for (const bool on_gpu : {true, false}) {
      for (const int recompute : {0, 1 + trial++ % 3})
        ExpectFiniteDifferences(ModelDescription(shape, spec),
                                {.on_gpu = on_gpu,
                                 .recompute = static_cast<Recompute>(recompute),
                                 .fuses = on_gpu});
    }
  }
}

void ExpectSameGradients(const ModelDescription& described, Workload work) {
  work.compute = DType::kF64;
  work.sequence_length = 8;
  work.micro_batch_size = work.batch_size = 2;
  work.training.set_router_balance(0.5);
  ReferenceModel got(described, work);
  work.recompute = Recompute::kNone;
  work.offloads = false;
  work.tile_tokens = 0;
  ReferenceModel want(described, work);
  EXPECT_NEAR(got.Loss(/*backward=*/true), want.Loss(/*backward=*/true), 1e-10);
  for (const Parameter& parameter : described.parameters()) {
    if (parameter.storage != Storage::kTrainable) continue;
    double error = 0;
    for (int64_t i = 0; i < parameter.size(); ++i)
      error +=
          std::abs(got.Gradients(parameter)[i] - want.Gradients(parameter)[i]);
    EXPECT_LT(error, 1e-8) << parameter.name;
  }
}

// A tile of 3 or of 9 ends on the untrained first token of the second sequence,
// which looks like padding without the next.
TEST(TilesAndOffloading, LeaveEveryGradientAsItWas) {
  int trial = 0;
  for (const std::string family :
       {"gpt2", "llama", "gemma3", "granite", "olmo3", "mixtral", "gpt_oss",
        "qwen3_5_moe_text", "gemma4_e4b", "gemma4_a4b"}) {
    v1::ModelShape shape =
        ValueOf(ReadModelConfig(SourcePath("tests/golden/" + family))).shape;
    shape.set_layers(4);
    shape.mutable_windows()->Resize(4, shape.windows(0));
    for (const char* text :
         {"", R"(lora {rank: 3 alpha: 2 dropout: 0.3 targets: "all-linear"})",
          R"(freeze: ["*embed*", "*.wte.*", "*.wpe.*", "*.0.*"])"}) {
      SCOPED_TRACE(family + " " + text);
      v1::ModelSpec spec;
      ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &spec));
      ++trial;
      ExpectSameGradients(
          ModelDescription(shape, spec),
          {.on_gpu = trial % 4 < 2,
           .recompute = Recompute::kBlocks,
           .offloads = trial % 7 != 0,
           .tile_tokens = std::array{3, 9, 0, 5, 64}.at(trial % 5),
           .narrow_residual = trial % 2 == 0,
           .fuses = trial % 4 < 2});
    }
  }
}

TEST(RandomParameters, FollowGpt2sUsualInitialisation) {
  const ModelDescription model(ValueOf(PresetConfig("gpt2-124m")).shape);
  const auto root_mean_square = [&](const std::string& name) {
    const Parameter& parameter =
        *std::ranges::find(model.parameters(), name, &Parameter::name);
    std::vector<float> values(std::min<int64_t>(parameter.size(), 100'000));
    EXPECT_OK(
        RandomParameters(1)(parameter, {0, std::ssize(values)}, values.data()));
    return std::sqrt(
        std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
        static_cast<double>(values.size()));
  };
  EXPECT_NEAR(root_mean_square("tokens.weight"), 0.02, 2e-4);
  EXPECT_NEAR(root_mean_square("blocks.3.qkv.weight"), 0.02, 2e-4);
  EXPECT_NEAR(root_mean_square("blocks.3.mlp_out.weight"), 0.02 / std::sqrt(24),
              5e-5);
  EXPECT_EQ(root_mean_square("blocks.3.mlp_norm.weight"), 1);
  EXPECT_EQ(root_mean_square("blocks.3.qkv.bias"), 0);
}

TEST(Schedule, AFractionOfWarmUpIsRoundedUp) {
  v1::ScheduleSpec schedule;
  schedule.set_warmup_fraction(0.1);
  EXPECT_EQ(ScheduleFactor(schedule, 1, 30), 1.0 / 3);
  EXPECT_EQ(ScheduleFactor(schedule, 1, 31), 1.0 / 4);
}

TEST(Schedule, EachKindHasItsShape) {
  const auto factors = [](v1::ScheduleSpec::Kind kind) {
    v1::ScheduleSpec schedule;
    schedule.set_kind(kind);
    schedule.set_warmup_steps(2);
    schedule.set_final_fraction(0.2);
    if (kind == v1::ScheduleSpec::KIND_WSD) schedule.set_decay_steps(2);
    std::vector<double> values;
    for (int step = 1; step <= 6; ++step)
      values.push_back(ScheduleFactor(schedule, step, 6));
    return values;
  };
  const auto are = [](const std::vector<double>& want) {
    return testing::Pointwise(testing::DoubleNear(1e-6), want);
  };
  EXPECT_THAT(factors(v1::ScheduleSpec::KIND_CONSTANT),
              are({0.5, 1, 1, 1, 1, 1}));
  EXPECT_THAT(factors(v1::ScheduleSpec::KIND_LINEAR),
              are({0.5, 1, 1, 0.8, 0.6, 0.4}));
  EXPECT_THAT(factors(v1::ScheduleSpec::KIND_COSINE),
              are({0.5, 1, 1, 0.882843, 0.6, 0.317157}));
  EXPECT_THAT(factors(v1::ScheduleSpec::KIND_WSD), are({0.5, 1, 1, 1, 1, 0.6}));
}

}  // namespace
}  // namespace lockstep
