#include <algorithm>
#include <array>

#include "kernels/cpu/cpu_ops.h"

namespace lockstep::cpu {
namespace {

bool StartsDocument(const Tensor& positions, int64_t token) {
  return token == 0 || token == positions.cols ||
         positions.As<int32_t>()[token] == 0;
}

bool IsPadding(const Tensor& positions, const Tensor& targets, int64_t token) {
  return targets.As<int32_t>()[token] == kIgnoredTarget &&
         StartsDocument(positions, token) &&
         StartsDocument(positions, token + 1);
}

// In FP64, since a document may have 100,000 tokens.
using ExpertSums = std::array<double, kMaxExperts>;

void SumByExpert(const Tensor& rows, ExpertSums& sums) {
  std::fill_n(sums.begin(), rows.cols, 0);
  for (int64_t r = 0; r < rows.rows; ++r) {
    const float* row = rows.As<float>(r);
    for (int64_t e = 0; e < rows.cols; ++e) sums[e] += row[e];
  }
}

void BalanceDocument(const BalanceLoss& op, Range tokens) {
  const int64_t experts = op.pick_counts.cols;
  const Tensor gradient = op.d_probabilities.Rows(tokens);
  ZeroOnThisThread(op.losses.Cols(tokens));
  if (IsPadding(op.positions, op.targets, tokens.begin)) {
    if (gradient.present()) ZeroOnThisThread(gradient);
    return;
  }
  ExpertSums picks;
  ExpertSums probabilities;
  SumByExpert(op.pick_counts.Rows(tokens), picks);
  SumByExpert(op.probability_sums.Rows(tokens), probabilities);
  const auto rows = static_cast<double>(op.layers * tokens.size());
  const double factor = experts / (rows * rows);
  double dot = 0;
  for (int64_t e = 0; e < experts; ++e) dot += picks[e] * probabilities[e];
  op.losses.As<float>()[tokens.begin] = static_cast<float>(factor * dot);
  if (!gradient.present()) return;
  const double scale = factor * op.coefficient * op.state->loss_scale /
                       std::max(*op.documents, 1.0);
  auto* first = gradient.As<float>();
  for (int64_t e = 0; e < experts; ++e)
    first[e] = static_cast<float>(scale * picks[e]);
  for (int64_t r = 1; r < gradient.rows; ++r)
    std::copy_n(first, experts, gradient.As<float>(r));
}

}  // namespace

void Run(const TallyRouting& op, Context& context) {
  context.ForEachRange(op.picks.rows, op.probabilities.cols, [&](Range tokens) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      if (IsPadding(op.positions, op.targets, token)) continue;
      const Range own{token, token + 1};
      const Tensor sums = op.probability_sums.Rows(own);
      ConvertOnThisThread(op.probabilities.Rows(own), sums, sums);
      for (int64_t j = 0; j < op.picks.cols; ++j)
        op.pick_counts.As<float>(token)[op.picks.As<int32_t>(token)[j]] += 1;
    }
  });
  for (int64_t token = 0; token < op.picks.rows; ++token) {
    if (IsPadding(op.positions, op.targets, token)) continue;
    for (int64_t j = 0; j < op.picks.cols; ++j)
      op.loads.As<double>()[op.picks.As<int32_t>(token)[j]] += 1;
  }
}

// A task takes the documents that start among its tokens.
void Run(const BalanceLoss& op, Context& context) {
  context.ForEachRange(op.losses.cols, op.pick_counts.cols, [&](Range tokens) {
    for (int64_t first = tokens.begin; first < tokens.end; ++first) {
      if (!StartsDocument(op.positions, first)) continue;
      int64_t end = first + 1;
      while (!StartsDocument(op.positions, end)) ++end;
      BalanceDocument(op, {first, end});
    }
  });
}

}  // namespace lockstep::cpu
