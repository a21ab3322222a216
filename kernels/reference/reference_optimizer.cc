#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/reference/reference_ops.h"
#include "kernels/stochastic_rounding.h"

namespace lockstep::reference {

void Run(const Sum& op) {
  ForEachElement(op.in, [&](int64_t r, int64_t c) {
    *op.total += std::pow(Get(op.in, r, c), op.squares ? 2 : 1);
  });
}

void Run(const PlanUpdate& op) {
  UpdateState& state = *op.state;
  state.grad_norm = std::sqrt(*op.gradient_squares) / state.loss_scale;
  if (!std::isfinite(state.grad_norm)) {
    state.skipped = 1;
    state.steps_since_overflow = 0;
    if (op.scale_growth_steps > 0) state.loss_scale /= 2;
    return;
  }
  state.skipped = 0;
  state.gradient_factor = 1 / state.loss_scale;
  if (op.max_grad_norm > 0) {
    state.gradient_factor *=
        std::min(1.0, op.max_grad_norm / (state.grad_norm + 1e-6));
  }
  state.updates += 1;
  state.moment1_correction = 1 - std::pow(op.beta1, state.updates);
  state.moment2_correction = 1 - std::pow(op.beta2, state.updates);
  state.steps_since_overflow += 1;
  if (op.scale_growth_steps > 0 &&
      state.steps_since_overflow >= op.scale_growth_steps) {
    state.steps_since_overflow = 0;
    state.loss_scale *= 2;
  }
}

void Run(const AdamW& op) {
  if (op.state->skipped != 0) return;
  const double rate = op.inputs->learning_rate;
  const RoundingNoise noise(op.noise_seed, op.state->updates);
  const auto stored = [&](double value, uint32_t bits) -> double {
    if (op.master.dtype != DType::kBF16) return value;
    return std::bit_cast<float>(RoundStochastically(
        std::bit_cast<uint32_t>(static_cast<float>(value)), bits));
  };
  ForEachElement(op.master, [&](int64_t r, int64_t c) {
    const double g = Get(op.gradients, r, c) * op.state->gradient_factor;
    const double m = op.beta1 * Get(op.moment1, r, c) + (1 - op.beta1) * g;
    const double v = op.beta2 * Get(op.moment2, r, c) + (1 - op.beta2) * g * g;
    const double direction =
        m / op.state->moment1_correction /
        (std::sqrt(v / op.state->moment2_correction) + op.epsilon);
    const RoundingNoise::Draw draw = noise.For(op.first_element + c);
    Set(op.moment1, r, c, stored(m, draw.moment1));
    Set(op.moment2, r, c, stored(v, draw.moment2));
    Set(op.master, r, c,
        stored(Get(op.master, r, c) * (1 - rate * op.weight_decay) -
                   rate * direction,
               draw.weight));
    Set(op.weights, r, c, Get(op.master, r, c));
  });
}

}  // namespace lockstep::reference
