#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <utility>
#include <vector>

#include "base/nf4.h"
#include "kernels/reference/reference_ops.h"
#include "kernels/unfused.h"

namespace lockstep::reference {
namespace {

constexpr auto kRunPlain = [](const auto& plain) { Run(plain); };

struct ValueAndSlope {
  double value;
  double slope;
};

// For SwiGLU, the function that is applied to the gate.
ValueAndSlope Activate(Activation kind, double x) {
  using std::numbers::pi;
  if (kind == Activation::kSwiGlu) {
    const double sigmoid = 1 / (1 + std::exp(-x));
    return {x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))};
  }
  if (kind == Activation::kClampedSwiGlu) {
    const double gate = std::min<double>(x, kSwiGluLimit);
    const auto [value, slope] =
        Activate(Activation::kSwiGlu, kSwiGluAlpha * gate);
    return {value / kSwiGluAlpha, x > kSwiGluLimit ? 0 : slope};
  }
  if (kind == Activation::kGeluErf) {
    const double cdf = (1 + std::erf(x / std::sqrt(2))) / 2;
    return {x * cdf, cdf + x * std::exp(-x * x / 2) / std::sqrt(2 * pi)};
  }
  const double t = std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x));
  const double inner_slope = std::sqrt(2 / pi) * (1 + 3 * 0.044715 * x * x);
  return {x * (1 + t) / 2, (1 + t) / 2 + x * (1 - t * t) * inner_slope / 2};
}

// What the activated gate is multiplied by, and its slope in the up value.
ValueAndSlope UpFactor(Activation kind, const Tensor& in, int64_t row,
                       int64_t col) {
  if (!IsGated(kind)) return {1, 0};
  const double up = Get(in, row, in.cols / 2 + col);
  if (kind != Activation::kClampedSwiGlu) return {up, 1};
  return {std::clamp<double>(up, -kSwiGluLimit, kSwiGluLimit) + 1,
          std::abs(up) > kSwiGluLimit ? 0.0 : 1.0};
}

// Calls function(row, first column, column of the statistics) for each group.
template <typename Function>
void ForEachGroup(const Tensor& x, int64_t width, const Function& function) {
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t group = 0; group < x.cols / width; ++group) {
      function(row, group * width, 2 * group);
    }
  }
}

}  // namespace

void Run(const Zero& op) {
  ForEachElement(op.out, [&](int64_t r, int64_t c) { Set(op.out, r, c, 0); });
}

void Run(const Convert& op) {
  const double scale =
      op.scale * (op.factor.present() ? Get(op.factor, 0, 0) : 1);
  ForEachElement(op.out, [&](int64_t r, int64_t c) {
    Set(op.out, r, c,
        op.addend.present() ? scale * Get(op.in, r, c) + Get(op.addend, r, c)
                            : scale * Get(op.in, r, c));
  });
}

void Run(const GatherRows& op) {
  ForEachElement(op.out, [&](int64_t r, int64_t c) {
    const int64_t index = Index(op.indexes, r);
    Set(op.out, r, c, index < 0 ? 0 : Get(op.in, index, c));
  });
}

void Run(const MatMul& op) {
  if (op.epilogue != MatMul::Epilogue::kNone) return RunUnfused(op, kRunPlain);
  const int64_t depth = op.transpose_a ? op.a.rows : op.a.cols;
  const double scale =
      op.a_scaling == nullptr
          ? op.scale
          : 1.0 * op.scale * op.a_scaling->scale * op.b_scaling->scale;
  ForEachElement(op.out, [&](int64_t m, int64_t n) {
    double sum = 0;
    for (int64_t k = 0; k < depth; ++k) {
      sum += (op.transpose_a ? Get(op.a, k, m) : Get(op.a, m, k)) *
             (op.transpose_b ? Get(op.b, n, k) : Get(op.b, k, n));
    }
    Set(op.out, m, n,
        scale * sum + GetOrZero(op.bias, 0, n) +
            GetOrZero(op.accumulate ? op.out : op.addend, m, n));
  });
}

