#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/reference/reference_ops.h"

namespace lockstep::reference {
namespace {

double Logistic(double x) { return 1 / (1 + std::exp(-x)); }
double SoftplusOf(double x) {
  return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
}
double GateValue(GateKind kind, double x) {
  return kind == GateKind::kSilu ? x * Logistic(x) : Logistic(x);
}
double GateSlope(GateKind kind, double x) {
  const double s = Logistic(x);
  return kind == GateKind::kSilu ? s + x * s * (1 - s) : s * (1 - s);
}

// Calls function(tap, the row that it reads), which is negative in the tail.
template <typename Function>
void ForEachTap(const ConvolutionForward& op, int64_t token,
                const Function& function) {
  for (int64_t tap = 0; tap < op.weight.cols; ++tap) {
    const int64_t back = op.weight.cols - 1 - tap;
    if (back <= Index(op.positions, token) &&
        (back <= token || op.tail.present())) {
      function(tap, token - back);
    }
  }
}

double InputOrTail(const ConvolutionForward& op, int64_t row, int64_t col) {
  return row < 0 ? Get(op.tail, op.tail.rows + row, col) : Get(op.in, row, col);
}

// One token's convolution, for a head or, with no norm, one column.
struct ConvolvedHead {
  ConvolvedHead(const ConvolutionForward& op, int64_t token, int64_t first)
      : sums(std::max<int64_t>(op.head_size, 1)) {
    double squares = kL2NormEpsilon;
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      ForEachTap(op, token, [&](int64_t tap, int64_t row) {
        sums[i] +=
            Get(op.weight, first + i, tap) * InputOrTail(op, row, first + i);
      });
      squares += std::pow(GateValue(GateKind::kSilu, sums[i]), 2);
    }
    if (op.head_size > 0) length = std::sqrt(squares);
  }

  double Result(int64_t i) const {
    return GateValue(GateKind::kSilu, sums[i]) / length;
  }

  std::vector<double> sums;
  double length = 1;
};

// One value head's recurrence. A state is [dk, dv].
class Recurrence {
 public:
  using Values = std::vector<double>;

  Recurrence(const DeltaRuleForward& op, int64_t head)
      : op_(op),
        head_(head),
        dk_(op.key_size),
        dv_(op.shape().value_size),
        key_col_(head / (op.beta.cols / op.shape().key_heads) * dk_) {}

  void Forward() const {
    const Tensor kept = op_.state.Rows({head_ * dk_, (head_ + 1) * dk_});
    Values state(dk_ * dv_);
    ForEachCell([&](int64_t i, int64_t j, int64_t cell) {
      state[cell] = GetOrZero(kept, i, j);
    });
    for (int64_t t = 0; t < op_.q.rows; ++t) {
      state = Updated(Decayed(state, t), t);
      const Values out = Read(state, Key(op_.q, t));
      for (int64_t j = 0; j < dv_; ++j)
        Set(op_.out, t, head_ * dv_ + j, op_.scale * out[j]);
    }
    ForEachCell([&](int64_t i, int64_t j, int64_t cell) {
      Set(kept, i, j, state[cell]);
    });
  }

