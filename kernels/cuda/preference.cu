#include "kernels/cuda/launch.h"
#include "kernels/cuda/reduce.h"
#include "kernels/loss_terms.h"

namespace lockstep::cuda {
namespace {

struct PreferenceArgs {
  const float* token_losses;
  Matrix<int32_t> bounds;
  Matrix<float> inputs;
  PreferenceLoss::Formula formula;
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
  double signed_sum = 0;
  double chosen = 0;
  for (int i = first; i < end; i += kBlockThreads) {
    const float loss = Load(a.token_losses + i);
    signed_sum += i < middle ? -loss : loss;
    chosen += i < middle ? loss : 0;
  }
  signed_sum = ReduceAcrossX(signed_sum, Plus());
  chosen = ReduceAcrossX(chosen, Plus());
  const auto gap = static_cast<float>(signed_sum);
  const auto input = [&](int which) { return Load(a.inputs.At(pair, which)); };
  const PairTerm term = PairTermOf(
      a.formula, {.chosen = static_cast<float>(chosen),
                  .rejected = static_cast<float>(signed_sum + chosen),
                  .gap = gap,
                  .chosen_tokens = input(PreferenceLoss::kChosenTokens),
                  .rejected_tokens = input(PreferenceLoss::kRejectedTokens),
                  .reference_gap = input(PreferenceLoss::kReferenceGap),
                  .sft_weight = input(PreferenceLoss::kSftWeight)});
  for (int i = first; i < end; i += kBlockThreads)
    Store(a.token_weights + i,
          i < middle ? term.chosen_slope : term.rejected_slope);
  if (threadIdx.x > 0) return;
  Store(a.scores.At(PreferenceLoss::kLoss, pair), term.loss);
  Store(a.scores.At(PreferenceLoss::kMargin, pair), term.margin);
  Store(a.scores.At(PreferenceLoss::kIsWin, pair),
        term.margin > 0 ? 1.0F : 0.0F);
  Store(a.scores.At(PreferenceLoss::kGap, pair), gap);
}

}  // namespace

cudaError_t Run(const PreferenceLoss& op, const Queue& queue) {
  return Launch(queue, PreferenceLossKernel,
                {.blocks = op.bounds.rows, .shared_bytes = kReductionBytes},
                {op.token_losses.As<float>(), Matrix<int32_t>::Of(op.bounds),
                 Matrix<float>::Of(op.inputs), op.formula,
                 Matrix<float>::Of(op.scores), op.token_weights.As<float>()});
}

}  // namespace lockstep::cuda
