// Copies and expands the experts' matrices.
#include <array>
#include <bit>
#include <cstring>

#include "base/mxfp4.h"
#include "base/nf4.h"
#include "kernels/cpu/cpu_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/expert_stacks.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace {

// The two unscaled values of each byte.
using PairTable = std::array<std::array<float, 2>, 256>;

constexpr PairTable PairsOf(const std::array<float, 16>& values,
                            int first_shift) {
  PairTable pairs{};
  for (int byte = 0; byte < 256; ++byte) {
    pairs[byte] = {values[byte >> first_shift & 15],
                   values[byte >> (4 - first_shift) & 15]};
  }
  return pairs;
}

constexpr PairTable kNf4Pairs = PairsOf(kNf4Values, 4);
constexpr PairTable kMxfp4Pairs = PairsOf(kMxfp4Values, 0);

}  // namespace

// `row` is in the packed matrix, and `to` is its place.
void ExpandStackRow(const DequantizeStack& op, int64_t row, const Tensor& to) {
  constexpr int64_t kChunk = 1024;
  const bool is_nf4 = op.format == DequantizeStack::Format::kNf4;
  const PairTable& pairs = is_nf4 ? kNf4Pairs : kMxfp4Pairs;
  const int64_t block = is_nf4 ? kNf4Block : kMxfp4Block;
  const uint8_t* bytes = op.packed.As<uint8_t>(row);
  const std::byte* scales = op.scales.At(row);
  std::array<float, kChunk> values;
  const Row unscaled(values.data());
  for (int64_t first = 0, index = 0; first < to.cols; first += kChunk) {
    const int64_t size = std::min(kChunk, to.cols - first);
    for (int64_t i = 0; i < size; i += 2)
      std::memcpy(&values[i], &pairs[*bytes++], sizeof(pairs[0]));
    const Row out(to, 0, first);
    for (int64_t start = 0; start < size; start += block, ++index) {
      // MXFP4's scale is an FP32 exponent.
      const Floats scale =
          Splat(is_nf4 ? reinterpret_cast<const float*>(scales)[index]
                       : std::bit_cast<float>(
                             std::to_integer<uint32_t>(scales[index]) << 23));
      for (Lanes at{start, kLanes}; at.first < start + block;
           at.first += kLanes)
        out.Store(at, hn::Mul(unscaled.Load(at), scale));
    }
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(ExpandStackRow);

namespace {

// Calls function(matrix, row) for each row of each matrix.
template <typename Function>
void ForEachStackRow(const TensorStack& stack, Context& context,
                     const Function& function) {
  const int64_t height = stack.first.rows;
  context.ForEachRange(stack.count * height, stack.first.cols, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row)
      function(row / height, row % height);
  });
}

}  // namespace

void Run(const CopyStack& op, Context& context) {
  const size_t bytes = op.out.first.cols * SizeOf(op.out.first.dtype);
  ForEachStackRow(op.out, context, [&](int64_t matrix, int64_t row) {
    if (op.in.present()) {
      std::memcpy(op.out[matrix].At(row), op.in[matrix].At(row), bytes);
    } else {
      std::memset(op.out[matrix].At(row), 0, bytes);
    }
  });
}

void Run(const DequantizeStack& op, Context& context) {
  ForEachStackRow(op.out, context, [&](int64_t expert, int64_t row) {
    if (RowsOfGroup(op.ends, expert).size() == 0) return;
    const Tensor out = op.out[expert];
    HWY_DYNAMIC_DISPATCH(ExpandStackRow)
    (op, expert * out.rows + row, out.Rows({row, row + 1}));
  });
}

}  // namespace lockstep::cpu
#endif
