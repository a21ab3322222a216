#include "worker/engine/update/adamw_rule.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/random.h"

namespace lockstep {
namespace {

// A token's row must move its logit by several nats, and a step moves that by
// about the rate times the width. A narrow model's would not get there in a
// short job at the adapter's rate.
int64_t RateFactorOf(const Parameter& parameter) {
  return parameter.has_raised_rate
             ? std::clamp<int64_t>(8192 / parameter.cols, 1, 10)
             : 1;
}

}  // namespace

AdamWRule::AdamWRule(const v1::JobSpec& spec, const ParameterLayout& trained,
                     Stream& stream, const StepInputs* inputs,
                     UpdateState* state)
    : adamw_(spec.optimizer().adamw()),
      training_(spec.training()),
      layout_(trained),
      stream_(stream),
      inputs_(inputs),
      state_(state) {}

void AdamWRule::BeginStep(const double* gradient_squares) {
  const bool scaled = training_.precision() == v1::TrainingSpec::PRECISION_FP16;
  stream_.Run(PlanUpdate{
      .gradient_squares = gradient_squares,
      .max_grad_norm = training_.max_grad_norm(),
      .beta1 = adamw_.beta1(),
      .beta2 = adamw_.beta2(),
      .scale_growth_steps = scaled ? training_.loss_scale().growth_steps() : 0,
      .state = state_});
}

void AdamWRule::Update(const BucketShard& shard) {
  const auto op_over = [&](Range extent) {
    const Range part = extent.Shifted(-shard.owned.begin);
    return AdamW{
        .gradients = shard.gradients.sum.Cols(part),
        .master = shard.master().Cols(part),
        .moment1 = shard.state[1].tensor.Cols(part),
        .moment2 = shard.state[2].tensor.Cols(part),
        .weights = shard.owned_weights.Cols(part),
        .beta1 = adamw_.beta1(),
        .beta2 = adamw_.beta2(),
        .epsilon = adamw_.epsilon(),
        .weight_decay = shard.bucket.holds_vectors ? 0 : adamw_.weight_decay(),
        .inputs = inputs_,
        .state = state_};
  };
  const bool is_compact = shard.master().dtype == DType::kBF16;
  const std::vector<ParameterRun> runs = RunsIn(layout_, shard.owned);
  if (!is_compact && std::ranges::all_of(runs, [](const ParameterRun& run) {
        return RateFactorOf(*run.parameter) == 1;
      }))
    return stream_.Run(op_over(shard.owned));
  for (const ParameterRun& run : runs) {
    AdamW op = op_over(run.extent);
    if (is_compact) {
      // The noise goes by parameter and element, which no layout changes.
      op.noise_seed =
          DeriveSeed(training_.seed(),
                     Checksum().Add("rounding " + run.parameter->name).Value());
      op.first_element = run.elements.begin;
    }
    stream_.Run(op);
    // The rate is one scalar on the device, so a raised one takes the same step
    // again. With betas of 1, the moments stay as they are.
    op.beta1 = op.beta2 = 1;
    op.weight_decay = 0;
    for (int64_t i = 1; i < RateFactorOf(*run.parameter); ++i) {
      op.noise_seed = DeriveSeed(op.noise_seed, i);
      stream_.Run(op);
    }
  }
}

}  // namespace lockstep
