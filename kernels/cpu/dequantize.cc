#include <array>

#include "base/nf4.h"
#include "kernels/cpu/cpu_ops.h"

namespace lockstep::cpu {
namespace {

// A block has only 16 values, so they are rounded once and then looked up.
template <typename Element>
void ExpandRow(const DequantizeNf4& op, int64_t row) {
  const Range elements = Range{0, op.out.cols}.Shifted(row * op.out.cols);
  const auto* packed = op.packed.As<uint8_t>();
  auto* out = op.out.As<Element>(row);
  for (int64_t block = elements.begin / kNf4Block;
       block * kNf4Block < elements.end; ++block) {
    std::array<float, kNf4Values.size()> scaled = kNf4Values;
    for (float& value : scaled) value *= op.scales.As<float>()[block];
    std::array<Element, kNf4Values.size()> table;
    ConvertOnThisThread(
        Tensor::Dense(scaled.data(), DType::kF32, 1, scaled.size()), {},
        Tensor::Dense(table.data(), op.out.dtype, 1, table.size()));
    const Range part =
        Intersection(elements, Block(op.out.size(), kNf4Block, block));
    for (int64_t i = part.begin; i < part.end; ++i)
      *out++ = table[Nf4Code(packed, i)];
  }
}

}  // namespace

void Run(const DequantizeNf4& op, Context& context) {
  const auto expand =
      op.out.dtype == DType::kF32 ? ExpandRow<float> : ExpandRow<uint16_t>;
  context.ForEachRange(op.out.rows, op.out.cols, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) expand(op, row);
  });
}

}  // namespace lockstep::cpu
