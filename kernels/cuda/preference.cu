#include "kernels/cuda/launch.h"
#include "kernels/cuda/reduce.h"

namespace lockstep::cuda {
namespace {

struct PreferenceArgs {
  const float* token_losses;
  Matrix<int32_t> bounds;
  const float* reference_gaps;
  float beta;
  Matrix<float> scores;
  float* token_weights;
};

// A block for each pair.
__global__ void __launch_bounds__(kBlockThreads)
    PreferenceLossKernel(const PreferenceArgs a) {
  const auto pair = static_cast<int>(blockIdx.x);
  const int first = Load(a.bounds.At(pair, 0)) + static_cast<int>(threadIdx.x);
  const int middle = Load(a.bounds.At(pair, 1));
  const int end = Load(a.bounds.At(pair, 2));
  double sum = 0;
  for (int i = first; i < end; i += kBlockThreads)
    sum += Load(a.token_losses + i) * (i < middle ? -1.0F : 1.0F);
  const auto gap = static_cast<float>(ReduceAcrossX(sum, Plus()));
  const float margin = a.beta * (gap - Load(a.reference_gaps + pair));
  const float slope = a.beta / (1 + expf(margin));
  for (int i = first; i < end; i += kBlockThreads)
    Store(a.token_weights + i, i < middle ? slope : -slope);
  if (threadIdx.x > 0) return;
  Store(a.scores.At(PreferenceLoss::kLoss, pair),
        fmaxf(-margin, 0) + log1pf(expf(-fabsf(margin))));
  Store(a.scores.At(PreferenceLoss::kMargin, pair), margin);
  Store(a.scores.At(PreferenceLoss::kIsWin, pair), margin > 0 ? 1.0F : 0.0F);
  Store(a.scores.At(PreferenceLoss::kGap, pair), gap);
}

}  // namespace

cudaError_t Run(const PreferenceLoss& op, const Queue& queue) {
  return Launch(queue, PreferenceLossKernel,
                {.blocks = op.bounds.rows, .shared_bytes = kReductionBytes},
                {op.token_losses.As<float>(), Matrix<int32_t>::Of(op.bounds),
                 op.reference_gaps.As<float>(), op.beta,
                 Matrix<float>::Of(op.scores), op.token_weights.As<float>()});
}

}  // namespace lockstep::cuda