  // Adds to d_q and d_k, which are [N, K·dk].
  void Backward(const DeltaRuleBackward& op, Values& d_q, Values& d_k) const {
    std::vector<Values> states(1, Values(dk_ * dv_));
    for (int64_t t = 0; t < op_.q.rows; ++t)
      states.push_back(Updated(Decayed(states[t], t), t));
    Values d_state(dk_ * dv_);
    Values d_out(dv_);
    for (int64_t t = op_.q.rows - 1; t >= 0; --t) {
      const int64_t key = t * op_.q.cols + key_col_;
      const Values q = Key(op_.q, t);
      const Values k = Key(op_.k, t);
      for (int64_t j = 0; j < dv_; ++j)
        d_out[j] = op_.scale * Get(op.d_out, t, head_ * dv_ + j);
      ForEachCell([&](int64_t i, int64_t j, int64_t cell) {
        d_q[key + i] += states[t + 1][cell] * d_out[j];
        d_state[cell] += q[i] * d_out[j];
      });
      const Values decayed = Decayed(states[t], t);
      const Values error = Residual(decayed, t);
      const Values d_update = Read(d_state, k);
      const double beta = Get(op_.beta, t, head_);
      double d_beta = 0;
      for (int64_t j = 0; j < dv_; ++j) {
        d_beta += d_update[j] * error[j];
        Set(op.d_v, t, head_ * dv_ + j, beta * d_update[j]);
      }
      double d_log_decay = 0;
      ForEachCell([&](int64_t i, int64_t j, int64_t cell) {
        d_k[key + i] +=
            beta * (d_state[cell] * error[j] - decayed[cell] * d_update[j]);
        d_state[cell] -= beta * k[i] * d_update[j];
        d_log_decay += d_state[cell] * decayed[cell];
      });
      Set(op.d_beta, t, head_, d_beta);
      Set(op.d_log_decay, t, head_, d_log_decay);
      d_state = Decayed(d_state, t);
    }
  }

 private:
  template <typename Function>
  void ForEachCell(const Function& function) const {
    for (int64_t i = 0; i < dk_; ++i) {
      for (int64_t j = 0; j < dv_; ++j) function(i, j, i * dv_ + j);
    }
  }

  Values Key(const Tensor& keys, int64_t t) const {
    Values key(dk_);
    for (int64_t i = 0; i < dk_; ++i) key[i] = Get(keys, t, key_col_ + i);
    return key;
  }

  Values Read(const Values& state, const Values& key) const {
    Values value(dv_);
    ForEachCell([&](int64_t i, int64_t j, int64_t cell) {
      value[j] += state[cell] * key[i];
    });
    return value;
  }

  Values Decayed(Values state, int64_t t) const {
    if (Index(op_.positions, t) == 0) return Values(state.size());
    const double decay = std::exp(Get(op_.log_decay, t, head_));
    for (double& cell : state) cell *= decay;
    return state;
  }

  // v - Sᵀk
  Values Residual(const Values& state, int64_t t) const {
    Values error = Read(state, Key(op_.k, t));
    for (int64_t j = 0; j < dv_; ++j)
      error[j] = Get(op_.v, t, head_ * dv_ + j) - error[j];
    return error;
  }

  Values Updated(Values state, int64_t t) const {
    const Values k = Key(op_.k, t);
    const Values error = Residual(state, t);
    const double beta = Get(op_.beta, t, head_);
    ForEachCell([&](int64_t i, int64_t j, int64_t cell) {
      state[cell] += beta * k[i] * error[j];
    });
    return state;
  }

  const DeltaRuleForward& op_;
  int64_t head_;
  int64_t dk_;
  int64_t dv_;
  int64_t key_col_;
};

}  // namespace

void Run(const ConvolutionForward& op) {
  const int64_t width = std::max<int64_t>(op.head_size, 1);
  for (int64_t t = 0; t < op.in.rows; ++t) {
    for (int64_t first = 0; first < op.in.cols; first += width) {
      const ConvolvedHead head(op, t, first);
      for (int64_t i = 0; i < width; ++i)
        Set(op.out, t, first + i, head.Result(i));
    }
  }
  ForEachElement(op.tail, [&](int64_t row, int64_t col) {
    Set(op.tail, row, col,
        InputOrTail(op, op.in.rows - op.tail.rows + row, col));
  });
}

