// Tokens on their way to their experts, and back.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "kernels/cpu/cpu_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/routing.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace {

// An insertion sort that keeps only the best. A NaN counts as the highest.
void PickBest(const float* scores, int64_t experts, int64_t count,
              int32_t* picks) {
  std::array<float, kMaxExpertsPerToken> best{};
  for (int32_t e = 0; e < experts; ++e) {
    const float score = std::isnan(scores[e]) ? INFINITY : scores[e];
    if (e >= count && score <= best[count - 1]) continue;
    int64_t place = std::min<int64_t>(e, count - 1);
    for (; place > 0 && score > best[place - 1]; --place) {
      best[place] = best[place - 1];
      picks[place] = picks[place - 1];
    }
    best[place] = score;
    picks[place] = e;
  }
}

}  // namespace

void RouteRows(const RouteTokens& op, Range tokens) {
  const int64_t experts = op.logits.cols;
  const int64_t count = op.picks.cols;
  const Row bias(op.bias, 0);
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    auto* values = op.probabilities.As<float>(token);
    auto* picks = op.picks.As<int32_t>(token);
    const Row logits(op.logits.As<float>(token));
    const Row row(values);
    ForEachVector(experts, [&](Lanes at) SIMD_LAMBDA {
      row.Store(at, hn::Add(logits.Load(at),
                            bias.present() ? bias.Load(at) : Splat(0)));
    });
    PickBest(values, experts, count, picks);

    const Floats largest = Splat(values[picks[0]]);
    Floats total = Splat(0);
    ForEachVector(experts, [&](Lanes at) SIMD_LAMBDA {
      const Floats gap = at.Keep(hn::Sub(row.Load(at), largest), 0);
      const Floats power = Exp2(hn::Mul(gap, Splat(kLog2E)));
      row.Store(at, power);
      total = hn::Add(total, at.Keep(power, 0));
    });
    total = Splat(SumOf(total));
    ForEachVector(experts, [&](Lanes at) SIMD_LAMBDA {
      row.Store(at, hn::Div(row.Load(at), total));
    });

    float picked = 0;
    for (int64_t j = 0; j < count; ++j) picked += values[picks[j]];
    for (int64_t j = 0; j < count; ++j) {
      op.weights.As<float>(token)[j] =
          values[picks[j]] / (op.normalize ? picked : 1);
    }
  }
}

// Normalized weights are a softmax of the picks' scores alone, so their mean
// gradient is taken from the picks. Otherwise it is taken from every expert.
void DifferentiateRouting(const RouteTokensBackward& op, Range tokens) {
  const RouteTokens& in = op.forward;
  const int64_t experts = op.d_logits.cols;
  std::array<float, kMaxExperts> values;
  const Row sums(values.data());
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    const float* weights = in.weights.As<float>(token);
    const float* d_weights = op.d_weights.As<float>(token);
    float picks_mean = 0;
    for (int64_t j = 0; j < in.picks.cols; ++j)
      picks_mean += weights[j] * d_weights[j];

    const Row p(in.probabilities.As<float>(token));
    const Row d_p = Row(op.d_probabilities, token).Of(DType::kF32);
    Floats mean = Splat(0);
    ForEachVector(d_p.present() ? experts : 0, [&](Lanes at) SIMD_LAMBDA {
      mean = hn::MulAdd(p.Load(at), d_p.Load(at), mean);
    });
    mean = Splat(SumOf(mean) + (in.normalize ? 0 : picks_mean));
    ForEachVector(experts, [&](Lanes at) SIMD_LAMBDA {
      const Floats slope = d_p.present() ? d_p.Load(at) : Splat(0);
      sums.Store(at, hn::Mul(p.Load(at), hn::Sub(slope, mean)));
    });
    for (int64_t j = 0; j < in.picks.cols; ++j) {
      values[in.picks.As<int32_t>(token)[j]] +=
          weights[j] * (d_weights[j] - (in.normalize ? picks_mean : 0));
    }
    ConvertOnThisThread(Tensor::Dense(values.data(), DType::kF32, 1, experts),
                        {}, op.d_logits.Rows({token, token + 1}));
  }
}