void Run(const QuantizeFp8& op) {
  if (op.source != QuantizeFp8::Source::kAsIs) {
    std::vector<uint16_t> values(op.in.rows * op.cols());
    return RunUnfused(
        op, Tensor::Dense(values.data(), DType::kBF16, op.in.rows, op.cols()),
        kRunPlain);
  }
  ForEachElement(op.in, [&](int64_t r, int64_t c) {
    const double value = Get(op.in, r, c);
    op.scaling->seen =
        std::max(op.scaling->seen, static_cast<float>(std::abs(value)));
    Set(op.out, r, c, value / op.scaling->scale);
    Set(op.transposed, c, r, value / op.scaling->scale);
  });
}

void Run(const UpdateFp8Scalings& op) {
  const bool skipped = op.state != nullptr && op.state->skipped != 0;
  for (int64_t i = 0; i < op.count(); ++i) {
    Fp8Scaling& own = op.all.As<Fp8Scaling>(op.rank)[i];
    if (!skipped) own.remembered *= op.decay;
    for (int64_t rank = 0; rank < op.all.rows && !skipped; ++rank)
      own.remembered =
          std::max(own.remembered, op.all.As<Fp8Scaling>(rank)[i].seen);
    own.seen = 0;
    own.scale = own.remembered > 0
                    ? static_cast<float>(std::exp2(std::ceil(
                          std::log2(double{own.remembered} / own.limit))))
                    : 1;
  }
}

void Run(const AddRows& op) {
  for (int64_t c = 0; c < op.in.cols; ++c) {
    double sum = 0;
    for (int64_t r = 0; r < op.in.rows; ++r) sum += Get(op.in, r, c);
    Add(op.out, 0, c, sum);
  }
}

void Run(const DequantizeNf4& op) {
  ForEachElement(op.out, [&](int64_t r, int64_t c) {
    const int64_t i = r * op.out.cols + c;
    Set(op.out, r, c,
        kNf4Values[Nf4Code(op.packed.As<uint8_t>(), i)] *
            Get(op.scales, 0, i / kNf4Block));
  });
}

void Run(const EmbeddingForward& op) {
  ForEachElement(op.out, [&](int64_t i, int64_t c) {
    Set(op.out, i, c,
        Get(op.token_table, Index(op.tokens, i), c) +
            GetOrZero(op.position_table, Index(op.positions, i), c));
  });
}

void Run(const EmbeddingBackward& op) {
  std::map<int64_t, double> by_token;
  std::map<int64_t, double> by_position;
  for (int64_t c = 0; c < op.d_out.cols; ++c) {
    for (int64_t i = 0; i < op.d_out.rows; ++i) {
      by_token[Index(op.tokens, i)] += Get(op.d_out, i, c);
      by_position[Index(op.positions, i)] += Get(op.d_out, i, c);
    }
    for (const auto& [token, sum] : std::exchange(by_token, {})) {
      const int64_t row = token - op.first_token;
      if (token != op.padding_token && row >= 0 && row < op.d_token_table.rows)
        Add(op.d_token_table, row, c, sum);
    }
    for (const auto& [position, sum] : std::exchange(by_position, {}))
      Add(op.d_position_table, position, c, sum);
  }
}

void Run(const NormForward& op) {
  if (op.is_fused()) return RunUnfused(op, kRunPlain);
  const int64_t width = op.weight.cols;
  const auto count = static_cast<double>(width);
  std::vector<double> x(width);
  ForEachGroup(op.x, width, [&](int64_t row, int64_t first, int64_t stat) {
    double mean = 0;
    for (int64_t j = 0; j < width; ++j) {
      x[j] = Get(op.x, row, first + j) + GetOrZero(op.addend, row, first + j);
      Set(op.sum, row, first + j, x[j]);
      if (op.kind == NormKind::kLayerNorm) mean += x[j] / count;
    }
    double variance = 0;
    for (const double value : x)
      variance += (value - mean) * (value - mean) / count;
    const double scale = 1 / std::sqrt(variance + op.epsilon);
    for (int64_t j = 0; j < width; ++j) {
      Set(op.out, row, first + j,
          (x[j] - mean) * scale * (Get(op.weight, 0, j) + op.weight_offset) +
              GetOrZero(op.bias, 0, j));
    }
    Set(op.stats, row, stat, mean);
    Set(op.stats, row, stat + 1, scale);
  });
}

