#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/mxfp4.h"
#include "base/nf4.h"
#include "kernels/reference/reference_ops.h"

namespace lockstep::reference {
namespace {

int32_t& IndexAt(const Tensor& t, int64_t row, int64_t col) {
  return t.As<int32_t>(row)[col];
}

Range GroupOf(const Tensor& ends, int64_t expert) {
  return {expert == 0 ? 0 : Index(ends, expert - 1), Index(ends, expert)};
}

// Those that are not padding.
std::vector<Range> Documents(const Tensor& positions, const Tensor& targets) {
  std::vector<Range> all;
  for (int64_t i = 0; i < positions.cols; ++i) {
    if (i == 0 || Index(positions, i) == 0) all.push_back({i, i});
    ++all.back().end;
  }
  std::erase_if(all, [&](Range tokens) {
    return tokens.size() == 1 && Index(targets, tokens.begin) == kIgnoredTarget;
  });
  return all;
}

}  // namespace

void Run(const RouteTokens& op) {
  const int64_t experts = op.logits.cols;
  std::vector<double> scores(experts);
  std::vector<int32_t> order(experts);
  for (int64_t token = 0; token < op.logits.rows; ++token) {
    for (int64_t e = 0; e < experts; ++e) {
      // Rounded as the logits are, since that decides which scores are equal.
      Set(op.probabilities, token, e,
          Get(op.logits, token, e) + GetOrZero(op.bias, 0, e));
      scores[e] = Get(op.probabilities, token, e);
    }
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int32_t e) {
      return std::isnan(scores[e]) ? INFINITY : scores[e];
    });
    const double largest = scores[order[0]];
    double total = 0;
    for (double& score : scores) total += score = std::exp(score - largest);
    for (int64_t e = 0; e < experts; ++e)
      Set(op.probabilities, token, e, scores[e] / total);
    double picked = 0;
    for (int64_t j = 0; j < op.picks.cols; ++j) picked += scores[order[j]];
    for (int64_t j = 0; j < op.picks.cols; ++j) {
      IndexAt(op.picks, token, j) = order[j];
      Set(op.weights, token, j,
          scores[order[j]] / (op.normalize ? picked : total));
    }
  }
}

void Run(const RouteTokensBackward& op) {
  const RouteTokens& in = op.forward;
  std::vector<double> d_p(op.d_logits.cols);
  for (int64_t token = 0; token < op.d_logits.rows; ++token) {
    const auto p = [&](int64_t e) { return Get(in.probabilities, token, e); };
    for (int64_t e = 0; e < std::ssize(d_p); ++e)
      d_p[e] = GetOrZero(op.d_probabilities, token, e);
    double picked = 0;
    double weighted = 0;
    for (int64_t j = 0; j < in.picks.cols; ++j) {
      picked += p(IndexAt(in.picks, token, j));
      weighted += p(IndexAt(in.picks, token, j)) * Get(op.d_weights, token, j);
    }
    for (int64_t j = 0; j < in.picks.cols; ++j) {
      const double d_weight = Get(op.d_weights, token, j);
      d_p[IndexAt(in.picks, token, j)] +=
          in.normalize ? (d_weight - weighted / picked) / picked : d_weight;
    }
    double expected = 0;
    for (int64_t e = 0; e < std::ssize(d_p); ++e) expected += p(e) * d_p[e];
    for (int64_t e = 0; e < std::ssize(d_p); ++e)
      Set(op.d_logits, token, e, p(e) * (d_p[e] - expected));
  }
}

void Run(const ScalePicks& op) {
  ForEachElement(op.picks, [&](int64_t token, int64_t j) {
    Set(op.out, token, j,
        Get(op.weights, token, j) *
            Get(op.scales, 0, IndexAt(op.picks, token, j)));
  });
}

void Run(const ScalePicksBackward& op) {
  const ScalePicks& in = op.forward;
  std::vector<double> sums(in.scales.cols);
  ForEachElement(in.picks, [&](int64_t token, int64_t j) {
    const int32_t expert = IndexAt(in.picks, token, j);
    const double d_out = Get(op.d_weights, token, j);
    sums[expert] += d_out * Get(in.weights, token, j);
    Set(op.d_weights, token, j, d_out * Get(in.scales, 0, expert));
  });
  for (int64_t e = 0; e < in.scales.cols; ++e) Add(op.d_scales, 0, e, sums[e]);
}

void Run(const SortPicks& op) {
  int32_t row = 0;
  for (int64_t expert = 0; expert < op.ends.cols; ++expert) {
    ForEachElement(op.picks, [&](int64_t token, int64_t j) {
      if (IndexAt(op.picks, token, j) != expert) return;
      IndexAt(op.tokens, 0, row) = static_cast<int32_t>(token);
      IndexAt(op.rows, token, j) = row++;
    });
    IndexAt(op.ends, 0, expert) = row;
  }
}

