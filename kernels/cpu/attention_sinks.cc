#include <algorithm>
#include <cmath>

#include "kernels/cpu/cpu_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention_sinks.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

void JoinSinks(const ApplySinks& op, Range tokens) {
  const int64_t head_size = op.out.cols / op.sinks.cols;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    for (int64_t head = 0; head < op.sinks.cols; ++head) {
      const auto sink =
          static_cast<float>(LoadElement(op.sinks.data, op.sinks.dtype, head));
      float& log_sum_exp = op.log_sum_exp.As<float>(token)[head];
      // The lesser of the keys' sum and the sink's term, over the greater.
      const float ratio = std::exp(-std::abs(sink - log_sum_exp));
      const Floats share =
          Splat((sink > log_sum_exp ? ratio : 1) / (1 + ratio));
      log_sum_exp = std::max(log_sum_exp, sink) + std::log1p(ratio);
      const Row out(op.out, token, head * head_size);
      ForEachVector(head_size, [&](Lanes at) SIMD_LAMBDA {
        out.Store(at, hn::Mul(out.Load(at), share));
      });
    }
  }
}

void DifferentiateSink(const SinkGradient& op, int64_t head) {
  const ApplySinks& in = op.forward;
  const int64_t head_size = in.out.cols / in.sinks.cols;
  const double sink = LoadElement(in.sinks.data, in.sinks.dtype, head);
  double sum = 0;
  for (int64_t token = 0; token < in.out.rows; ++token) {
    const Row out(in.out, token, head * head_size);
    const Row d_out(op.d_out, token, head * head_size);
    Floats dot = Splat(0);
    ForEachVector(head_size, [&](Lanes at) SIMD_LAMBDA {
      dot = hn::MulAdd(out.Load(at), d_out.Load(at), dot);
    });
    sum += std::exp(sink - in.log_sum_exp.As<float>(token)[head]) * SumOf(dot);
  }
  op.d_sinks.As<float>()[head] -= static_cast<float>(sum);
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(JoinSinks);
HWY_EXPORT(DifferentiateSink);

void Run(const ApplySinks& op, Context& context) {
  context.ForEachRange(op.out.rows, op.out.cols, [&](Range tokens) {
    HWY_DYNAMIC_DISPATCH(JoinSinks)(op, tokens);
  });
}

void Run(const SinkGradient& op, Context& context) {
  context.ForEachTask(op.d_sinks.cols, [&](int64_t head, ThreadScratch&) {
    HWY_DYNAMIC_DISPATCH(DifferentiateSink)(op, head);
  });
}

}  // namespace lockstep::cpu
#endif