void CombineRows(const CombineExperts& op, Range tokens) {
  const int64_t count = op.rows.cols;
  std::array<float, kMaxExpertsPerToken> ones;
  ones.fill(1);
  WithConstant(op.in.dtype, [&](auto dtype) SIMD_LAMBDA {
    const Tensor in{op.in.data, dtype, op.in.rows, op.in.cols, op.in.stride};
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int32_t* rows = op.rows.As<int32_t>(token);
      const float* weights =
          op.weights.present() ? op.weights.As<float>(token) : ones.data();
      const Row addend = Row(op.addend, token).Of(dtype);
      const Row out = Row(op.out, token).Of(dtype);
      ForEachVector(in.cols, [&](Lanes at) SIMD_LAMBDA {
        Floats sum = Splat(0);
        for (int64_t j = 0; j < count; ++j)
          sum = hn::MulAdd(Splat(weights[j]), Row(in, rows[j]).Load(at), sum);
        out.Store(at, addend.present() ? hn::Add(addend.Load(at), sum) : sum);
      });
    }
  });
}

void DifferentiateCombination(const CombineExpertsBackward& op, Range tokens) {
  WithConstant(op.in.dtype, [&](auto dtype) SIMD_LAMBDA {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const Row d_out = Row(op.d_out, token).Of(dtype);
      for (int64_t j = 0; j < op.rows.cols; ++j) {
        const int32_t row = op.rows.As<int32_t>(token)[j];
        const Row in = Row(op.in, row).Of(dtype);
        const Row d_in = Row(op.d_in, row).Of(dtype);
        const Floats weight = Splat(op.weights.As<float>(token)[j]);
        Floats dot = Splat(0);
        ForEachVector(op.in.cols, [&](Lanes at) SIMD_LAMBDA {
          const Floats d = d_out.Load(at);
          dot = hn::MulAdd(in.Load(at), d, dot);
          d_in.Store(at, hn::Mul(weight, d));
        });
        op.d_weights.As<float>(token)[j] = SumOf(dot);
      }
    }
  });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(RouteRows);
HWY_EXPORT(DifferentiateRouting);
HWY_EXPORT(CombineRows);
HWY_EXPORT(DifferentiateCombination);

void Run(const RouteTokens& op, Context& context) {
  context.ForEachRange(op.logits.rows, op.logits.cols, [&](Range tokens) {
    HWY_DYNAMIC_DISPATCH(RouteRows)(op, tokens);
  });
}

void Run(const RouteTokensBackward& op, Context& context) {
  context.ForEachRange(op.d_logits.rows, op.d_logits.cols, [&](Range tokens) {
    HWY_DYNAMIC_DISPATCH(DifferentiateRouting)(op, tokens);
  });
}

// A counting sort. One thread is enough for a few instructions a pick.
void Run(const SortPicks& op, Context& /*context*/) {
  const auto for_each_pick = [&](const auto& function) {
    for (int32_t token = 0; token < op.picks.rows; ++token) {
      for (int64_t j = 0; j < op.picks.cols; ++j)
        function(token, j, op.picks.As<int32_t>(token)[j]);
    }
  };
  // Each group's size, then its start, and at last its end.
  auto* next = op.ends.As<int32_t>();
  std::fill_n(next, op.ends.cols, 0);
  for_each_pick([&](int32_t, int64_t, int32_t expert) { ++next[expert]; });
  int32_t start = 0;
  for (int64_t expert = 0; expert < op.ends.cols; ++expert)
    start += std::exchange(next[expert], start);
  for_each_pick([&](int32_t token, int64_t j, int32_t expert) {
    const int32_t row = next[expert]++;
    op.rows.As<int32_t>(token)[j] = row;
    op.tokens.As<int32_t>()[row] = token;
  });
}

void Run(const CombineExperts& op, Context& context) {
  context.ForEachRange(op.rows.rows, op.rows.cols * op.in.cols,
                       [&](Range tokens) {
                         HWY_DYNAMIC_DISPATCH(CombineRows)(op, tokens);
                       });
}

void Run(const CombineExpertsBackward& op, Context& context) {
  context.ForEachRange(
      op.rows.rows, op.rows.cols * op.in.cols, [&](Range tokens) {
        HWY_DYNAMIC_DISPATCH(DifferentiateCombination)(op, tokens);
      });
}

}  // namespace lockstep::cpu
#endif
