#include "worker/engine/linear/linear.h"

#include "base/checksum.h"
#include "kernels/unfused.h"

namespace lockstep {
namespace {

Tensor LoraColumns(const Tensor& t, const Parameter& weight) {
  return t.Cols({t.cols, t.cols + weight.lora_cols});
}

Tensor WithLoraColumns(const Tensor& t, const Parameter& weight) {
  return t.Cols({0, t.cols + weight.lora_cols});
}

// The rows of W itself, or of one expert's.
Range OwnRowsOf(const Parameter& weight) {
  return {0, weight.padded_rows / weight.matrices()};
}

bool TrainsInWhole(const Parameter* parameter) {
  return parameter != nullptr && parameter->storage == Storage::kTrainable;
}

// The rectangles of it that train, in the order of their layout.
std::vector<Overlay> TrainedPartsOf(const Parameter* parameter) {
  if (parameter == nullptr) return {};
  if (!TrainsInWhole(parameter)) return parameter->overlays;
  return {{parameter, OwnRowsOf(*parameter), {0, parameter->cols}}};
}

// A vector, as a row for each expert.
Tensor ByExpert(const Tensor& vector, int64_t experts) {
  return Tensor::Dense(vector.data, vector.dtype, experts,
                       vector.cols / experts);
}

TensorStack AssembledWeight(const LinearLayer& layer, LayerContext& context) {
  return context.weights().Assemble(*layer.weight, context[layer.group_ends]);
}

TensorStack AdapterA(const LinearLayer& layer, LayerContext& context) {
  const Parameter& weight = *layer.weight;
  return context.weights().AdapterRows(weight).Cols({0, weight.cols});
}

TensorStack AdapterB(const LinearLayer& layer, LayerContext& context) {
  const Parameter& weight = *layer.weight;
  return AssembledWeight(layer, context)
      .Rows(OwnRowsOf(weight))
      .Cols({weight.cols, weight.cols + weight.lora_cols});
}

bool Drops(const LinearLayer& layer, const LayerContext& context) {
  return layer.dropout > 0 && context.batch().dropout_keys.present();
}

// Of u and du.
float AdapterScale(const LinearLayer& layer, const LayerContext& context) {
  return layer.weight->adapter_scale /
         (Drops(layer, context) ? 1 - layer.dropout : 1);
}

// The overlays start with A, and then the first module's B.
DropoutMasks MasksOf(const LinearLayer& layer, const LayerContext& context) {
  const Parameter& weight = *layer.weight;
  const Tensor tokens = context[layer.group_tokens];
  const int64_t rank = weight.overlays[1].cols.size();
  return {.keys = context.batch().dropout_keys,
          .tokens = Tensor::Dense(tokens.data, tokens.dtype, 1, tokens.size()),
          .ends = context[layer.group_ends],
          .layer_seed = Checksum().Add(weight.name).Value(),
          .modules = weight.overlays.front().rows.size() / rank,
          .rank = rank,
          .rate = layer.dropout};
}

// Runs `op` with `b`, which for experts has a matrix for each group.
void Multiply(const LinearLayer& layer, LayerContext& context, MatMul op,
              const TensorStack& b) {
  op.b = b.first;
  if (!layer.group_ends.present()) return context.stream().Run(op);
  context.stream().Run(GroupedMatMul{.ends = context[layer.group_ends],
                                     .a = op.a,
                                     .b = b,
                                     .transpose_b = op.transpose_b,
                                     .bias = ByExpert(op.bias, b.count),
                                     .out = op.out,
                                     .scale = op.scale,
                                     .epilogue = op.epilogue,
                                     .aux = op.aux,
                                     .activation = op.activation});
}

// x·Wᵀ or dy·W, and then the adapter's share.
void MultiplyInFp8(const LinearLayer& layer, LayerContext& context,
                   Fp8Operand operand, const MatMul& op) {
  const bool is_forward = operand == Fp8Operand::kInput;
  context.stream().Run(context.fp8().TimesWeight(layer, operand, op));
  if (layer.weight->lora_cols == 0) return;
  Multiply(layer, context,
           {.a = LoraColumns(op.a, *layer.weight),
            .transpose_b = is_forward,
            .out = op.out,
            .accumulate = true},
           is_forward ? AdapterB(layer, context) : AdapterA(layer, context));
}

// `op` has no epilogue.
void BackwardInputThroughDropout(const LinearLayer& layer,
                                 LayerContext& context, const MatMul& op) {
  const Parameter& weight = *layer.weight;
  if (context.fp8().AppliesTo(layer)) {
    context.stream().Run(
        context.fp8().TimesWeight(layer, Fp8Operand::kOutputGradient, op));
  } else {
    Multiply(layer, context, op,
             AssembledWeight(layer, context)
                 .Rows(OwnRowsOf(weight))
                 .Cols({0, weight.cols}));
  }
  const DropoutMasks masks = MasksOf(layer, context);
  const Range ranks{0, masks.ranks()};
  context.stream().Run(
      LoraInputGradient{.masks = masks,
                        .d_u = LoraColumns(op.a, weight).Cols(ranks),
                        .a = AdapterA(layer, context).Rows(ranks),
                        .d_x = op.out});
}

// Takes the gradient of an A whose input is dropped. Returns the other parts
// that train.
std::vector<Overlay> BackwardDroppedPart(const LinearLayer& layer,
                                         LayerContext& context, const Tensor& x,
                                         const Tensor& dy) {
  std::vector<Overlay> parts = TrainedPartsOf(layer.weight);
  if (!Drops(layer, context)) return parts;
  const Parameter& a = *parts.front().parameter;
  context.stream().Run(LoraWeightGradient{
      .masks = MasksOf(layer, context),
      .x = x,
      .d_u = dy.Cols(parts.front().rows),
      .d_a = TensorStack::Of(context.Gradient(&a), a.matrices()),
      .accumulate = !context.gradients().IsFirstWrite(a)});
  parts.erase(parts.begin());
  return parts;
}

void BackwardExpertWeights(const LinearLayer& layer, LayerContext& context,
                           const Tensor& x, const Tensor& dy) {
  const Tensor ends = context[layer.group_ends];
  for (const auto& [trained, rows, cols] :
       BackwardDroppedPart(layer, context, x, dy))
    context.stream().Run(GroupedWeightGradient{
        .ends = ends,
        .a = dy.Cols(rows),
        .b = x.Cols(cols),
        .out = TensorStack::Of(context.Gradient(trained), ends.cols),
        .accumulate = !context.gradients().IsFirstWrite(*trained)});
  if (TrainsInWhole(layer.bias))
    context.stream().Run(GroupedAddRows{
        ends, dy, ByExpert(context.Gradient(layer.bias), ends.cols)});
}

}  // namespace

void Forward(const LinearLayer& layer, LayerContext& context,
             const MatMul& op) {
  PrepareInput(layer, context, op.a);
  ForwardOutput(layer, context, op);
}

// The weights' gradient comes first, so that it travels beside the input's.
void Backward(const LinearLayer& layer, LayerContext& context, const Tensor& x,
              const MatMul& op) {
  PrepareGradient(layer, context, op.a);
  BackwardWeights(layer, context, x, op.a);
  FinishWeights(layer, context);
  BackwardInput(layer, context, op);
}

void PrepareInput(const LinearLayer& layer, LayerContext& context,
                  const Tensor& x) {
  if (context.fp8().AppliesTo(layer))
    context.fp8().Convert(layer, Fp8Operand::kInput, x);
  ProjectInput(layer, context, x);
}

void ProjectInput(const LinearLayer& layer, LayerContext& context,
                  const Tensor& x) {
  const Parameter& weight = *layer.weight;
  if (weight.lora_cols == 0) return;
  if (Drops(layer, context)) {
    const DropoutMasks masks = MasksOf(layer, context);
    return context.stream().Run(
        LoraProjection{.masks = masks,
                       .x = x,
                       .a = AdapterA(layer, context).Rows({0, masks.ranks()}),
                       .u = LoraColumns(x, weight),
                       .scale = AdapterScale(layer, context)});
  }
  Multiply(layer, context,
           {.a = x,
            .transpose_b = true,
            .out = LoraColumns(x, weight),
            .scale = weight.adapter_scale},
           AdapterA(layer, context));
}

void PrepareGradient(const LinearLayer& layer, LayerContext& context,
                     const Tensor& dy) {
  const Parameter& weight = *layer.weight;
  if (context.fp8().AppliesTo(layer))
    context.fp8().Convert(layer, Fp8Operand::kOutputGradient, dy);
  if (weight.lora_cols == 0) return;
  Multiply(layer, context,
           {.a = dy,
            .out = LoraColumns(dy, weight),
            .scale = AdapterScale(layer, context)},
           AdapterB(layer, context));
}

void ForwardOutput(const LinearLayer& layer, LayerContext& context, MatMul op) {
  op.bias = context.Weight(layer.bias);
  if (context.fp8().AppliesTo(layer))
    return MultiplyInFp8(layer, context, Fp8Operand::kInput, op);
  op.a = WithLoraColumns(op.a, *layer.weight);
  op.transpose_b = true;
  Multiply(layer, context, op,
           AssembledWeight(layer, context).Rows(OwnRowsOf(*layer.weight)));
}

void BackwardInput(const LinearLayer& layer, LayerContext& context, MatMul op) {
  if (Drops(layer, context)) {
    // An epilogue must wait for the adapter's share.
    return RunUnfused(op, [&]<typename Plain>(const Plain& plain) {
      if constexpr (std::is_same_v<Plain, MatMul>) {
        BackwardInputThroughDropout(layer, context, plain);
      } else {
        context.stream().Run(plain);
      }
    });
  }
  if (context.fp8().AppliesTo(layer))
    return MultiplyInFp8(layer, context, Fp8Operand::kOutputGradient, op);
  op.a = WithLoraColumns(op.a, *layer.weight);
  Multiply(layer, context, op,
           AssembledWeight(layer, context).Cols({0, layer.weight->cols}));
}

void BackwardWeights(const LinearLayer& layer, LayerContext& context,
                     const Tensor& x, const Tensor& dy) {
  if (layer.group_ends.present())
    return BackwardExpertWeights(layer, context, x, dy);
  const bool in_fp8 =
      context.fp8().AppliesTo(layer) && TrainsInWhole(layer.weight);
  const bool sums_bias = context.work().fuses && !in_fp8 &&
                         TrainsInWhole(layer.weight) &&
                         TrainsInWhole(layer.bias);
  for (const auto& [trained, rows, cols] :
       BackwardDroppedPart(layer, context, x, dy)) {
    MatMul op{.a = dy.Cols(rows),
              .b = x.Cols(cols),
              .transpose_a = true,
              .out = context.Gradient(trained),
              .accumulate = !context.gradients().IsFirstWrite(*trained)};
    if (in_fp8) op = context.fp8().WeightGradient(layer, op);
    if (sums_bias) {
      op.epilogue = MatMul::Epilogue::kBiasGradient;
      op.aux = context.Gradient(layer.bias);
    }
    context.stream().Run(op);
  }
  if (sums_bias) return;
  for (const Overlay& part : TrainedPartsOf(layer.bias))
    context.stream().Run(
        AddRows{dy.Cols(part.cols), context.Gradient(part.parameter)});
}

void FinishWeights(const LinearLayer& layer, LayerContext& context) {
  if (!context.in_last_tile()) return;
  for (const Overlay& part : TrainedPartsOf(layer.weight)) {
    if (part.parameter->has_transient_gradient())
      context.gradients().Finished(*part.parameter);
  }
}

bool NeedsInputValues(const LinearLayer& layer, const LayerContext& context) {
  return context.fp8().AppliesTo(layer) ? !layer.weight->overlays.empty()
                                        : layer.weight->needs_gradient();
}

}  // namespace lockstep
