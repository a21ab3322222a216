#include "worker/engine/layers/balance_loss.h"

namespace lockstep {
namespace {

bool KeepsTally(const LayerContext& context) {
  return context[context.model().routing.pick_counts].present();
}

}  // namespace

void ClearTally(LayerContext& context) {
  if (!KeepsTally(context)) return;
  const RoutingTally& tally = context.model().routing;
  context.stream().Run(Zero{context[tally.pick_counts]});
  context.stream().Run(Zero{context[tally.probability_sums]});
}

void AddToTally(const RouteTokens& routing, int layer, LayerContext& context) {
  // All tiles at once, since only the next token tells whether one is padding.
  if (!KeepsTally(context) || context.in_backward() || !context.in_last_tile())
    return;
  const RoutingTally& tally = context.model().routing;
  const Arena& arena = context.arena();
  context.stream().Run(TallyRouting{
      .probabilities = context.WholeOf(routing.probabilities),
      .picks = context.WholeOf(routing.picks),
      .positions = context.whole_batch().positions,
      .targets = context.whole_batch().targets,
      .pick_counts = context.WholeOf(context[tally.pick_counts]),
      .probability_sums = context.WholeOf(context[tally.probability_sums]),
      .loads = arena[arena.plan().expert_loads].Rows({layer, layer + 1})});
}

void BackwardBalanceLoss(LayerContext& context) {
  if (!KeepsTally(context)) return;
  const RoutingTally& tally = context.model().routing;
  const Arena& arena = context.arena();
  const Tensor column = context[tally.losses];
  BalanceLoss op{
      .positions = context.batch().positions,
      .targets = context.batch().targets,
      .pick_counts = context[tally.pick_counts],
      .probability_sums = context[tally.probability_sums],
      .layers = tally.layers,
      .losses = Tensor::Dense(column.data, column.dtype, 1, column.rows),
      .d_probabilities = BalanceLossGradient(context)};
  if (op.d_probabilities.present()) {
    op.coefficient =
        static_cast<float>(context.work().training.router_balance());
    op.documents = arena[arena.plan().documents].As<double>();
    op.state = arena[arena.plan().update_state].As<UpdateState>();
  }
  context.stream().Run(op);
  context.stream().Run(Sum{
      .in = op.losses, .total = arena[arena.plan().balance_loss].As<double>()});
}

Tensor BalanceLossGradient(const LayerContext& context) {
  return context.work().training.router_balance() > 0
             ? context[context.model().routing.pick_counts]
             : Tensor();
}

}  // namespace lockstep
