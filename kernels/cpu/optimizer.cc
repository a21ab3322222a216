#include <cmath>
#include <numeric>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/stochastic_rounding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/optimizer.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

HWY_INLINE double SumRangeOf(DType dtype, const Sum& op, Range range) {
  // Each FP32 lane sums only a short run; the runs are summed in FP64.
  constexpr int64_t kRun = 1024;
  const bool squares = op.squares;
  double total = 0;
  for (int64_t first = range.begin; first < range.end; first += kRun) {
    const Row in = Row(op.in, 0, first).Of(dtype);
    // They take turns, so that no sum waits for the one before.
    Floats sums[4] = {Splat(0), Splat(0), Splat(0), Splat(0)};
    const int64_t size = std::min(kRun, range.end - first);
    const auto add = [&](Lanes at, Floats& sum) SIMD_LAMBDA {
      const Floats value = in.Load(at);
      sum = hn::MulAdd(value, squares ? value : Splat(1), sum);
    };
    int64_t at = 0;
    for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
      for (int64_t i = 0; i < 4; ++i) add({at + i * kLanes, kLanes}, sums[i]);
    }
    for (; at < size; at += kLanes)
      add({at, std::min(kLanes, size - at)}, sums[0]);
    total +=
        SumOf(hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])));
  }
  return total;
}

double SumRange(const Sum& op, Range range) {
  return op.in.dtype == DType::kF32 ? SumRangeOf(DType::kF32, op, range)
                                    : SumRangeOf(op.in.dtype, op, range);
}

// kernels/stochastic_rounding.h, a vector at a time.
using WordTag = hn::RebindToUnsigned<FloatTag>;
using Words = hn::Vec<WordTag>;

HWY_INLINE Words Word(uint32_t value) { return hn::Set(WordTag(), value); }

HWY_INLINE Words HashWords(Words x) {
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), Word(kNoiseFactor1));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), Word(kNoiseFactor2));
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

HWY_INLINE Floats RoundWith(Floats values, Words noise) {
  const Words bits = hn::BitCast(WordTag(), values);
  const Words exponent = Word(0x7F800000);
  noise = hn::IfThenZeroElse(hn::Eq(hn::And(bits, exponent), exponent), noise);
  return hn::BitCast(FloatTag(),
                     hn::And(hn::Add(bits, noise), Word(0xFFFF0000)));
}

// In FP32 it reads 16 bytes a parameter and writes up to 14, so memory sets its
// speed.
HWY_INLINE void UpdateRangeOf(DType state_type, const AdamW& op, Range range) {
  const auto splat = [](double value) SIMD_LAMBDA {
    return Splat(static_cast<float>(value));
  };
  const double rate = op.inputs->learning_rate;
  const Floats factor = splat(op.state->gradient_factor);
  const Floats decay = splat(1 - rate * op.weight_decay);
  const Floats step = splat(rate / op.state->moment1_correction);
  const Floats root_correction =
      splat(1 / std::sqrt(op.state->moment2_correction));
  const Floats blend1 = splat(1 - op.beta1);
  const Floats blend2 = splat(1 - op.beta2);
  const Floats beta2 = splat(op.beta2);
  const Floats epsilon = splat(op.epsilon);
  const Row gradients = Row(op.gradients, 0, range.begin).Of(state_type);
  const Row master = Row(op.master, 0, range.begin).Of(state_type);
  const Row moment1 = Row(op.moment1, 0, range.begin).Of(state_type);
  const Row moment2 = Row(op.moment2, 0, range.begin).Of(state_type);
  const Row weights(op.weights, 0, range.begin);
  const bool rounded = op.weights.data != op.master.data;
  const RoundingNoise noise(op.noise_seed, op.state->updates);
  const auto first_word =
      static_cast<uint32_t>(op.first_element + range.begin + noise.offset);
  ForEachVector(range.size(), [&](Lanes at) SIMD_LAMBDA {
    const Floats g = hn::Mul(gradients.Load(at), factor);
    const Floats old_m = moment1.Load(at);
    Floats m = hn::MulAdd(hn::Sub(g, old_m), blend1, old_m);
    Floats v =
        hn::MulAdd(hn::Mul(g, blend2), g, hn::Mul(moment2.Load(at), beta2));
    const Floats direction =
        hn::Div(m, hn::MulAdd(hn::Sqrt(v), root_correction, epsilon));
    Floats w = hn::NegMulAdd(step, direction, hn::Mul(master.Load(at), decay));
    if (state_type == DType::kBF16) {
      const Words first = HashWords(
          hn::Add(hn::Iota(WordTag(), 0), Word(first_word + at.first)));
      const Words second = HashWords(hn::Xor(first, Word(noise.mask)));
      w = RoundWith(w, hn::ShiftRight<16>(second));
      m = RoundWith(m, hn::And(second, Word(0xFFFF)));
      v = RoundWith(v, hn::ShiftRight<16>(first));
    }
    moment1.Store(at, m);
    moment2.Store(at, v);
    master.Store(at, w);
    if (rounded) weights.Store(at, w);
  });
}

void UpdateRange(const AdamW& op, Range range) {
  op.master.dtype == DType::kF32 ? UpdateRangeOf(DType::kF32, op, range)
                                 : UpdateRangeOf(DType::kBF16, op, range);
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(SumRange);
HWY_EXPORT(UpdateRange);

void Run(const Sum& op, Context& context) {
  constexpr int64_t kBlock = 1 << 16;
  const int64_t blocks = CeilDiv(op.in.cols, kBlock);
  auto* partials = context.shared().Get<double>(blocks);
  context.ForEachTask(blocks, [&](int64_t block, ThreadScratch&) {
    partials[block] =
        HWY_DYNAMIC_DISPATCH(SumRange)(op, Block(op.in.cols, kBlock, block));
  });
  *op.total = std::accumulate(partials, partials + blocks, *op.total);
}

void Run(const PlanUpdate& op, Context& /*context*/) {
  UpdateState& state = *op.state;
  const double scale = state.loss_scale;
  const bool dynamic = op.scale_growth_steps > 0;
  state.grad_norm = std::sqrt(*op.gradient_squares) / scale;
  state.skipped = std::isfinite(state.grad_norm) ? 0 : 1;
  if (state.skipped != 0) {
    state.steps_since_overflow = 0;
    state.loss_scale = dynamic ? scale / 2 : scale;
    return;
  }
  // The 1e-6 is PyTorch's.
  const double clip = op.max_grad_norm / (state.grad_norm + 1e-6);
  state.gradient_factor = (op.max_grad_norm > 0 && clip < 1 ? clip : 1) / scale;
  ++state.updates;
  state.moment1_correction = 1 - std::pow(op.beta1, state.updates);
  state.moment2_correction = 1 - std::pow(op.beta2, state.updates);
  if (++state.steps_since_overflow >= op.scale_growth_steps && dynamic) {
    state.steps_since_overflow = 0;
    state.loss_scale = scale * 2;
  }
}

void Run(const AdamW& op, Context& context) {
  if (op.state->skipped != 0) return;
  context.ForEachRange(op.master.cols, 1, [&](Range range) {
    HWY_DYNAMIC_DISPATCH(UpdateRange)(op, range);
  });
}

}  // namespace lockstep::cpu
#endif
