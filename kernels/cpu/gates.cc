#include <algorithm>
#include <cmath>

#include "kernels/cpu/cpu_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gates.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/sigmoid-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace {

// One token's gates, or its only one in every lane.
class Gates {
 public:
  Gates(GateKind kind, const Tensor& gate, int64_t row)
      : kind_(kind),
        row_(gate, row),
        is_single_(gate.cols == 1),
        first_(static_cast<float>(LoadElement(gate.At(row), gate.dtype, 0))) {}

  bool is_single() const { return is_single_; }

  HWY_INLINE ValueAndSlope At(Lanes at) const {
    const Floats x = is_single_ ? Splat(first_) : row_.Load(at);
    if (kind_ == GateKind::kSilu) return Silu(x);
    const Floats sigmoid = hn::IfThenElse(hn::Eq(x, x), Sigmoid(x), x);
    return {sigmoid, hn::NegMulAdd(sigmoid, sigmoid, sigmoid)};
  }

 private:
  GateKind kind_;
  Row row_;
  bool is_single_;
  float first_;
};

}  // namespace

void GateRow(const GateForward& op, int64_t row) {
  const Gates gates(op.kind, op.gate, row);
  const Row x(op.x, row);
  const Row addend(op.addend, row);
  const Row out(op.out, row);
  ForEachVector(op.x.cols, [&](Lanes at) SIMD_LAMBDA {
    out.Store(at, hn::MulAdd(x.Load(at), gates.At(at).value,
                             addend.present() ? addend.Load(at) : Splat(0)));
  });
}

void DifferentiateGateRow(const GateBackward& op, int64_t row) {
  const Gates gates(op.kind, op.gate, row);
  const Row x(op.x, row);
  const Row d_out(op.d_out, row);
  const Row d_x(op.d_x, row);
  const Row d_gate(op.d_gate, row);
  Floats total = Splat(0);
  ForEachVector(op.x.cols, [&](Lanes at) SIMD_LAMBDA {
    const ValueAndSlope gate = gates.At(at);
    const Floats d = d_out.Load(at);
    const Floats share = hn::Mul(hn::Mul(d, x.Load(at)), gate.slope);
    d_x.Store(at, hn::Mul(d, gate.value));
    total = hn::Add(total, share);
    if (!gates.is_single()) d_gate.Store(at, share);
  });
  if (gates.is_single()) d_gate.Store({0, 1}, Splat(SumOf(total)));
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {
namespace {

// The delta rule's gates are a number a head, too few to need vectors.
struct DeltaGates {
  static constexpr int64_t kCostInElements = 64;

  DeltaGates(const DeltaGatesForward& op, int64_t token, int64_t head) {
    const auto get = [head](const Tensor& t, int64_t row) {
      return static_cast<float>(LoadElement(t.At(row), t.dtype, head));
    };
    const float x = get(op.a, token) + get(op.dt_bias, 0);
    const float rate = -std::exp(get(op.a_log, 0));
    log_decay = rate * (std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))));
    log_decay_slope = rate / (1 + std::exp(-x));
    beta = 1 / (1 + std::exp(-get(op.b, token)));
  }

  float log_decay;
  float log_decay_slope;
  float beta;
};

}  // namespace

HWY_EXPORT(GateRow);
HWY_EXPORT(DifferentiateGateRow);

void Run(const GateForward& op, Context& context) {
  context.ForEachRange(op.x.rows, op.x.cols, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      HWY_DYNAMIC_DISPATCH(GateRow)(op, row);
    }
  });
}

void Run(const GateBackward& op, Context& context) {
  context.ForEachRange(op.x.rows, op.x.cols, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      HWY_DYNAMIC_DISPATCH(DifferentiateGateRow)(op, row);
    }
  });
}

void Run(const DeltaGatesForward& op, Context& context) {
  context.ForEachRange(
      op.a.rows, op.a.cols * DeltaGates::kCostInElements, [&](Range tokens) {
        for (int64_t token = tokens.begin; token < tokens.end; ++token) {
          for (int64_t head = 0; head < op.a.cols; ++head) {
            const DeltaGates gates(op, token, head);
            op.log_decay.As<float>(token)[head] = gates.log_decay;
            op.beta.As<float>(token)[head] = gates.beta;
          }
        }
      });
}

void Run(const DeltaGatesBackward& op, Context& context) {
  const int64_t heads = op.d_a.cols;
  // The cut depends on the shape alone, so the sums' order ignores threads.
  const int64_t parts = std::min<int64_t>(64, CeilDiv(op.d_a.rows, 32));
  const int64_t stride = RoundUp(2 * heads, 16);
  const Tensor partials = Tensor::Dense(
      context.shared().Get<float>(parts * stride), DType::kF32, parts, stride);
  context.ForEachTask(parts, [&](int64_t part, ThreadScratch&) {
    ZeroOnThisThread(partials.Rows({part, part + 1}));
    auto* const sums = partials.As<float>(part);
    const Range tokens = EvenPart(op.d_a.rows, parts, part);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      for (int64_t head = 0; head < heads; ++head) {
        const DeltaGates gates(op.forward, token, head);
        const float d_log_decay = op.d_log_decay.As<float>(token)[head];
        const float d_a = d_log_decay * gates.log_decay_slope;
        sums[head] += d_log_decay * gates.log_decay;
        sums[heads + head] += d_a;
        StoreElement(op.d_a.At(token), op.d_a.dtype, head, d_a);
        StoreElement(
            op.d_b.At(token), op.d_b.dtype, head,
            op.d_beta.As<float>(token)[head] * gates.beta * (1 - gates.beta));
      }
    }
  });
  if (op.d_a_log.present())
    Run(AddRows{partials.Cols({0, heads}), op.d_a_log}, context);
  if (op.d_dt_bias.present())
    Run(AddRows{partials.Cols({heads, 2 * heads}), op.d_dt_bias}, context);
}

}  // namespace lockstep::cpu
#endif
