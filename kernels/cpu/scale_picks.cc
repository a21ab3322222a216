// A token has only a few picks, each of another expert, so there is nothing to
// fill a vector with.
#include <array>

#include "kernels/cpu/cpu_ops.h"

namespace lockstep::cpu {

// `out` may be `weights` here, which the backward op uses.
void Run(const ScalePicks& op, Context& context) {
  std::array<float, kMaxExperts> scales{};
  ConvertOnThisThread(
      op.scales, {},
      Tensor::Dense(scales.data(), DType::kF32, 1, op.scales.cols));
  context.ForEachRange(op.picks.rows, op.picks.cols, [&](Range tokens) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int32_t* picks = op.picks.As<int32_t>(token);
      const float* weights = op.weights.As<float>(token);
      float* out = op.out.As<float>(token);
      for (int64_t j = 0; j < op.picks.cols; ++j)
        out[j] = weights[j] * scales[picks[j]];
    }
  });
}

void Run(const ScalePicksBackward& op, Context& context) {
  const ScalePicks& in = op.forward;
  if (op.d_scales.present()) {
    // As in SortPicks, one thread is enough for a few instructions a pick.
    std::array<double, kMaxExperts> sums{};
    for (int64_t token = 0; token < in.picks.rows; ++token) {
      const int32_t* picks = in.picks.As<int32_t>(token);
      const float* weights = in.weights.As<float>(token);
      const float* d_out = op.d_weights.As<float>(token);
      for (int64_t j = 0; j < in.picks.cols; ++j)
        sums[picks[j]] += d_out[j] * weights[j];
    }
    for (int64_t expert = 0; expert < in.scales.cols; ++expert)
      op.d_scales.As<float>()[expert] += static_cast<float>(sums[expert]);
  }
  Run(ScalePicks{in.picks, op.d_weights, in.scales, op.d_weights}, context);
}

}  // namespace lockstep::cpu
