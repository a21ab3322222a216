#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/reference/reference_ops.h"

namespace lockstep::reference {
namespace {

// One query of one head, and how it weighs the keys from `first_key` to itself.
struct Query {
  Range columns;
  Range key_columns;
  int64_t first_key;
  double log_sum_exp;
  std::vector<double> weights;
};

double Dot(const Tensor& a, int64_t a_row, const Tensor& b, int64_t b_row) {
  double sum = 0;
  for (int64_t c = 0; c < a.cols; ++c)
    sum += Get(a, a_row, c) * Get(b, b_row, c);
  return sum;
}

Query Weigh(const AttentionForward& op, int64_t row, int64_t head) {
  Query query{.columns = Block(op.q.cols, op.head_size, head),
              .key_columns = Block(op.k.cols, op.head_size,
                                   head / (op.q.cols / op.k.cols)),
              .first_key = row};
  while (Index(op.positions, query.first_key) != 0 &&
         (op.window == 0 || row - query.first_key + 1 < op.window)) {
    --query.first_key;
  }
  for (int64_t key = query.first_key; key <= row; ++key) {
    query.weights.push_back(
        Dot(op.q.Cols(query.columns), row, op.k.Cols(query.key_columns), key) /
        std::sqrt(op.head_size));
  }
  const double largest =
      *std::max_element(query.weights.begin(), query.weights.end());
  double sum = 0;
  for (const double score : query.weights) sum += std::exp(score - largest);
  query.log_sum_exp = largest + std::log(sum);
  for (double& score : query.weights)
    score = std::exp(score - query.log_sum_exp);
  return query;
}

// An FP64 copy of a gradient, so that its sums are rounded once.
struct Accumulator {
  explicit Accumulator(const Tensor& like)
      : values(like.size()),
        tensor(
            Tensor::Dense(values.data(), DType::kF64, like.rows, like.cols)) {}

  std::vector<double> values;
  Tensor tensor;
};

// to[to_row] += factor * from[from_row]
void AddScaled(const Tensor& to, int64_t to_row, double factor,
               const Tensor& from, int64_t from_row) {
  for (int64_t c = 0; c < to.cols; ++c)
    Add(to, to_row, c, factor * Get(from, from_row, c));
}

}  // namespace

void Run(const AttentionForward& op) {
  const Accumulator out(op.out);
  ForEachElement(op.log_sum_exp, [&](int64_t row, int64_t head) {
    const Query query = Weigh(op, row, head);
    for (int64_t key = query.first_key; key <= row; ++key) {
      AddScaled(out.tensor.Cols(query.columns), row,
                query.weights[key - query.first_key],
                op.v.Cols(query.key_columns), key);
    }
    Set(op.log_sum_exp, row, head, query.log_sum_exp);
  });
  Run(Convert{out.tensor, op.out});
}

void Run(const AttentionBackward& op) {
  const AttentionForward& in = op.forward;
  const Accumulator d_q(in.q);
  const Accumulator d_k(in.k);
  const Accumulator d_v(in.v);
  ForEachElement(in.log_sum_exp, [&](int64_t row, int64_t head) {
    const Query query = Weigh(in, row, head);
    const Tensor d_out = op.d_out.Cols(query.columns);
    const Tensor v = in.v.Cols(query.key_columns);
    double expected = 0;
    for (int64_t key = query.first_key; key <= row; ++key) {
      expected +=
          query.weights[key - query.first_key] * Dot(d_out, row, v, key);
    }
    for (int64_t key = query.first_key; key <= row; ++key) {
      const double weight = query.weights[key - query.first_key];
      const double d_score = weight * (Dot(d_out, row, v, key) - expected) /
                             std::sqrt(in.head_size);
      AddScaled(d_v.tensor.Cols(query.key_columns), key, weight, d_out, row);
      AddScaled(d_q.tensor.Cols(query.columns), row, d_score,
                in.k.Cols(query.key_columns), key);
      AddScaled(d_k.tensor.Cols(query.key_columns), key, d_score,
                in.q.Cols(query.columns), row);
    }
  });
  Run(Convert{d_q.tensor, op.d_q});
  Run(Convert{d_k.tensor, op.d_k});
  Run(Convert{d_v.tensor, op.d_v});
}

}  // namespace lockstep::reference
