#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/reference/reference_ops.h"

namespace lockstep::reference {
namespace {

std::vector<double> LogSoftmaxOfRow(const Tensor& logits, int64_t row,
                                    int64_t cols, double cap,
                                    double temperature) {
  std::vector<double> values(cols);
  for (int64_t v = 0; v < cols; ++v)
    values[v] = Capped(Get(logits, row, v), cap) / temperature;
  const double largest = std::ranges::max(values);
  double sum = 0;
  for (const double value : values) sum += std::exp(value - largest);
  for (double& value : values) value -= largest + std::log(sum);
  return values;
}

}  // namespace

void Run(const DistillationLoss& op) {
  const int64_t shared = op.shared_vocab_size;
  for (int64_t i = 0; i < op.logits.rows; ++i) {
    const int64_t target = Index(op.targets, i);
    const bool trained = target != kIgnoredTarget;
    const std::vector<double> log_hard =
        LogSoftmaxOfRow(op.logits, i, op.vocab_size, op.logit_cap, 1);
    const std::vector<double> log_p =
        LogSoftmaxOfRow(op.logits, i, shared, op.logit_cap, op.temperature);
    const std::vector<double> log_q = LogSoftmaxOfRow(
        op.teacher_logits, i, shared, op.teacher_logit_cap, op.temperature);
    double divergence = 0;
    for (int64_t v = 0; v < shared; ++v)
      divergence += op.reverse ? std::exp(log_p[v]) * (log_p[v] - log_q[v])
                               : std::exp(log_q[v]) * (log_q[v] - log_p[v]);
    Set(op.divergences, 0, i, trained ? divergence : 0);
    Set(op.cross_entropies, 0, i, trained ? -log_hard[target] : 0);
    if (op.inputs == nullptr) continue;

    const double scale = op.state->loss_scale / op.inputs->trained_tokens;
    for (int64_t v = 0; v < op.logits.cols; ++v) {
      double slope = 0;
      if (v < op.vocab_size)
        slope += op.cross_entropy_weight *
                 (std::exp(log_hard[v]) - (v == target ? 1 : 0));
      if (v < shared) {
        const double p = std::exp(log_p[v]);
        slope += double{op.divergence_weight} / op.temperature *
                 (op.reverse ? p * (log_p[v] - log_q[v] - divergence)
                             : p - std::exp(log_q[v]));
      }
      if (v < op.vocab_size)
        slope *= SlopeOfCap(Get(op.logits, i, v), op.logit_cap);
      Set(op.logits, i, v, trained ? slope * scale : 0);
    }
  }
}

}  // namespace lockstep::reference
