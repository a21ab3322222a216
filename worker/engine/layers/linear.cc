#include "worker/engine/layers/linear.h"

namespace lockstep {
namespace {

Tensor SpareColumns(const Tensor& t, const Parameter& weight) {
  return t.Cols({t.cols, t.cols + weight.margin});
}

Tensor WithSpareColumns(const Tensor& t, const Parameter& weight) {
  return t.Cols({0, t.cols + weight.margin});
}

// The rectangles of it that train, in the order of their layout.
std::vector<Overlay> TrainedPartsOf(const Parameter* parameter) {
  if (parameter == nullptr) return {};
  if (parameter->storage != Storage::kTrainable) return parameter->overlays;
  return {{parameter, {0, parameter->padded_rows}, {0, parameter->cols}}};
}

}  // namespace

void Forward(const LinearLayer& layer, Pass& pass, const Tensor& x,
             const Tensor& y) {
  const Parameter& weight = *layer.weight;
  ProjectInput(layer, pass, x);
  pass.stream().Run(
      MatMul{.a = WithSpareColumns(x, weight),
             .b = pass.Weight(&weight).Rows({0, weight.padded_rows}),
             .transpose_b = true,
             .bias = pass.Weight(layer.bias),
             .out = y});
}

// The weights' gradient comes first, so that it travels beside the input's.
void Backward(const LinearLayer& layer, Pass& pass, const Tensor& x,
              const Tensor& dy, const Tensor& dx) {
  ProjectGradient(layer, pass, dy);
  BackwardWeights(layer, pass, x, dy);
  FinishWeights(layer, pass);
  BackwardInput(layer, pass, dy, dx);
}

void ProjectInput(const LinearLayer& layer, Pass& pass, const Tensor& x) {
  const Parameter& weight = *layer.weight;
  if (weight.margin == 0) return;
  const Tensor whole = pass.Weight(&weight);
  pass.stream().Run(
      MatMul{.a = x,
             .b = whole.Rows({weight.rows, whole.rows}).Cols({0, weight.cols}),
             .transpose_b = true,
             .out = SpareColumns(x, weight),
             .scale = weight.adapter_scale});
}

void ProjectGradient(const LinearLayer& layer, Pass& pass, const Tensor& dy) {
  const Parameter& weight = *layer.weight;
  if (weight.margin == 0) return;
  const Tensor whole = pass.Weight(&weight);
  pass.stream().Run(
      MatMul{.a = dy,
             .b = whole.Rows({0, weight.rows}).Cols({weight.cols, whole.cols}),
             .out = SpareColumns(dy, weight),
             .scale = weight.adapter_scale});
}

void BackwardInput(const LinearLayer& layer, Pass& pass, const Tensor& dy,
                   const Tensor& dx) {
  const Parameter& weight = *layer.weight;
  pass.stream().Run(MatMul{.a = WithSpareColumns(dy, weight),
                           .b = pass.Weight(&weight).Cols({0, weight.cols}),
                           .out = dx});
}

void BackwardWeights(const LinearLayer& layer, Pass& pass, const Tensor& x,
                     const Tensor& dy) {
  for (const auto& [trained, rows, cols] : TrainedPartsOf(layer.weight)) {
    pass.stream().Run(
        MatMul{.a = dy.Cols(rows),
               .b = x.Cols(cols),
               .transpose_a = true,
               .out = pass.Gradient(trained),
               .accumulate = !pass.gradients().IsFirstWrite(*trained)});
  }
  for (const Overlay& part : TrainedPartsOf(layer.bias))
    pass.stream().Run(
        AddRows{dy.Cols(part.cols), pass.Gradient(part.parameter)});
}

void FinishWeights(const LinearLayer& layer, Pass& pass) {
  for (const Overlay& part : TrainedPartsOf(layer.weight)) {
    if (part.parameter->has_transient_gradient())
      pass.gradients().Finished(*part.parameter);
  }
}

}  // namespace lockstep
