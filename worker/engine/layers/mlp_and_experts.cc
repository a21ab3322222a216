#include "worker/engine/layers/mlp_and_experts.h"

#include <cmath>

#include "worker/engine/layers/experts.h"
#include "worker/engine/layers/mlp.h"
#include "worker/engine/layers/norm.h"

namespace lockstep {
namespace {

void ScaleForRouter(const Tensor& rows, LayerContext& context) {
  context.stream().Run(
      Convert{.in = rows,
              .out = rows,
              .scale = 1 / std::sqrt(static_cast<float>(rows.cols))});
}

void NormInputs(const MlpAndExpertsLayer& layer, LayerContext& context) {
  const Tensor input = context[layer.input];
  const Tensor router_input = context[layer.experts.router_input];
  Forward(layer.before_mlp, context,
          {.x = input, .out = context[layer.mlp.input]});
  Forward(layer.before_experts, context,
          {.x = input, .out = context[layer.experts.input]});
  Forward(layer.before_router, context, {.x = input, .out = router_input});
  ScaleForRouter(router_input, context);
}

}  // namespace

void Forward(const MlpAndExpertsLayer& layer, LayerContext& context,
             const Tensor& out, const Tensor& addend) {
  const Tensor mlp_result = context[layer.mlp_result];
  const Tensor experts_result = context[layer.experts_result];
  const Tensor part = context[layer.part];
  NormInputs(layer, context);
  Forward(layer.mlp, context, mlp_result, /*addend=*/{});
  Forward(layer.after_mlp, context, {.x = mlp_result, .out = out});
  Forward(layer.experts, context, experts_result, /*addend=*/{});
  Forward(layer.after_experts, context, {.x = experts_result, .out = part});
  context.stream().Run(Convert{part, out, out});
  if (addend.present()) context.stream().Run(Convert{addend, out, out});
}

// The norms after them need both results, so they run to the end.
void RecomputeActivations(const MlpAndExpertsLayer& layer,
                          LayerContext& context) {
  NormInputs(layer, context);
  RecomputeActivations(layer.experts, context);
  if (context.work().recompute < Recompute::kMlp)
    return RecomputeActivations(layer.mlp, context);
  CombineOutputs(layer.experts, context, context[layer.experts_result],
                 /*addend=*/{});
  Forward(layer.mlp, context, context[layer.mlp_result], /*addend=*/{});
}

void Backward(const MlpAndExpertsLayer& layer, LayerContext& context,
              const Tensor& d_out, const Tensor& d_input) {
  const Tensor input = context[layer.input];
  const Tensor d_result = context[layer.part];
  const Tensor d_normed = context[layer.d_part_input];
  const Tensor d_router_input = context[layer.experts.d_router_input];
  Backward(
      layer.after_experts, context,
      {.x = context[layer.experts_result], .d_out = d_out, .d_x = d_result});
  Backward(layer.experts, context, d_result, d_normed);
  Backward(layer.before_experts, context,
           {.x = input, .d_out = d_normed, .d_x = d_input});
  ScaleForRouter(d_router_input, context);
  Backward(layer.before_router, context,
           {.x = input,
            .d_out = d_router_input,
            .d_x = d_input,
            .accumulate = true});
  Backward(layer.after_mlp, context,
           {.x = context[layer.mlp_result], .d_out = d_out, .d_x = d_result});
  Backward(layer.mlp, context, d_result, d_normed);
  Backward(layer.before_mlp, context,
           {.x = input, .d_out = d_normed, .d_x = d_input, .accumulate = true});
}

}  // namespace lockstep
