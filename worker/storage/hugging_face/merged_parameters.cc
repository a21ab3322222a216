#include "worker/storage/hugging_face/merged_parameters.h"

#include <vector>

#include "base/nf4.h"

namespace lockstep {
namespace {

// out += s · B·A, for `rows`, which are among those of the B in `overlay`.
absl::Status AddAdapter(const ParameterSource& trained, const Parameter& frozen,
                        const Overlay& overlay, Range rows, float* out) {
  const int64_t cols = frozen.cols;
  const int64_t rank = overlay.cols.size();
  const Range own_rows = rows.Shifted(-overlay.rows.begin);
  const Range ranks = overlay.cols.Shifted(-cols);
  std::vector<float> a(rank * cols);
  std::vector<float> b(rows.size() * rank);
  RETURN_IF_ERROR(trained(*frozen.overlays.front().parameter,
                          {ranks.begin * cols, ranks.end * cols}, a.data()));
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

}  // namespace

ParameterSource MergedParameters(ParameterSource start,
                                 ParameterSource trained) {
  return [start = std::move(start), trained = std::move(trained)](
             const Parameter& parameter, Range elements, float* out) {
    if (parameter.storage == Storage::kTrainable)
      return trained(parameter, elements, out);
    RETURN_IF_ERROR(start(parameter, elements, out));
    if (parameter.storage == Storage::kNf4)
      RoundToNf4({out, static_cast<size_t>(elements.size())});
    const Range rows{elements.begin / parameter.cols,
                     elements.end / parameter.cols};
    for (const Overlay& overlay : parameter.overlays) {
      const Parameter& part = *overlay.parameter;
      if (part.slice_of != nullptr) {
        const Range shared = Intersection(
            elements, Range{0, part.size()}.Shifted(part.slice_begin));
        if (shared.size() > 0)
          RETURN_IF_ERROR(trained(part, shared.Shifted(-part.slice_begin),
                                  out + (shared.begin - elements.begin)));
      } else if (Intersection(rows, overlay.rows) == rows) {
        RETURN_IF_ERROR(AddAdapter(trained, parameter, overlay, rows, out));
      }
    }
    return absl::OkStatus();
  };
}

}  // namespace lockstep
