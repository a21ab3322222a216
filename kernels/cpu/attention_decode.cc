#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/cpu/cpu_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention_decode.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

// `scratch` has room for a head and for a score of each key.
void DecodeHead(const DecodeAttention& op, int64_t row, int64_t head,
                float* scratch) {
  const int64_t size = op.head_size;
  const int64_t key_col = head / (op.q.cols / op.k.cols) * size;
  const Range keys = op.KeysOf(row);
  float* weights = scratch + size;
  const Row q(op.q, row, head * size);
  for (int64_t i = 0; i < keys.size(); ++i) {
    const Row k(op.k, keys.begin + i, key_col);
    Floats dot = Splat(0);
    ForEachVector(size, [&](Lanes at) SIMD_LAMBDA {
      dot = hn::MulAdd(q.Load(at), k.Load(at), dot);
    });
    weights[i] = SumOf(dot) * op.scale * kLog2E;
  }

  const Floats largest =
      Splat(*std::max_element(weights, weights + keys.size()));
  const Row scores(weights);
  Floats total = Splat(0);
  ForEachVector(keys.size(), [&](Lanes at) SIMD_LAMBDA {
    const Floats weight = Exp2(at.Keep(hn::Sub(scores.Load(at), largest), 0));
    scores.Store(at, weight);
    total = hn::Add(total, at.Keep(weight, 0));
  });

  const Row sums(scratch);
  std::fill_n(scratch, size, 0.0F);
  for (int64_t i = 0; i < keys.size(); ++i) {
    const Row v(op.v, keys.begin + i, key_col);
    const Floats weight = Splat(weights[i]);
    ForEachVector(size, [&](Lanes at) SIMD_LAMBDA {
      sums.Store(at, hn::MulAdd(weight, v.Load(at), sums.Load(at)));
    });
  }
  const Row out(op.out, row, head * size);
  const Floats share = Splat(1 / SumOf(total));
  ForEachVector(size, [&](Lanes at) SIMD_LAMBDA {
    out.Store(at, hn::Mul(sums.Load(at), share));
  });
  if (op.log_sum_exp.present()) {
    op.log_sum_exp.As<float>(row)[head] =
        hn::GetLane(largest) / kLog2E + std::log(SumOf(total));
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(DecodeHead);

void Run(const DecodeAttention& op, Context& context) {
  const int64_t heads = op.q.cols / op.head_size;
  context.ForEachTask(heads * op.q.rows,
                      [&](int64_t task, ThreadScratch& scratch) {
                        // A power of two, since the buffer is made anew
                        // whenever it grows.
                        auto* room = scratch.op.Get<float>(static_cast<int64_t>(
                            std::bit_ceil<uint64_t>(op.head_size + op.k.rows)));
                        HWY_DYNAMIC_DISPATCH(DecodeHead)
                        (op, task % op.q.rows, task / op.q.rows, room);
                      });
}

}  // namespace lockstep::cpu
#endif
