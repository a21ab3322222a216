#include "worker/self_test.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/units.h"
#include "kernels/selftest/distillation_scenarios.h"
#include "kernels/selftest/dropout_scenarios.h"
#include "kernels/selftest/fp8_scenarios.h"
#include "kernels/selftest/grouped_scenarios.h"
#include "kernels/selftest/linear_attention_scenarios.h"
#include "kernels/selftest/routing_scenarios.h"
#include "kernels/selftest/scaling_scenarios.h"
#include "kernels/selftest/scenarios.h"
#include "kernels/selftest/sink_scenarios.h"
#include "kernels/selftest/suite.h"
#include "model/layer_spec.h"
#include "plan/workload.h"
#include "proto/job_models.h"
#include "worker/engine/layers/layer_kinds.h"
#include "worker/engine/objective/preference.h"

namespace lockstep {
namespace {

// The reference's time sets these sizes: about a second in all.
constexpr int64_t kFewTokens = 8;
constexpr int64_t kMostProductSide = 128;
constexpr int64_t kMostAttentionTokens = 136;
constexpr int64_t kSmallestTile = 16;
constexpr int64_t kLargestTile = 128;
constexpr int64_t kCappedVocabSize = 2500;

double MatMulNoiseOf(const v1::JobSpec& spec) {
  return spec.tuning().tf32() ? Epsilon(DType::kF16) : 1e-5;
}

// The grouped matmuls have a trial of their own.
void AddExpertsScenarios(const ExpertsSpec& spec, int64_t width, DType compute,
                         std::vector<Scenario>& all) {
  const RoutingShape routing{4 * kFewTokens, spec.count, spec.per_token};
  const std::vector<int64_t> group_rows = {3, 0, kFewTokens};
  all.insert(all.end(),
             {Routing(compute, routing), Sorting(routing, spec.count),
              Combining(compute, kFewTokens, spec.per_token, width),
              Balancing({kFewTokens, 0, 3}, spec.count, spec.per_token),
              Nonlinearity(compute, ActivationOf(spec.expert), kFewTokens,
                           spec.expert.width, 2),
              SumsOfGroups(compute, group_rows, width),
              StackCopies(compute, 3, kFewTokens, kFewTokens),
              StackExpansions(compute, group_rows, kFewTokens, 128)});
  if (spec.has_scaled_router)
    all.insert(all.end(), {PickScaling(compute, routing),
                           NarrowResidual(compute, NormKind::kRmsNorm,
                                          kFewTokens, width)});
}

// For each size of head.
void AddHeadScenarios(const Architecture& model, DType compute,
                      std::vector<Scenario>& all) {
  std::set<int64_t> seen;
  for (const AttentionSpec& attention : model.All<AttentionSpec>()) {
    const int64_t size = attention.head_size;
    if (!seen.insert(size).second) continue;
    if (attention.has_gate)
      all.push_back(GatedValues(compute, kFewTokens, size));
    if (attention.qk_norm != AttentionSpec::QkNorm::kNone)
      all.push_back(HeadNorm(compute, kFewTokens, size));
    if (attention.norms_values)
      all.push_back(OffsetNorm(compute, kFewTokens, size));
    if (attention.has_sinks)
      all.push_back(Sinks(compute, kFewTokens, attention.heads, size));
    if (model.ropes.empty()) continue;
    const RopeSpec& rope = model.ropes[std::max(attention.rope, 0)];
    for (const bool inverse : {false, true})
      all.push_back(
          Rotation(compute, kFewTokens, size, inverse, size - rope.rotated));
  }
}

// Those of the kinds of layer that the model has.
void AddLayerScenarios(const Architecture& model, DType compute,
                       std::vector<Scenario>& all) {
  for (const MlpSpec& mlp : model.Distinct<MlpSpec>())
    all.push_back(
        Nonlinearity(compute, ActivationOf(mlp), kFewTokens, mlp.width, 2));
  for (const ExpertsSpec& experts : model.Distinct<ExpertsSpec>())
    AddExpertsScenarios(experts, model.width, compute, all);
  for (const GatedDeltaSpec& delta : model.Distinct<GatedDeltaSpec>())
    std::ranges::move(
        DeltaNetSelfTest(compute, delta.key_size, delta.value_size,
                         delta.convolution_taps),
        std::back_inserter(all));
  AddHeadScenarios(model, compute, all);
  if (model.final_norm.gain_offset != 0)
    all.push_back(OffsetNorm(compute, kFewTokens, model.width));
  if (model.embedding.scale || model.blocks.front().front().norm_after)
    all.push_back(ScaledAddition(compute, kFewTokens, model.width));
  if (model.blocks.front().back().has_scalar)
    all.push_back(StoredFactor(compute, kFewTokens, model.width));
  if (const PerLayerEmbeddingSpec& own = model.embedding.per_layer;
      own.width > 0)
    all.insert(
        all.end(),
        {HeadNorm(compute, kFewTokens, own.width),
         Nonlinearity(compute, Activation::kGeGlu, kFewTokens, own.width, 2),
         Embedding(compute, kFewTokens, own.blocks * own.width,
                   /*learned_positions=*/false)});
}

// Its attention and its fused ops come with the student's, and its matmuls are
// checked as the job picks them.
void AddTeacherScenarios(const v1::ResolvedJob& job,
                         std::vector<Scenario>& all) {
  const v1::TrainingSpec::Distill& distill = job.spec().training().distill();
  const Architecture layers = Architecture::Of(job.teacher().shape());
  const NormKind norm = NormKindOf(layers.final_norm);
  const Workload work = WorkloadOf(job.spec());
  const DType compute = work.compute;
  const int64_t width = layers.width;
  all.insert(
      all.end(),
      {Embedding(compute, 4 * kFewTokens, width,
                 layers.embedding.learned_positions > 0),
       ResidualNorm(compute, norm, kFewTokens, width),
       RowGather(compute, kFewTokens, width),
       Distillation(
           compute,
           {.tokens = 3,
            .vocab_size = job.shape().vocab_size(),
            .teacher_vocab_size = layers.embedding.vocab_size,
            .temperature = 2,
            .reverse = distill.divergence() ==
                       v1::TrainingSpec::Distill::DIVERGENCE_REVERSE_KL})});
  if (work.narrow_residual)
    all.push_back(NarrowResidual(compute, norm, kFewTokens, width));
  if (distill.teacher().quantize() == v1::ModelSpec::QUANTIZE_NF4)
    all.push_back(Dequantization(compute, kFewTokens, width));
  if (layers.head.logit_cap > 0 ||
      Architecture::Of(job.shape()).head.logit_cap > 0)
    all.push_back(CappedDistillation(compute, 3, kCappedVocabSize));
  AddLayerScenarios(layers, compute, all);
}

void AddAttentionScenarios(const AttentionSpec& attention, const Workload& work,
                           std::vector<Scenario>& all) {
  // The widest heads have tiles of half the size at most, and cost the most.
  const int64_t shrink = attention.head_size > 256 ? 2 : 1;
  const int64_t length =
      std::min(work.whole_length(), kMostAttentionTokens / shrink);
  all.push_back(
      Attention(work.compute,
                {.sequences = 1,
                 .length = length,
                 .heads = attention.heads > attention.key_value_heads ? 2 : 1,
                 .key_heads = 1,
                 .head_size = attention.head_size,
                 .window = attention.window > 0 ? length / 2 : 0,
                 .chance_of_new_document = 0.005,
                 .has_sinks = attention.has_sinks}));
  // Tensor Cores' kernels have shortcuts for whole tiles.
  if (work.compute != DType::kF32 && attention.head_size % 8 == 0)
    all.push_back(DocumentsAcrossEdge(work.compute, attention.head_size,
                                      work.whole_length() > kLargestTile
                                          ? kLargestTile / shrink
                                          : kSmallestTile));
}

std::vector<Scenario> ScenariosOf(const v1::ResolvedJob& job) {
  using Ending = ProductShape::Ending;
  const Architecture layers = Architecture::Of(job.shape());
  const NormKind norm = NormKindOf(layers.final_norm);
  const Workload work = WorkloadOf(job.spec());
  const DType compute = work.compute;
  const int64_t width = layers.width;
  const int64_t side = std::min(width, kMostProductSide);
  const double noise = MatMulNoiseOf(job.spec());
  std::vector<Scenario> all = {
      Conversion(compute, kFewTokens, width),
      Embedding(compute, 4 * kFewTokens, width,
                layers.embedding.learned_positions > 0),
      ResidualNorm(compute, norm, kFewTokens, width),
      Product(compute, {side, side, side, false, true, Ending::kBias, noise}),
      Product(compute,
              {side, side, side, false, true, Ending::kCompute, noise}),
      Product(compute,
              {side, side, side, false, false, Ending::kCompute, noise}),
      Product(compute,
              {side, side, side, true, false, Ending::kAccumulate, noise}),
      RowSum(compute, 2 * side, side),
      RowSum(work.narrow_gradients ? DType::kBF16 : DType::kF32, 1, width),
      Classifier(compute, 3, layers.embedding.vocab_size, /*gradient=*/true),
      RowGather(compute, kFewTokens, width),
      Sums(8192),
      Updates(compute, 1024, 2)};
  for (Scenario& scenario : AttentionScenariosOf(job))
    all.push_back(std::move(scenario));
  if (work.narrow_gradients) all.push_back(Conversion(DType::kBF16, 1, width));
  if (layers.head.logit_cap > 0)
    all.push_back(CappedLogits(compute, 3, kCappedVocabSize));
  if (work.has_pairs)
    all.push_back(
        Preferences(compute, FormulaOf(work.training).kind, 3, kFewTokens));
  if (work.training.has_policy())
    all.push_back(PolicyGradient(compute, 13, 2500, /*gradient=*/true));
  if (work.narrow_residual)
    all.push_back(NarrowResidual(compute, norm, kFewTokens, width));
  if (work.fp8)
    all.insert(all.end(), {Fp8Linear(2 * kFp8Multiple, side, side),
                           Fp8ScalingUpdates(kFewTokens)});
  const v1::ModelSpec& model = job.spec().model();
  if (model.has_lora())
    all.push_back(Product(
        compute, {side, 16, side, false, true, Ending::kScaled, noise}));
  if (model.lora().dropout() > 0)
    std::ranges::move(DropoutSelfTest(compute, model.lora().rank()),
                      std::back_inserter(all));
  if (model.has_lora() || !model.freeze().empty())
    all.push_back(FrozenLayers(compute, norm, kFewTokens, width));
  if (model.quantize() == v1::ModelSpec::QUANTIZE_NF4)
    all.push_back(Dequantization(compute, kFewTokens, width));
  if (work.compact_state) {
    all.push_back(Product(compute, {side, side, side, true, false,
                                    Ending::kAccumulateInCompute, noise}));
    all.push_back(NarrowGradients(compute, 4 * kFewTokens, width));
    all.push_back(CompactUpdates(1024));
  }
  AddLayerScenarios(layers, compute, all);
  if (job.has_teacher()) AddTeacherScenarios(job, all);
  return all;
}

// Either is sound, and NVIDIA does not say which it is.
void PrintWhenBiasIsAdded(Device& device) {
  constexpr int64_t kSide = kMostProductSide;
  const Scenario rounded_once = [](Workbench& bench) {
    Product(DType::kBF16, {kSide, kSide, kSide, false, true,
                           ProductShape::Ending::kBias})(bench);
    bench.AllowNoise(1e-5);
  };
  fmt::print(
      "note   BF16 a bias is added {} the product is rounded\n",
      CheckScenarios({rounded_once}, {&device}).ok() ? "before" : "after");
}

}  // namespace

std::vector<Scenario> FusedScenariosOf(const v1::ResolvedJob& job) {
  const Workload work = WorkloadOf(job.spec());
  std::vector<Scenario> all;
  if (!work.fuses) return all;
  const Architecture layers = Architecture::Of(job.shape());
  for (const v1::ModelShape* shape : ShapesOf(job)) {
    const Architecture model = Architecture::Of(*shape);
    if (model.All<AttentionSpec>().front().qk_norm !=
        AttentionSpec::QkNorm::kEachHead)
      continue;
    for (const int64_t head_size : model.HeadSizes())
      all.push_back(RotatedHeadNorm(work.compute, kFewTokens, head_size));
  }
  for (const MlpSpec& mlp : layers.Distinct<MlpSpec>()) {
    if (work.fp8) all.push_back(SwiGluInFp8(kFp8Multiple, mlp.width));
  }
  return all;
}

std::vector<Scenario> AttentionScenariosOf(const v1::ResolvedJob& job,
                                           int64_t only_head_size) {
  std::vector<Scenario> all;
  for (const v1::ModelShape* shape : ShapesOf(job)) {
    // A window has all the cases that no window has.
    std::map<int64_t, AttentionSpec> by_head_size;
    for (const AttentionSpec& layer :
         Architecture::Of(*shape).All<AttentionSpec>()) {
      AttentionSpec& kept = by_head_size[layer.head_size];
      if (layer.window >= kept.window) kept = layer;
    }
    for (const auto& [head_size, layer] : by_head_size) {
      if (only_head_size == 0 || only_head_size == head_size)
        AddAttentionScenarios(layer, WorkloadOf(job.spec()), all);
    }
  }
  return all;
}

absl::Status RunSelfTest(
    const std::string& only,
    const std::function<absl::StatusOr<std::unique_ptr<Backend>>()>& open) {
  ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, open());
  fmt::print("{}\n", backend->device().Description());
  std::vector<std::string> engines = backend->OtherAttentionEngines();
  engines.insert(engines.begin(), "");  // The one that it starts with.
  int cases = 0;
  int failures = 0;
  for (const std::string& engine : engines) {
    for (const ConformanceCase& test : ConformanceSuite()) {
      const std::string name =
          fmt::format("{}{}", test.name, engine.empty() ? "" : " on " + engine);
      if ((!engine.empty() && !test.is_attention()) ||
          name.find(only) == std::string::npos)
        continue;
      for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
        // The engines share one kernel for FP32.
        if ((!engine.empty() && dtype == DType::kF32) || !test.AppliesTo(dtype))
          continue;
        ++cases;
        if (test.is_fp8() && !backend->HasFp8()) {
          fmt::print("skip   {:4} {}: the device has no FP8\n", NameOf(dtype),
                     name);
          continue;
        }
        backend->UseAttention(engine);
        // Twice, to see that the bits repeat.
        const absl::Status status = CheckScenarios(
            test.scenarios(dtype), {&backend->device(), &backend->device()});
        fmt::print("{:6} {:4} {}{}{}\n", status.ok() ? "ok" : "FAILED",
                   NameOf(dtype), name, status.ok() ? "" : ": ",
                   MessageOf(status));
        std::fflush(stdout);
        if (status.ok()) continue;
        ++failures;
        backend.reset();
        ASSIGN_OR_RETURN(backend, open());
      }
    }
  }
  if (cases == 0)
    return InvalidArgument(
        "No case's name holds \"{:.60}\". Leave out --only to see them all.",
        only);
  if (only.empty()) PrintWhenBiasIsAdded(backend->device());
  if (failures == 0) return absl::OkStatus();
  return FailedPrecondition("{} of {} failed. Do not train on this device.",
                            failures, Plural(cases, "case"));
}

absl::Status CheckKernelsOf(const v1::ResolvedJob& job, Device& device) {
  absl::Status status = CheckScenarios(ScenariosOf(job), {&device});
  if (status.ok() || absl::IsResourceExhausted(status)) return status;
  return FailedPrecondition(
      "A kernel failed its self-test on {}, so nothing was trained. {}. "
      "`lockstep selftest` on that node checks them all.",
      device.Description(), MessageOf(status));
}

absl::Status CheckEpiloguesOf(const v1::ResolvedJob& job, Device& device) {
  const int64_t side =
      std::min<int64_t>(Architecture::Of(job.shape()).width, kMostProductSide);
  return CheckScenarios(
      {MatMulEpilogues(WorkloadOf(job.spec()).compute, side, side, side,
                       MatMulNoiseOf(job.spec()))},
      {&device});
}

}  // namespace lockstep
