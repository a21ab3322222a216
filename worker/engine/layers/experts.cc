#include "worker/engine/layers/experts.h"

#include "worker/engine/layers/balance_loss.h"
#include "worker/engine/layers/mlp.h"
#include "worker/engine/layers/shared_expert.h"
#include "worker/engine/linear/linear.h"

namespace lockstep {
namespace {

RouteTokens RoutingOf(const ExpertsLayer& layer, const LayerContext& context) {
  return {.logits = context[layer.probabilities],
          .normalize = layer.spec.normalizes_weights,
          .probabilities = context[layer.probabilities],
          .picks = context[layer.picks],
          .weights = context[layer.weights]};
}

ScalePicks ScalingOfPicks(const ExpertsLayer& layer, LayerContext& context) {
  return {.picks = context[layer.picks],
          .weights = context[layer.weights],
          .scales = context.Weight(layer.expert_scales),
          .out = context[layer.scaled_weights]};
}

Tensor TokenOfEachRow(const ExpertsLayer& layer, const LayerContext& context) {
  const Tensor tokens = context[layer.tokens];
  return Tensor::Dense(tokens.data, tokens.dtype, 1, tokens.size());
}

// The logits stay in FP32, since rounding them would make ties.
void Route(const ExpertsLayer& layer, LayerContext& context) {
  RouteTokens routing = RoutingOf(layer, context);
  LinearLayer without_bias = layer.router;
  without_bias.bias = nullptr;
  Forward(without_bias, context,
          {.a = context[layer.router_input], .out = routing.logits});
  routing.bias = context.Weight(layer.router.bias);
  context.stream().Run(routing);
  if (layer.expert_scales != nullptr)
    context.stream().Run(ScalingOfPicks(layer, context));
  context.stream().Run(SortPicks{.picks = routing.picks,
                                 .ends = context[layer.experts.in.group_ends],
                                 .rows = context[layer.rows],
                                 .tokens = TokenOfEachRow(layer, context)});
  AddToTally(routing, layer.index, context);
}

void GatherTokens(const ExpertsLayer& layer, LayerContext& context) {
  context.stream().Run(GatherRows{context[layer.input],
                                  TokenOfEachRow(layer, context),
                                  context[layer.experts.input]});
}

void RunExperts(const ExpertsLayer& layer, LayerContext& context) {
  GatherTokens(layer, context);
  Forward(layer.experts, context, context[layer.outputs], /*addend=*/{});
}

void BackwardRouter(const ExpertsLayer& layer, LayerContext& context,
                    const Tensor& d_input) {
  if (layer.expert_scales != nullptr)
    context.stream().Run(ScalePicksBackward{
        ScalingOfPicks(layer, context), context[layer.d_weights],
        context.Gradient(layer.expert_scales)});
  context.stream().Run(
      RouteTokensBackward{.forward = RoutingOf(layer, context),
                          .d_weights = context[layer.d_weights],
                          .d_probabilities = BalanceLossGradient(context),
                          .d_logits = context[layer.d_logits]});
  if (layer.shared) ProjectInput(layer.router, context, context[layer.input]);
  Backward(layer.router, context, context[layer.router_input],
           {.a = context[layer.d_logits],
            .out = d_input,
            .accumulate = layer.shared.has_value()});
}

}  // namespace

void Forward(const ExpertsLayer& layer, LayerContext& context,
             const Tensor& out, const Tensor& addend) {
  Route(layer, context);
  RunExperts(layer, context);
  CombineOutputs(layer, context, out, addend);
  if (layer.shared) Forward(*layer.shared, context, out);
}

void CombineOutputs(const ExpertsLayer& layer, LayerContext& context,
                    const Tensor& out, const Tensor& addend) {
  context.stream().Run(CombineExperts{.in = context[layer.outputs],
                                      .rows = context[layer.rows],
                                      .weights = context[layer.scaled_weights],
                                      .addend = addend,
                                      .out = out});
}

// The router's gradient needs the experts' outputs, so they run to the end.
void RecomputeActivations(const ExpertsLayer& layer, LayerContext& context) {
  if (layer.shared) {
    RecomputeActivations(*layer.shared, context);
  } else {
    ProjectInput(layer.router, context, context[layer.router_input]);
  }
  if (context.work().recompute >= Recompute::kMlp)
    return RunExperts(layer, context);
  if (layer.experts.in.weight->needs_gradient()) GatherTokens(layer, context);
  RecomputeActivations(layer.experts, context);
}

void Backward(const ExpertsLayer& layer, LayerContext& context,
              const Tensor& d_out, const Tensor& d_input) {
  const MlpLayer& experts = layer.experts;
  const Tensor by_row = context[layer.outputs];
  if (layer.shared) Backward(*layer.shared, context, d_out, d_input);
  if (context.work().recompute == Recompute::kNone &&
      experts.in.weight->needs_gradient()) {
    GatherTokens(layer, context);
    PrepareInput(experts.in, context, context[experts.input]);
  }
  context.stream().Run(
      CombineExpertsBackward{.in = by_row,
                             .rows = context[layer.rows],
                             .weights = context[layer.scaled_weights],
                             .d_out = d_out,
                             .d_in = by_row,
                             .d_weights = context[layer.d_weights]});
  Backward(experts, context, by_row, by_row);
  const Tensor d_apart = context[layer.d_router_input];
  BackwardRouter(layer, context, d_apart.present() ? d_apart : d_input);
  context.stream().Run(
      CombineExperts{.in = by_row,
                     .rows = context[layer.rows],
                     .addend = d_apart.present() ? Tensor() : d_input,
                     .out = d_input});
}

}  // namespace lockstep
