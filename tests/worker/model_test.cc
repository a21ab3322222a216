#include <cmath>
#include <numeric>

#include "base/random.h"
#include "config/hf_config.h"
#include "config/presets.h"
#include "kernels/reference/reference_device.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"
#include "worker/model/parameter_source.h"
#include "worker/model/transformer.h"
#include "worker/optimizer/schedule.h"

namespace lockstep {
namespace {

// The whole model in FP64 on the reference, whose memory the host can touch.
// The batch has two sequences, a document boundary and untrained tokens.
class ReferenceModel {
 public:
  explicit ReferenceModel(const v1::ModelShape& shape)
      : layout_(shape),
        arena_(ValueOf(Arena::Allocate(*device_, PlanMemory(shape, kWork)))),
        parameters_(arena_["weights"], arena_["gradients"]),
        model_(ValueOf(Transformer::Create(shape, layout_, kWork, arena_,
                                           parameters_, *stream_))) {
    Random random(1);
    for (const Parameter& parameter : layout_.parameters()) {
      for (int64_t i = 0; i < parameter.size(); ++i)
        Weights(parameter)[i] =
            0.3 * random.Normal() + (parameter.is_matrix ? 0 : 1);
    }
    std::array<int32_t, 16> tokens = {5, 9, 5, 260, 1, 7, 7, 2,
                                      8, 5, 0, 4,   6, 9, 9, 1};
    std::array<int32_t, 16> targets = {
        9, 5, kNoTarget, 1, 7, 7, 2, 8, kNoTarget, 0, 4, 6, 9, 9, 1, 260};
    std::array<int32_t, 16> positions = {0, 1, 2, 0, 1, 2, 3, 4,
                                         0, 1, 2, 3, 4, 5, 6, 7};
    UploadBatch({tokens.data(), targets.data(), positions.data()},
                arena_["batch"], *stream_);
  }

  const ParameterLayout& layout() const { return layout_; }
  double* Weights(const Parameter& parameter) {
    return parameters_.Weight(parameter).As<double>();
  }
  double* Gradients(const Parameter& parameter) {
    return parameters_.Gradient(parameter).As<double>();
  }

  double Loss(bool backward) {
    const StepInputs inputs;
    const UpdateState state;
    double loss = 0;
    model_.Forward(MicroBatch::Over(arena_["batch"], kWork.sequence_length));
    backward ? model_.Backward(&loss, &inputs, &state, parameters_)
             : model_.Score(&loss);
    EXPECT_OK(stream_->Synchronize());
    return loss;
  }

 private:
  static constexpr Workload kWork{.compute = DType::kF64,
                                  .sequence_length = 8,
                                  .micro_batch_size = 2,
                                  .batch_size = 2,
                                  .training = true};

  std::unique_ptr<Device> device_ = CreateReferenceDevice();
  std::unique_ptr<Stream> stream_ = device_->CreateStream(StreamRole::kCompute);
  ParameterLayout layout_;
  Arena arena_;
  FlatParameters parameters_;
  Transformer model_;
};

class Backward : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(Families, Backward,
                         testing::Values("gpt2", "gpt2_erf", "llama", "mistral",
                                         "qwen2", "qwen3"),
                         [](const auto& test) { return test.param; });

TEST_P(Backward, MatchesFiniteDifferencesForEveryParameter) {
  v1::ModelShape shape =
      ValueOf(
          ReadModelConfig(SourcePath(
              "tests/golden/" + GetParam().substr(0, GetParam().find('_')))))
          .shape;
  if (GetParam() == "gpt2_erf")
    shape.set_activation(v1::ModelShape::ACTIVATION_GELU_ERF);
  ReferenceModel model(shape);
  model.Loss(/*backward=*/true);
  Random random(2);
  for (const Parameter& parameter : model.layout().parameters()) {
    // The slope along a random direction depends on every element's gradient.
    constexpr double kStep = 1e-6;
    std::vector<double> direction(parameter.size());
    for (double& component : direction) component = random.Normal();
    const auto loss_after_moving = [&](double distance) {
      for (int64_t i = 0; i < parameter.size(); ++i)
        model.Weights(parameter)[i] += distance * direction[i];
      return model.Loss(/*backward=*/false);
    };
    const double above = loss_after_moving(kStep);
    const double below = loss_after_moving(-2 * kStep);
    loss_after_moving(kStep);
    const double slope = std::inner_product(direction.begin(), direction.end(),
                                            model.Gradients(parameter), 0.0);
    EXPECT_GT(std::abs(slope), 1e-5) << parameter.name;
    EXPECT_NEAR(slope, (above - below) / (2 * kStep),
                1e-7 + 1e-6 * std::abs(slope))
        << parameter.name;
  }
}

TEST(RandomParameters, FollowGpt2sUsualInitialisation) {
  const v1::ModelShape shape = ValueOf(PresetConfig("gpt2-124m")).shape;
  const ParameterLayout layout(shape);
  const auto root_mean_square = [&](const std::string& name) {
    const Parameter& parameter = *layout.Find(name);
    std::vector<float> values(std::min<int64_t>(parameter.size(), 100'000));
    EXPECT_OK(RandomParameters(shape, 1)(parameter, {0, std::ssize(values)},
                                         values.data()));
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
