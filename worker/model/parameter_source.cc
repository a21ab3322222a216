#include "worker/model/parameter_source.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/checksum.h"
#include "base/random.h"

namespace lockstep {
namespace {

double DeviationOf(const Parameter& parameter, const v1::ModelShape& shape) {
  // GPT-2 shrinks the layers that add to the residual stream.
  const bool shrunk =
      shape.family() == "gpt2" && parameter.name.ends_with("_out.weight");
  return shape.initializer_range() /
         (shrunk ? std::sqrt(2.0 * shape.layers()) : 1);
}

}  // namespace

ParameterSource RandomParameters(const v1::ModelShape& shape, uint64_t seed) {
  return [shape, seed](const Parameter& parameter, Range elements, float* out) {
    if (!parameter.is_matrix) {
      std::fill_n(out, elements.size(),
                  parameter.name.ends_with(".bias") ? 0.0F : 1.0F);
      return absl::OkStatus();
    }
    const uint64_t parameter_seed =
        DeriveSeed(seed, Checksum().Add(parameter.name).Value());
    const bool has_padding_row =
        parameter.name == "tokens.weight" && shape.has_padding_token();
    const double deviation = DeviationOf(parameter, shape);
    for (int64_t row = elements.begin / parameter.cols;
         row * parameter.cols < elements.end; ++row) {
      const bool zero = has_padding_row && row == shape.padding_token();
      Random random(DeriveSeed(parameter_seed, row));
      for (int64_t i = row * parameter.cols;
           i < std::min(elements.end, (row + 1) * parameter.cols); ++i) {
        const double value = zero ? 0 : random.Normal() * deviation;
        if (i >= elements.begin)
          out[i - elements.begin] = static_cast<float>(value);
      }
    }
    return absl::OkStatus();
  };
}

absl::Status UploadParameters(const ParameterSource& source,
                              const ParameterLayout& layout, Range extent,
                              const Tensor& flat, Stream& stream) {
  constexpr int64_t kPieceElements = 1 << 20;
  std::vector<float> values(std::min(kPieceElements, extent.size()));
  std::vector<std::byte> converted(values.size() * SizeOf(flat.dtype));
  for (const Parameter& parameter : layout.parameters()) {
    const int64_t origin = parameter.extent.begin;
    const Range wanted =
        Intersection({origin, origin + parameter.size()}, extent);
    for (int64_t first = wanted.begin; first < wanted.end;
         first += kPieceElements) {
      const Range piece{first, std::min(first + kPieceElements, wanted.end)};
      RETURN_IF_ERROR(source(parameter, piece.Shifted(-origin), values.data()));
      ConvertElements(values.data(), DType::kF32, converted.data(), flat.dtype,
                      piece.size());
      const Tensor target = flat.Cols(piece.Shifted(-extent.begin));
      stream.Copy(converted.data(), target.data, target.bytes());
      RETURN_IF_ERROR(stream.Synchronize());
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