void Run(const NormBackward& op) {
  if (op.is_fused()) return RunUnfused(op, kRunPlain);
  const int64_t width = op.weight.cols;
  const auto count = static_cast<double>(width);
  std::vector<double> normal(width);
  std::vector<double> d_normal(width);
  ForEachGroup(op.x, width, [&](int64_t row, int64_t first, int64_t stat) {
    const double scale = Get(op.stats, row, stat + 1);
    double mean = 0;
    double projection = 0;
    for (int64_t j = 0; j < width; ++j) {
      const double d_out = Get(op.d_out, row, first + j);
      normal[j] =
          (Get(op.x, row, first + j) - Get(op.stats, row, stat)) * scale;
      d_normal[j] = d_out * (Get(op.weight, 0, j) + op.weight_offset);
      if (op.kind == NormKind::kLayerNorm) mean += d_normal[j] / count;
      projection += d_normal[j] * normal[j] / count;
      Add(op.d_weight, 0, j, d_out * normal[j]);
      Add(op.d_bias, 0, j, d_out);
    }
    for (int64_t j = 0; j < width; ++j) {
      const double d_x =
          GetOrZero(op.accumulate ? op.d_x : op.d_residual, row, first + j) +
          scale * (d_normal[j] - mean - normal[j] * projection);
      Set(op.d_residual, row, first + j, d_x);
      Set(op.d_x, row, first + j, d_x);
    }
  });
}

void Run(const ActivationForward& op) {
  ForEachElement(op.out, [&](int64_t r, int64_t c) {
    const double up = UpFactor(op.kind, op.in, r, c).value;
    Set(op.out, r, c, Activate(op.kind, Get(op.in, r, c)).value * up);
  });
}

void Run(const ActivationBackward& op) {
  const bool gated = IsGated(op.kind);
  ForEachElement(op.d_out, [&](int64_t r, int64_t c) {
    const auto [up, up_slope] = UpFactor(op.kind, op.in, r, c);
    const auto [value, slope] = Activate(op.kind, Get(op.in, r, c));
    Set(op.d_in, r, c, Get(op.d_out, r, c) * up * slope);
    if (gated)
      Set(op.d_in, r, op.d_out.cols + c,
          Get(op.d_out, r, c) * value * up_slope);
    if (op.out.present()) Set(op.out, r, c, value * up);
  });
}

void Run(const Rope& op) {
  const int64_t half = op.table.cols / 2;
  ForEachGroup(
      op.x, op.head_size(), [&](int64_t row, int64_t first, int64_t /*stat*/) {
        const int64_t position = Index(op.positions, row);
        for (int64_t j = 0; j < half; ++j) {
          const double cos = Get(op.table, position, j);
          const double sin =
              Get(op.table, position, half + j) * (op.inverse ? -1 : 1);
          const double low = Get(op.x, row, first + j);
          const double high = Get(op.x, row, first + half + j);
          Set(op.x, row, first + j, low * cos - high * sin);
          Set(op.x, row, first + half + j, high * cos + low * sin);
        }
      });
}

namespace {

// Replaces token i's cross-entropy by the policy's loss, and returns that
// loss's slope in it.
double ApplyPolicy(const CrossEntropy& op, int64_t i, double cross_entropy) {
  const PolicyLoss& policy = op.policy;
  if (Index(op.targets, i) == kIgnoredTarget) {
    Set(policy.is_clipped, 0, i, 0);
    Set(policy.sampler_kl, 0, i, 0);
    return 0;
  }
  const double advantage = Get(policy.advantages, 0, i);
  const double uncapped = -cross_entropy - Get(policy.sampler_logprobs, 0, i);
  const double log_ratio =
      std::min<double>(uncapped, PolicyLoss::kMostLogRatio);
  const double ratio = std::exp(log_ratio);
  const double bounded =
      std::clamp(ratio, 1.0 - policy.clip.low, 1.0 + policy.clip.high);
  const double gain = std::min(ratio * advantage, bounded * advantage);
  const bool is_clipped =
      advantage != 0 && (gain < ratio * advantage || log_ratio < uncapped);
  Set(op.losses, 0, i, -gain);
  Set(policy.is_clipped, 0, i, is_clipped ? 1 : 0);
  Set(policy.sampler_kl, 0, i, ratio - 1 - log_ratio);
  return is_clipped ? 0 : gain;
}

struct AnswerScore {
  double reward = 0;
  double logit = 0;  // Its part in the sigmoid's argument.
  double slope = 0;  // Of `logit`, in the answer's log-probability.
};

AnswerScore ScoreAnswer(const PreferenceLoss::Formula& formula, double logprob,
                        double tokens) {
  const double beta = formula.beta;
  const double mean = logprob / tokens;
  if (formula.kind == PreferenceLoss::Kind::kDpo)
    return {beta * logprob, beta * logprob, beta};
  if (formula.kind == PreferenceLoss::Kind::kSimpo)
    return {beta * mean, beta * mean, beta / tokens};
  const double doubt =
      std::max<double>(1 - std::exp(mean), PreferenceLoss::kLeastDoubt);
  return {beta * mean, mean - std::log(doubt), 1 / (doubt * tokens)};
}

}  // namespace