void Run(const ConvolutionBackward& op) {
  const ConvolutionForward& in = op.forward;
  const int64_t width = std::max<int64_t>(in.head_size, 1);
  std::vector<double> d_in(in.in.size());
  std::vector<double> d_weight(in.weight.size());
  const auto differentiate = [&](int64_t t, int64_t first) {
    const ConvolvedHead head(in, t, first);
    double along = 0;
    for (int64_t i = 0; i < in.head_size; ++i)
      along += Get(op.d_out, t, first + i) * head.Result(i);
    for (int64_t i = 0; i < width; ++i) {
      const int64_t col = first + i;
      const double d_sum = (Get(op.d_out, t, col) - along * head.Result(i)) /
                           head.length *
                           GateSlope(GateKind::kSilu, head.sums[i]);
      ForEachTap(in, t, [&](int64_t tap, int64_t row) {
        d_in[row * in.in.cols + col] += d_sum * Get(in.weight, col, tap);
        d_weight[col * in.weight.cols + tap] += d_sum * Get(in.in, row, col);
      });
    }
  };
  for (int64_t t = 0; t < in.in.rows; ++t) {
    for (int64_t first = 0; first < in.in.cols; first += width)
      differentiate(t, first);
  }
  ForEachElement(op.d_in, [&](int64_t row, int64_t col) {
    Set(op.d_in, row, col, d_in[row * in.in.cols + col]);
  });
  ForEachElement(op.d_weight, [&](int64_t row, int64_t col) {
    Add(op.d_weight, row, col, d_weight[row * in.weight.cols + col]);
  });
}

void Run(const DeltaGatesForward& op) {
  ForEachElement(op.a, [&](int64_t t, int64_t h) {
    Set(op.log_decay, t, h,
        -std::exp(Get(op.a_log, 0, h)) *
            SoftplusOf(Get(op.a, t, h) + Get(op.dt_bias, 0, h)));
    Set(op.beta, t, h, Logistic(Get(op.b, t, h)));
  });
}

void Run(const DeltaGatesBackward& op) {
  const DeltaGatesForward& in = op.forward;
  for (int64_t h = 0; h < in.a.cols; ++h) {
    double d_a_log = 0;
    double d_dt_bias = 0;
    for (int64_t t = 0; t < in.a.rows; ++t) {
      const double x = Get(in.a, t, h) + Get(in.dt_bias, 0, h);
      const double d_softplus =
          -std::exp(Get(in.a_log, 0, h)) * Get(op.d_log_decay, t, h);
      d_a_log += d_softplus * SoftplusOf(x);
      d_dt_bias += d_softplus * Logistic(x);
      Set(op.d_a, t, h, d_softplus * Logistic(x));
      Set(op.d_b, t, h,
          Get(op.d_beta, t, h) *
              GateSlope(GateKind::kSigmoid, Get(in.b, t, h)));
    }
    Add(op.d_a_log, 0, h, d_a_log);
    Add(op.d_dt_bias, 0, h, d_dt_bias);
  }
}

void Run(const DeltaRuleForward& op) {
  for (int64_t head = 0; head < op.beta.cols; ++head)
    Recurrence(op, head).Forward();
}

void Run(const DeltaRuleBackward& op) {
  std::vector<double> d_q(op.d_q.size());
  std::vector<double> d_k(op.d_k.size());
  for (int64_t head = 0; head < op.d_beta.cols; ++head)
    Recurrence(op.forward, head).Backward(op, d_q, d_k);
  ForEachElement(op.d_q, [&](int64_t row, int64_t col) {
    Set(op.d_q, row, col, d_q[row * op.d_q.cols + col]);
    Set(op.d_k, row, col, d_k[row * op.d_q.cols + col]);
  });
}

void Run(const GateForward& op) {
  ForEachElement(op.x, [&](int64_t row, int64_t col) {
    const double gate = Get(op.gate, row, col % op.gate.cols);
    Set(op.out, row, col,
        Get(op.x, row, col) * GateValue(op.kind, gate) +
            GetOrZero(op.addend, row, col));
  });
}

void Run(const GateBackward& op) {
  const int64_t width = op.x.cols / op.gate.cols;
  ForEachElement(op.gate, [&](int64_t row, int64_t group) {
    const double gate = Get(op.gate, row, group);
    double d_value = 0;
    for (int64_t col = group * width; col < (group + 1) * width; ++col) {
      const double d_out = Get(op.d_out, row, col);
      d_value += d_out * Get(op.x, row, col);
      Set(op.d_x, row, col, d_out * GateValue(op.kind, gate));
    }
    Set(op.d_gate, row, group, d_value * GateSlope(op.kind, gate));
  });
}

}  // namespace lockstep::reference
