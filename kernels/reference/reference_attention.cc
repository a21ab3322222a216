#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "kernels/reference/reference_ops.h"
#include "kernels/unfused.h"

namespace lockstep::reference {
namespace {

// A tensor's heads in FP64, so that inputs are converted once and sums are
// rounded once.
class Heads {
 public:
  static Heads ZerosLike(const Tensor& like, int64_t head_size) {
    return {like, head_size};
  }
  static Heads CopyOf(const Tensor& from, int64_t head_size) {
    Heads heads(from, head_size);
    Run(Convert{from, heads.AsTensor()});
    return heads;
  }

  std::span<double> operator()(int64_t row, int64_t head) {
    return std::span(values_).subspan(row * cols_ + head * head_size_,
                                      head_size_);
  }
  void StoreIn(const Tensor& to) { Run(Convert{AsTensor(), to}); }

 private:
  Heads(const Tensor& like, int64_t head_size)
      : values_(like.size()),
        rows_(like.rows),
        cols_(like.cols),
        head_size_(head_size) {}

  Tensor AsTensor() {
    return Tensor::Dense(values_.data(), DType::kF64, rows_, cols_);
  }

  std::vector<double> values_;
  int64_t rows_;
  int64_t cols_;
  int64_t head_size_;
};

// One query of one head, and how it weighs the keys from `first_key` to itself.
struct Query {
  int64_t key_head;
  int64_t first_key;
  double log_sum_exp;
  std::vector<double> weights;
};

double Dot(std::span<const double> a, std::span<const double> b) {
  double sum = 0;
  for (size_t c = 0; c < a.size(); ++c) sum += a[c] * b[c];
  return sum;
}

void AddScaled(std::span<double> to, double factor,
               std::span<const double> from) {
  for (size_t c = 0; c < to.size(); ++c) to[c] += factor * from[c];
}

// Turns scores into weights, and returns their log-sum-exp.
double Softmax(std::vector<double>& scores) {
  const double largest = std::ranges::max(scores);
  double sum = 0;
  for (const double score : scores) sum += std::exp(score - largest);
  const double log_sum_exp = largest + std::log(sum);
  for (double& score : scores) score = std::exp(score - log_sum_exp);
  return log_sum_exp;
}

Query Weigh(const AttentionForward& op, Heads& q, Heads& k, int64_t row,
            int64_t head) {
  Query query{.key_head = head / (op.q.cols / op.k.cols), .first_key = row};
  while (Index(op.positions, query.first_key) != 0 &&
         (op.window == 0 || row - query.first_key + 1 < op.window)) {
    --query.first_key;
  }
  for (int64_t key = query.first_key; key <= row; ++key) {
    query.weights.push_back(Dot(q(row, head), k(key, query.key_head)) *
                            op.scale);
  }
  query.log_sum_exp = Softmax(query.weights);
  return query;
}

}  // namespace

void Run(const AttentionForward& op) {
  if (op.fp8.present())
    return RunUnfused(op, [](const auto& plain) { Run(plain); });
  Heads q = Heads::CopyOf(op.q, op.head_size);
  Heads k = Heads::CopyOf(op.k, op.head_size);
  Heads v = Heads::CopyOf(op.v, op.head_size);
  Heads out = Heads::ZerosLike(op.out, op.head_size);
  ForEachElement(op.log_sum_exp, [&](int64_t row, int64_t head) {
    const Query query = Weigh(op, q, k, row, head);
    for (int64_t key = query.first_key; key <= row; ++key) {
      AddScaled(out(row, head), query.weights[key - query.first_key],
                v(key, query.key_head));
    }
    Set(op.log_sum_exp, row, head, query.log_sum_exp);
  });
  out.StoreIn(op.out);
}

void Run(const DecodeAttention& op) {
  Heads q = Heads::CopyOf(op.q, op.head_size);
  Heads k = Heads::CopyOf(op.k, op.head_size);
  Heads v = Heads::CopyOf(op.v, op.head_size);
  Heads out = Heads::ZerosLike(op.out, op.head_size);
  for (int64_t row = 0; row < op.q.rows; ++row) {
    const Range keys = op.KeysOf(row);
    for (int64_t head = 0; head < op.q.cols / op.head_size; ++head) {
      const int64_t key_head = head / (op.q.cols / op.k.cols);
      std::vector<double> weights(keys.size());
      for (int64_t i = 0; i < keys.size(); ++i)
        weights[i] = Dot(q(row, head), k(keys.begin + i, key_head)) * op.scale;
      Set(op.log_sum_exp, row, head, Softmax(weights));
      for (int64_t i = 0; i < keys.size(); ++i)
        AddScaled(out(row, head), weights[i], v(keys.begin + i, key_head));
    }
  }
  out.StoreIn(op.out);
}

void Run(const AttentionBackward& op) {
  const AttentionForward& in = op.forward;
  Heads q = Heads::CopyOf(in.q, in.head_size);
  Heads k = Heads::CopyOf(in.k, in.head_size);
  Heads v = Heads::CopyOf(in.v, in.head_size);
  Heads d_out = Heads::CopyOf(op.d_out, in.head_size);
  Heads d_q = Heads::ZerosLike(in.q, in.head_size);
  Heads d_k = Heads::ZerosLike(in.k, in.head_size);
  Heads d_v = Heads::ZerosLike(in.v, in.head_size);
  ForEachElement(in.log_sum_exp, [&](int64_t row, int64_t head) {
    Query query = Weigh(in, q, k, row, head);
    // A sink has taken the rest.
    const double keys_share =
        std::exp(query.log_sum_exp - Get(in.log_sum_exp, row, head));
    for (double& weight : query.weights) weight *= keys_share;
    const auto d_weight = [&](int64_t key) {
      return Dot(d_out(row, head), v(key, query.key_head));
    };
    double delta = 0;
    for (int64_t key = query.first_key; key <= row; ++key)
      delta += query.weights[key - query.first_key] * d_weight(key);
    for (int64_t key = query.first_key; key <= row; ++key) {
      const double weight = query.weights[key - query.first_key];
      const double d_score = weight * (d_weight(key) - delta) * in.scale;
      AddScaled(d_v(key, query.key_head), weight, d_out(row, head));
      AddScaled(d_q(row, head), d_score, k(key, query.key_head));
      AddScaled(d_k(key, query.key_head), d_score, q(row, head));
    }
  });
  d_q.StoreIn(op.d_q);
  d_k.StoreIn(op.d_k);
  d_v.StoreIn(op.d_v);
}

void Run(const ApplySinks& op) {
  const int64_t head_size = op.out.cols / op.sinks.cols;
  Heads out = Heads::CopyOf(op.out, head_size);
  ForEachElement(op.log_sum_exp, [&](int64_t row, int64_t head) {
    std::vector<double> shares = {Get(op.log_sum_exp, row, head),
                                  Get(op.sinks, 0, head)};
    Set(op.log_sum_exp, row, head, Softmax(shares));
    for (double& value : out(row, head)) value *= shares[0];
  });
  out.StoreIn(op.out);
}

void Run(const SinkGradient& op) {
  const ApplySinks& in = op.forward;
  const int64_t head_size = in.out.cols / in.sinks.cols;
  Heads out = Heads::CopyOf(in.out, head_size);
  Heads d_out = Heads::CopyOf(op.d_out, head_size);
  for (int64_t head = 0; head < in.sinks.cols; ++head) {
    double sum = 0;
    for (int64_t row = 0; row < in.out.rows; ++row) {
      sum += std::exp(Get(in.sinks, 0, head) - Get(in.log_sum_exp, row, head)) *
             Dot(d_out(row, head), out(row, head));
    }
    Add(op.d_sinks, 0, head, -sum);
  }
}

}  // namespace lockstep::reference
