#include "worker/engine/layers/pass.h"

namespace lockstep {

void Pass::UseFp8(Fp8Scaling* scalings) {
  fp8_scalings_ = scalings;
  has_fp8_weight_.assign(arena_.plan().fp8_weights.size(), false);
}

void Pass::Begin(const MicroBatch& batch) {
  batch_ = batch;
  last_assembled_ = nullptr;
}

void Pass::EnterBlock(int block, int next) {
  weights_.EnterBlock(block, next);
  last_assembled_ = nullptr;
}

Tensor Pass::Weight(const Parameter* parameter) {
  if (parameter == nullptr) return {};
  const bool quantized = parameter->storage == Storage::kNf4;
  const Tensor stored = weights_.Stored(*parameter);
  const Tensor weight = quantized ? DequantizedView(*parameter) : stored;
  if (parameter == last_assembled_) return weight;
  if (!parameter->is_vector()) last_assembled_ = parameter;
  if (quantized) Dequantize(*parameter, stored);
  for (const Overlay& overlay : parameter->overlays)
    stream_.Run(Convert{weights_.Stored(*overlay.parameter),
                        weight.Rows(overlay.rows).Cols(overlay.cols)});
  return weight;
}

Tensor Pass::Gradient(const Parameter* parameter) {
  return parameter != nullptr && parameter->storage == Storage::kTrainable
             ? gradients_->Gradient(*parameter)
             : Tensor();
}

Tensor Pass::Fp8Weight(const LinearLayer& layer, bool transposed) {
  constexpr DType kFormat = Fp8FormatOf(Fp8Operand::kWeight);
  const Parameter& weight = *layer.weight;
  const Tensor room = arena_[arena_.plan().fp8_weights[layer.index]];
  const Tensor as_is =
      Tensor::Dense(room.At(0), kFormat, weight.rows, weight.cols);
  const Tensor turned =
      Tensor::Dense(room.At(1), kFormat, weight.cols, weight.rows);
  if (!has_fp8_weight_[layer.index]) {
    const bool kept = arena_.plan().keeps_fp8_weights;
    has_fp8_weight_[layer.index] = kept;
    stream_.Run(QuantizeFp8{
        .in = Weight(&weight).Rows({0, weight.rows}).Cols({0, weight.cols}),
        .out = kept || !transposed ? as_is : Tensor(),
        .transposed = kept || transposed ? turned : Tensor(),
        .scaling = ScalingOf(layer, Fp8Operand::kWeight)});
  }
  return transposed ? turned : as_is;
}

Tensor Pass::DequantizedView(const Parameter& parameter) const {
  return {arena_[arena_.plan().dequantized].data, work_.compute,
          parameter.rows + parameter.margin, parameter.cols + parameter.margin,
          StrideOf(parameter.cols, parameter.margin)};
}

void Pass::Dequantize(const Parameter& parameter, const Tensor& bytes) {
  const Tensor whole = DequantizedView(parameter);
  const int64_t cols = parameter.cols;
  for (const auto& [elements, codes, scales] : Nf4PartsOf(parameter)) {
    stream_.Run(DequantizeNf4{
        .codes = bytes.Cols(codes),
        .scales = Tensor::Dense(bytes.At(0, scales.begin), DType::kF32, 1,
                                scales.size() / SizeOf(DType::kF32)),
        .out = whole.Rows({elements.begin / cols, elements.end / cols})
                   .Cols({0, cols})});
  }
  if (parameter.margin == 0) return;
  // The buffer last held a matrix of another shape.
  stream_.Run(Zero{whole.Cols({cols, whole.cols})});
  stream_.Run(Zero{whole.Rows({parameter.rows, whole.rows})});
}

}  // namespace lockstep
