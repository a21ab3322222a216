#include "worker/engine/linear/weight_assembler.h"

#include <utility>

namespace lockstep {
namespace {

// A vector stays whole, even if it has a part for each expert.
TensorStack StackOf(const Parameter& parameter, const Tensor& all) {
  return TensorStack::Of(all, parameter.is_vector() ? 1 : parameter.matrices());
}

}  // namespace

TensorStack WeightAssembler::Assemble(const Parameter& parameter,
                                      const Tensor& group_ends) {
  const TensorStack weight = PlaceOf(parameter);
  if (!parameter.is_vector()) {
    AdapterRows(parameter);
    if (!std::exchange(has_only_adapter_rows_, false)) return weight;
  }
  const Range own_rows{0, weight.first.rows - parameter.lora_cols};
  if (parameter.is_quantized()) {
    const TensorStack own = weight.Rows(own_rows);
    Dequantize(parameter, own.Cols({0, parameter.cols}), group_ends);
    if (parameter.lora_cols > 0)
      Copy({}, own.Cols({parameter.cols, own.first.cols}));
  }
  PlaceOverlays(parameter, weight, own_rows);
  return weight;
}

TensorStack WeightAssembler::AdapterRows(const Parameter& parameter) {
  const TensorStack weight = PlaceOf(parameter);
  const Range rows{weight.first.rows - parameter.lora_cols, weight.first.rows};
  if (&parameter == last_assembled_) return weight.Rows(rows);
  last_assembled_ = &parameter;
  has_only_adapter_rows_ = true;
  // The room last held a matrix of another shape.
  if (parameter.is_quantized() && parameter.lora_cols > 0)
    Copy({}, weight.Rows(rows));
  PlaceOverlays(parameter, weight, rows);
  return weight.Rows(rows);
}

void WeightAssembler::EnterBlock(int block, int next) {
  stored_.EnterBlock(block, next);
  Forget();
}

TensorStack WeightAssembler::PlaceOf(const Parameter& parameter) {
  return StackOf(parameter,
                 parameter.is_quantized()
                     ? UnpackedViewOf(parameter, room_.data, room_.dtype)
                     : stored_.Stored(parameter));
}

void WeightAssembler::Copy(const TensorStack& from, const TensorStack& to) {
  if (to.count > 1) return stream_.Run(CopyStack{from, to});
  if (!from.present()) return stream_.Run(Zero{to.first});
  stream_.Run(Convert{from.first, to.first});
}

void WeightAssembler::PlaceOverlays(const Parameter& parameter,
                                    const TensorStack& weight, Range rows) {
  for (const Overlay& overlay : parameter.overlays) {
    if (Intersection(overlay.rows, rows).size() == 0) continue;
    Copy(StackOf(*overlay.parameter, stored_.Stored(*overlay.parameter)),
         weight.Rows(overlay.rows).Cols(overlay.cols));
  }
}

void WeightAssembler::Dequantize(const Parameter& parameter,
                                 const TensorStack& out,
                                 const Tensor& group_ends) {
  const Tensor bytes = stored_.Stored(parameter);
  const bool is_nf4 = parameter.storage == Storage::kNf4;
  const DType scale_type = is_nf4 ? DType::kF32 : DType::kU8;
  const auto view = [&](Range part, DType dtype, int64_t rows) {
    return Tensor::Dense(bytes.At(0, part.begin), dtype, rows,
                         part.size() / SizeOf(dtype) / rows);
  };
  const int64_t cols = parameter.cols;
  for (const auto& [elements, packed, scales] : QuantizedPartsOf(parameter)) {
    if (parameter.experts > 0) {
      stream_.Run(
          DequantizeStack{.format = is_nf4 ? DequantizeStack::Format::kNf4
                                           : DequantizeStack::Format::kMxfp4,
                          .ends = group_ends,
                          .packed = view(packed, DType::kU8, parameter.rows),
                          .scales = view(scales, scale_type, parameter.rows),
                          .out = out});
    } else {
      stream_.Run(DequantizeNf4{
          view(packed, DType::kU8, 1), view(scales, scale_type, 1),
          out.first.Rows({elements.begin / cols, elements.end / cols})});
    }
  }
}

}  // namespace lockstep
