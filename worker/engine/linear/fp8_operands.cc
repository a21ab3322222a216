#include "worker/engine/linear/fp8_operands.h"

#include "kernels/unfused.h"

namespace lockstep {

void Fp8Operands::Use(Fp8Scaling* scalings) {
  scalings_ = scalings;
  has_weight_.assign(arena_.plan().fp8_weights.size(), false);
}

void Fp8Operands::Begin(int64_t tokens) {
  tokens_ = tokens;
  written_by_producer_.clear();
}

Fp8Output Fp8Operands::PlaceOf(const LinearLayer& layer,
                               Fp8Operand operand) const {
  const bool is_input = operand == Fp8Operand::kInput;
  const int64_t width = is_input ? layer.weight->cols : layer.weight->rows;
  const auto view = [&](BufferId room, int64_t rows, int64_t cols) {
    return Tensor::Dense(arena_[arena_.plan()[room]].data, Fp8FormatOf(operand),
                         rows, cols);
  };
  const BufferId own =
      is_input ? layer.fp8_input_room : layer.fp8_gradient_room;
  Fp8Output place{
      .out = view(own.present() ? own : model_.fp8_operand, tokens_, width),
      .scaling = ScalingOf(layer, operand)};
  if (layer.weight->storage == Storage::kTrainable)
    place.transposed =
        view(is_input ? layer.fp8_input : model_.fp8_transposed_gradient, width,
             tokens_);
  return place;
}

Fp8Output Fp8Operands::PlaceForProducer(const LinearLayer& layer,
                                        Fp8Operand operand) {
  written_by_producer_.insert(ScalingOf(layer, operand));
  return PlaceOf(layer, operand);
}

void Fp8Operands::Convert(const LinearLayer& layer, Fp8Operand operand,
                          const Tensor& values) {
  if (written_by_producer_.erase(ScalingOf(layer, operand)) == 0)
    stream_.Run(QuantizeInto(PlaceOf(layer, operand), {.in = values}));
}

MatMul Fp8Operands::TimesWeight(const LinearLayer& layer, Fp8Operand operand,
                                MatMul op) {
  const bool is_forward = operand == Fp8Operand::kInput;
  op.a = PlaceOf(layer, operand).out;
  op.b = Weight(layer, /*transposed=*/!is_forward);
  op.transpose_b = true;
  op.a_scaling = ScalingOf(layer, operand);
  op.b_scaling = ScalingOf(layer, Fp8Operand::kWeight);
  // As Transformer Engine has it: gradients need the exact sums.
  op.fast_accumulation = is_forward;
  return op;
}

MatMul Fp8Operands::WeightGradient(const LinearLayer& layer, MatMul op) const {
  const Fp8Output dy = PlaceOf(layer, Fp8Operand::kOutputGradient);
  const Fp8Output x = PlaceOf(layer, Fp8Operand::kInput);
  op.a = dy.transposed;
  op.b = x.transposed;
  op.transpose_a = false;
  op.transpose_b = true;
  op.a_scaling = dy.scaling;
  op.b_scaling = x.scaling;
  return op;
}

Tensor Fp8Operands::Weight(const LinearLayer& layer, bool transposed) {
  constexpr DType kFormat = Fp8FormatOf(Fp8Operand::kWeight);
  const Parameter& weight = *layer.weight;
  const Tensor room = arena_[arena_.plan().fp8_weights[layer.fp8_index]];
  const Tensor as_is =
      Tensor::Dense(room.At(0), kFormat, weight.rows, weight.cols);
  const Tensor turned =
      Tensor::Dense(room.At(1), kFormat, weight.cols, weight.rows);
  if (!has_weight_[layer.fp8_index]) {
    const bool kept = arena_.plan().keeps_fp8_weights;
    has_weight_[layer.fp8_index] = kept;
    stream_.Run(
        QuantizeFp8{.in = weights_.Assemble(weight)
                              .first.Rows({0, weight.rows})
                              .Cols({0, weight.cols}),
                    .out = kept || !transposed ? as_is : Tensor(),
                    .transposed = kept || transposed ? turned : Tensor(),
                    .scaling = ScalingOf(layer, Fp8Operand::kWeight)});
  }
  return transposed ? turned : as_is;
}

}  // namespace lockstep