void Run(const CombineExperts& op) {
  ForEachElement(op.out, [&](int64_t token, int64_t c) {
    double sum = 0;
    for (int64_t j = 0; j < op.rows.cols; ++j) {
      sum += Get(op.in, IndexAt(op.rows, token, j), c) *
             (op.weights.present() ? Get(op.weights, token, j) : 1);
    }
    Set(op.out, token, c, GetOrZero(op.addend, token, c) + sum);
  });
}

void Run(const CombineExpertsBackward& op) {
  ForEachElement(op.rows, [&](int64_t token, int64_t j) {
    const int64_t row = IndexAt(op.rows, token, j);
    double d_weight = 0;
    for (int64_t c = 0; c < op.in.cols; ++c) {
      const double d_out = Get(op.d_out, token, c);
      d_weight += Get(op.in, row, c) * d_out;
      Set(op.d_in, row, c, Get(op.weights, token, j) * d_out);
    }
    Set(op.d_weights, token, j, d_weight);
  });
}

void Run(const TallyRouting& op) {
  for (const Range tokens : Documents(op.positions, op.targets)) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      for (int64_t e = 0; e < op.probabilities.cols; ++e)
        Add(op.probability_sums, token, e, Get(op.probabilities, token, e));
      for (int64_t j = 0; j < op.picks.cols; ++j) {
        Add(op.pick_counts, token, IndexAt(op.picks, token, j), 1);
        Add(op.loads, 0, IndexAt(op.picks, token, j), 1);
      }
    }
  }
}

void Run(const BalanceLoss& op) {
  const int64_t experts = op.pick_counts.cols;
  const double scale =
      op.d_probabilities.present()
          ? op.coefficient * op.state->loss_scale / std::max(*op.documents, 1.0)
          : 0;
  std::vector<double> gradient(op.pick_counts.size());
  const Tensor slopes =
      Tensor::Dense(gradient.data(), DType::kF64, op.pick_counts.rows, experts);
  Run(Zero{op.losses});
  for (const Range tokens : Documents(op.positions, op.targets)) {
    const auto rows = static_cast<double>(op.layers * tokens.size());
    double loss = 0;
    for (int64_t e = 0; e < experts; ++e) {
      double share = 0;
      double probability = 0;
      for (int64_t token = tokens.begin; token < tokens.end; ++token) {
        share += Get(op.pick_counts, token, e) / rows;
        probability += Get(op.probability_sums, token, e) / rows;
      }
      loss += experts * share * probability;
      for (int64_t token = tokens.begin; token < tokens.end; ++token)
        Set(slopes, token, e, scale * experts * share / rows);
    }
    Set(op.losses, 0, tokens.begin, loss);
  }
  if (op.d_probabilities.present()) Run(Convert{slopes, op.d_probabilities});
}

void Run(const GroupedMatMul& op) {
  for (int64_t expert = 0; expert < op.ends.cols; ++expert)
    Run(op.ForGroup(expert, GroupOf(op.ends, expert)));
}

void Run(const GroupedWeightGradient& op) {
  for (int64_t expert = 0; expert < op.ends.cols; ++expert)
    Run(op.ForGroup(expert, GroupOf(op.ends, expert)));
}

void Run(const GroupedAddRows& op) {
  for (int64_t expert = 0; expert < op.ends.cols; ++expert) {
    Run(AddRows{op.in.Rows(GroupOf(op.ends, expert)),
                op.out.Rows({expert, expert + 1})});
  }
}

void Run(const CopyStack& op) {
  for (int64_t i = 0; i < op.out.count; ++i) {
    ForEachElement(op.out.first, [&](int64_t r, int64_t c) {
      Set(op.out[i], r, c, GetOrZero(op.in[i], r, c));
    });
  }
}

void Run(const DequantizeStack& op) {
  for (int64_t expert = 0; expert < op.ends.cols; ++expert) {
    if (GroupOf(op.ends, expert).size() == 0) continue;
    const Tensor out = op.out[expert];
    ForEachElement(out, [&](int64_t r, int64_t c) {
      const int64_t row = expert * out.rows + r;
      const auto* codes = op.packed.As<uint8_t>(row);
      if (op.format == DequantizeStack::Format::kNf4) {
        return Set(
            out, r, c,
            kNf4Values[Nf4Code(codes, c)] * Get(op.scales, row, c / kNf4Block));
      }
      const int code = c % 2 == 0 ? codes[c / 2] & 15 : codes[c / 2] >> 4;
      const int scale = op.scales.As<uint8_t>(row)[c / kMxfp4Block];
      Set(out, r, c,
          std::ldexp(double{kMxfp4Values[code]}, scale - kMxfp4ScaleBias));
    });
  }
}

}  // namespace lockstep::reference
