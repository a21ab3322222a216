// FP8 is no faster on a CPU. It is here so that its rounding can be trained
// with and tested on any machine.
#include "base/fp8.h"

#include <array>
#include <cmath>
#include <cstring>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/unfused.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kFp8Strip = 64;

// Up to kFp8Strip rows. Returns their largest magnitude.
template <uint8_t (*kRound)(float)>
float QuantizeStrip(const QuantizeFp8& op, Range rows, uint8_t* fp8_values) {
  const int64_t cols = op.in.cols;
  const float inverse = 1 / op.scaling->scale;
  // Magnitudes are ordered as their bits are.
  int16_t largest = 0;
  for (int64_t r = 0; r < rows.size(); ++r) {
    const auto* __restrict in = op.in.As<uint16_t>(rows.begin + r);
    uint8_t* __restrict row = fp8_values + r * cols;
    for (int64_t c = 0; c < cols; ++c) {
      const auto magnitude = static_cast<int16_t>(in[c] & 0x7FFF);
      largest = std::max(largest, magnitude > 0x7F80 ? int16_t{0} : magnitude);
    }
    for (int64_t c = 0; c < cols; ++c)
      row[c] = kRound(Bf16ToFloat(in[c]) * inverse);
    if (op.out.present()) std::memcpy(op.out.At(rows.begin + r), row, cols);
  }
  for (int64_t c = 0; op.transposed.present() && c < cols; ++c) {
    uint8_t* column = op.transposed.As<uint8_t>(c) + rows.begin;
    for (int64_t r = 0; r < rows.size(); ++r)
      column[r] = fp8_values[r * cols + c];
  }
  return Bf16ToFloat(largest);
}

Tensor Widened(const Tensor& fp8_values, float scale, uint16_t* memory,
               Context& context) {
  std::array<uint16_t, 256> values{};
  for (size_t i = 0; i < values.size(); ++i) {
    const auto code = static_cast<uint8_t>(i);
    values[i] = FloatToBf16(
        static_cast<float>(LoadElement(&code, fp8_values.dtype, 0)) * scale);
  }
  context.ForEachRange(fp8_values.rows, fp8_values.cols, [&](Range rows) {
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const auto* row = fp8_values.As<uint8_t>(r);
      std::transform(row, row + fp8_values.cols, memory + r * fp8_values.cols,
                     [&](uint8_t code) { return values[code]; });
    }
  });
  return Tensor::Dense(memory, DType::kBF16, fp8_values.rows, fp8_values.cols);
}

}  // namespace

void Run(const QuantizeFp8& op, Context& context) {
  if (op.source != QuantizeFp8::Source::kAsIs) {
    auto* values = context.shared().Get<uint16_t>(op.in.rows * op.cols());
    return RunUnfused(
        op, Tensor::Dense(values, DType::kBF16, op.in.rows, op.cols()),
        [&](const auto& plain) { Run(plain, context); });
  }
  const auto quantize = op.format() == DType::kE4M3
                            ? QuantizeStrip<FloatToE4m3>
                            : QuantizeStrip<FloatToE5m2>;
  std::vector<float> largest(CeilDiv(op.in.rows, kFp8Strip));
  context.ForEachTask(std::ssize(largest), [&](int64_t task,
                                               ThreadScratch& scratch) {
    largest[task] = quantize(op, Block(op.in.rows, kFp8Strip, task),
                             scratch.op.Get<uint8_t>(kFp8Strip * op.in.cols));
  });
  op.scaling->seen = std::max(op.scaling->seen, std::ranges::max(largest));
}

void Run(const UpdateFp8Scalings& op, Context& /*context*/) {
  const bool skipped = op.state != nullptr && op.state->skipped != 0;
  for (int64_t i = 0; i < op.count(); ++i) {
    float largest = 0;
    for (int64_t rank = 0; rank < op.all.rows && !skipped; ++rank)
      largest = std::max(largest, op.all.As<Fp8Scaling>(rank)[i].seen);
    Fp8Scaling& own = op.all.As<Fp8Scaling>(op.rank)[i];
    own = own.Next(largest, skipped ? 1 : op.decay);
  }
}

MatMul WidenFp8(const MatMul& op, Context& context) {
  auto* memory = context.shared().Get<uint16_t>(op.a.size() + op.b.size());
  MatMul wide = op;
  wide.a = Widened(op.a, op.a_scaling->scale, memory, context);
  wide.b = Widened(op.b, op.b_scaling->scale, memory + op.a.size(), context);
  wide.a_scaling = wide.b_scaling = nullptr;
  return wide;
}

}  // namespace lockstep::cpu