void Run(const CrossEntropy& op) {
  for (int64_t i = 0; i < op.logits.rows; ++i) {
    const int64_t target = Index(op.targets, i);
    const auto logit = [&](int64_t v) {
      return Capped(Get(op.logits, i, v), op.logit_cap);
    };
    double largest = logit(0);
    for (int64_t v = 0; v < op.vocab_size; ++v)
      largest = std::max(largest, logit(v));
    double sum = 0;
    for (int64_t v = 0; v < op.vocab_size; ++v)
      sum += std::exp(logit(v) - largest);
    const double log_sum = largest + std::log(sum);
    const bool trained = target != kIgnoredTarget;
    const double loss = trained ? log_sum - logit(target) : 0;
    Set(op.losses, 0, i, loss);
    double weight = op.weights.present() ? Get(op.weights, 0, i) : 1;
    if (op.policy.present()) weight = ApplyPolicy(op, i, loss);
    if (op.inputs == nullptr) continue;
    const double scale =
        op.state->loss_scale / op.inputs->trained_tokens * weight;
    for (int64_t v = 0; v < op.logits.cols; ++v) {
      const double error =
          (std::exp(logit(v) - log_sum) - (v == target ? 1 : 0)) *
          SlopeOfCap(Get(op.logits, i, v), op.logit_cap);
      Set(op.logits, i, v, trained && v < op.vocab_size ? error * scale : 0);
    }
  }
}

void Run(const PreferenceLoss& op) {
  const PreferenceLoss::Formula& formula = op.formula;
  for (int64_t pair = 0; pair < op.bounds.rows; ++pair) {
    const int32_t* bounds = op.bounds.As<int32_t>(pair);
    const auto input = [&](int which) { return Get(op.inputs, pair, which); };
    double chosen_logprob = 0;
    double rejected_logprob = 0;
    for (int64_t i = bounds[0]; i < bounds[2]; ++i)
      (i < bounds[1] ? chosen_logprob : rejected_logprob) -=
          Get(op.token_losses, 0, i);
    const AnswerScore chosen = ScoreAnswer(
        formula, chosen_logprob, input(PreferenceLoss::kChosenTokens));
    const AnswerScore rejected = ScoreAnswer(
        formula, rejected_logprob, input(PreferenceLoss::kRejectedTokens));
    const double reference =
        formula.kind == PreferenceLoss::Kind::kDpo
            ? formula.beta * input(PreferenceLoss::kReferenceGap)
            : 0;
    const double margin = chosen.reward - rejected.reward - reference;
    const double logit =
        chosen.logit - rejected.logit - reference - formula.gamma;
    const double factor =
        formula.kind == PreferenceLoss::Kind::kOrpo ? formula.beta : 1;
    Set(op.scores, PreferenceLoss::kLoss, pair,
        factor *
            (std::max(-logit, 0.0) + std::log1p(std::exp(-std::abs(logit)))));
    Set(op.scores, PreferenceLoss::kMargin, pair, margin);
    Set(op.scores, PreferenceLoss::kIsWin, pair, margin > 0 ? 1 : 0);
    Set(op.scores, PreferenceLoss::kGap, pair,
        chosen_logprob - rejected_logprob);
    const double slope = factor / (1 + std::exp(logit));
    for (int64_t i = bounds[0]; i < bounds[2]; ++i)
      Set(op.token_weights, 0, i,
          i < bounds[1]
              ? slope * chosen.slope + input(PreferenceLoss::kSftWeight)
              : -slope * rejected.slope);
  }
}

}  // namespace lockstep::reference
