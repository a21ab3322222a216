#include "worker/storage/hugging_face/merged_parameters.h"

#include <cmath>
#include <span>
#include <vector>

#include "base/checksum.h"
#include "base/half.h"
#include "base/mxfp4.h"
#include "base/nf4.h"
#include "kernels/stochastic_rounding.h"

namespace lockstep {
namespace {

// out += s · B·A, for `rows` of one of the parameter's matrices, which are
// among those of the B in `overlay`.
absl::Status AddAdapter(const ParameterSource& trained, const Parameter& frozen,
                        const Overlay& overlay, int64_t matrix, Range rows,
                        float* out) {
  const int64_t cols = frozen.cols;
  const int64_t rank = overlay.cols.size();
  const Parameter& all_a = *frozen.overlays.front().parameter;
  const Range own_rows =
      rows.Shifted(matrix * overlay.rows.size() - overlay.rows.begin);
  const Range ranks = overlay.cols.Shifted(matrix * all_a.outputs() - cols);
  std::vector<float> a(rank * cols);
  std::vector<float> b(rows.size() * rank);
  RETURN_IF_ERROR(
      trained(all_a, {ranks.begin * cols, ranks.end * cols}, a.data()));
  RETURN_IF_ERROR(trained(*overlay.parameter,
                          {own_rows.begin * rank, own_rows.end * rank},
                          b.data()));
  // Summed apart from the weight, which is much larger than any one term.
  std::vector<float> sums(cols);
  for (int64_t row = 0; row < rows.size(); ++row) {
    std::ranges::fill(sums, 0);
    for (int64_t k = 0; k < rank; ++k) {
      const float factor = b[row * rank + k];
      for (int64_t col = 0; col < cols; ++col)
        sums[col] += factor * a[k * cols + col];
    }
    for (int64_t col = 0; col < cols; ++col)
      out[row * cols + col] += frozen.adapter_scale * sums[col];
  }
  return absl::OkStatus();
}

void RoundToNearestIn(DType dtype, std::span<float> values) {
  if (dtype == DType::kF32) return;
  std::vector<std::byte> narrow(values.size() * SizeOf(dtype));
  ConvertElements(values.data(), DType::kF32, narrow.data(), dtype,
                  std::ssize(values));
  ConvertElements(narrow.data(), dtype, values.data(), DType::kF32,
                  std::ssize(values));
}

// As RoundStochastically, whose bit trick does not reach FP16's subnormals.
float RoundStochasticallyToF16(float value, uint32_t noise) {
  const uint16_t bits = FloatToF16(value);
  const float nearest = F16ToFloat(bits);
  const float other =
      F16ToFloat(std::abs(value) < std::abs(nearest) ? bits - 1 : bits + 1);
  const float chance = (value - nearest) / (other - nearest);
  return static_cast<float>(noise) * 0x1p-16F < chance ? other : nearest;
}

void RoundStochasticallyIn(DType dtype, const Parameter& parameter,
                           int64_t first_element, std::span<float> values) {
  if (dtype == DType::kF32) return;
  const RoundingNoise noise(Checksum().Add("merging " + parameter.name).Value(),
                            /*update=*/0);
  int64_t element = first_element;
  for (float& value : values) {
    const uint32_t drawn = noise.For(element++).weight;
    value = dtype == DType::kF16 ? RoundStochasticallyToF16(value, drawn)
                                 : std::bit_cast<float>(RoundStochastically(
                                       std::bit_cast<uint32_t>(value), drawn));
  }
}

void RoundToMxfp4(std::span<float> values) {
  std::vector<uint8_t> packed(values.size() / 2);
  std::vector<uint8_t> scales(values.size() / kMxfp4Block);
  QuantizeMxfp4(values, packed.data(), scales.data());
  DequantizeMxfp4(packed.data(), scales.data(), values);
}

// `values` are the frozen ones of `elements`, which count from the start of one
// of the parameter's matrices.
absl::Status ApplyOverlays(const ParameterSource& trained,
                           const Parameter& parameter, int64_t matrix,
                           Range elements, DType dtype,
                           std::span<float> values) {
  const Range rows{elements.begin / parameter.cols,
                   elements.end / parameter.cols};
  for (const Overlay& overlay : parameter.overlays) {
    const Parameter& part = *overlay.parameter;
    if (part.slice_of != nullptr) {
      const int64_t size = part.size() / part.matrices();
      const Range shared =
          Intersection(elements, Range{0, size}.Shifted(part.slice_begin));
      if (shared.size() > 0)
        RETURN_IF_ERROR(
            trained(part, shared.Shifted(matrix * size - part.slice_begin),
                    &values[shared.begin - elements.begin]));
    } else if (Intersection(rows, overlay.rows) == rows) {
      // The adapter was trained against the rounded matrix.
      RoundToNearestIn(dtype, values);
      RETURN_IF_ERROR(
          AddAdapter(trained, parameter, overlay, matrix, rows, values.data()));
      RoundStochasticallyIn(
          dtype, parameter,
          matrix * parameter.outputs() * parameter.cols + elements.begin,
          values);
    }
  }
  return absl::OkStatus();
}

}  // namespace

ParameterSource MergedParameters(ParameterSource start, ParameterSource trained,
                                 DType dtype) {
  return [start = std::move(start), trained = std::move(trained), dtype](
             const Parameter& parameter, Range elements, float* out) {
    if (parameter.storage == Storage::kTrainable)
      return trained(parameter, elements, out);
    RETURN_IF_ERROR(start(parameter, elements, out));
    const std::span<float> values(out, elements.size());
    if (parameter.storage == Storage::kNf4) RoundToNf4(values);
    // This changes only random weights.
    if (parameter.storage == Storage::kMxfp4) RoundToMxfp4(values);
    const int64_t size = parameter.size() / parameter.matrices();
    const int64_t matrix = elements.begin / size;
    return ApplyOverlays(trained, parameter, matrix,
                         elements.Shifted(-matrix * size), dtype, values);
  };
}

}  // namespace lockstep
