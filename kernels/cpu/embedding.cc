#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "kernels/cpu/cpu_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/embedding.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

void LookUp(const EmbeddingForward& op, Range tokens) {
  for (int64_t i = tokens.begin; i < tokens.end; ++i) {
    const Row token(op.token_table, op.tokens.As<int32_t>()[i]);
    const Row position(op.position_table, op.positions.As<int32_t>()[i]);
    const Row out(op.out, i);
    ForEachVector(op.out.cols, [&](Lanes at) SIMD_LAMBDA {
      const Floats value = token.Load(at);
      out.Store(at,
                position.present() ? hn::Add(value, position.Load(at)) : value);
    });
  }
}

// `uses` pairs rows of the table with rows of `d_out`, in order. Each of the
// former is summed in FP32, and rounded once.
void Scatter(const Tensor& d_out,
             std::span<const std::pair<int64_t, int64_t>> uses,
             const Tensor& d_table, float* sums) {
  const Row sum(sums);
  for (size_t i = 0; i < uses.size(); ++i) {
    const Row stored(d_table, uses[i].first);
    const Row gradient(d_out, uses[i].second);
    const bool first = i == 0 || uses[i - 1].first != uses[i].first;
    const bool last =
        i + 1 == uses.size() || uses[i + 1].first != uses[i].first;
    ForEachVector(d_out.cols, [&](Lanes at) SIMD_LAMBDA {
      (last ? stored : sum)
          .Store(at,
                 hn::Add((first ? stored : sum).Load(at), gradient.Load(at)));
    });
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(LookUp);
HWY_EXPORT(Scatter);

void Run(const EmbeddingForward& op, Context& context) {
  context.ForEachRange(op.out.rows, op.out.cols, [&](Range tokens) {
    HWY_DYNAMIC_DISPATCH(LookUp)(op, tokens);
  });
}

void Run(const EmbeddingBackward& op, Context& context) {
  const auto scatter = [&](const Tensor& ids, const Tensor& d_table,
                           int32_t first_id, int32_t skipped_id) {
    if (!d_table.present()) return;
    std::vector<std::pair<int64_t, int64_t>> uses;
    for (int64_t i = 0; i < ids.cols; ++i) {
      const int32_t id = ids.As<int32_t>()[i];
      if (id != skipped_id && id >= first_id && id - first_id < d_table.rows)
        uses.emplace_back(id - first_id, i);
    }
    std::ranges::sort(uses);
    constexpr int64_t kStrip = 128;
    context.ForEachTask(
        CeilDiv(d_table.cols, kStrip), [&](int64_t task, ThreadScratch&) {
          const Range cols = Block(d_table.cols, kStrip, task);
          std::array<float, kStrip> sums;
          HWY_DYNAMIC_DISPATCH(Scatter)
          (op.d_out.Cols(cols), uses, d_table.Cols(cols), sums.data());
        });
  };
  scatter(op.tokens, op.d_token_table, op.first_token, op.padding_token);
  scatter(op.positions, op.d_position_table, 0, -1);
}

}  // namespace lockstep::cpu
#endif
