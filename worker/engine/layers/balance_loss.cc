#include "worker/engine/layers/balance_loss.h"

#include "worker/engine/context/head_exchange.h"

namespace lockstep {
namespace {

bool KeepsTally(const LayerContext& context) {
  return context[context.model().routing.pick_counts].present();
}

void AddToLoss(const Tensor& losses, LayerContext& context) {
  const Arena& arena = context.arena();
  context.stream().Run(Sum{
      .in = losses, .total = arena[arena.plan().balance_loss].As<double>()});
}

// A document's loss is a sum over the experts, so each of its workers takes
// some experts of all its tokens.
void BalanceSplitSequences(const BalanceLoss& own, LayerContext& context) {
  const HeadSplit split =
      HeadSplit::ForExperts(own.pick_counts.cols, context.work());
  // The op's factor E is the number of experts that it is given.
  const float scale = static_cast<float>(split.heads()) /
                      static_cast<float>(split.heads_of_part());
  for (int64_t round = 0; round < split.rounds(); ++round) {
    HeadExchange exchange(context, split, round);
    BalanceLoss op = own;
    op.positions = exchange.positions();
    op.targets = exchange.targets();
    op.pick_counts = exchange.Gather(own.pick_counts);
    op.probability_sums = exchange.Gather(own.probability_sums);
    op.losses = exchange.Room(own.losses.dtype, 1, exchange.tokens());
    op.coefficient *= scale;
    if (own.d_probabilities.present()) op.d_probabilities = op.pick_counts;
    if (exchange.has_heads()) {
      context.stream().Run(op);
      context.stream().Run(
          Convert{.in = op.losses, .out = op.losses, .scale = scale});
      AddToLoss(op.losses, context);
    }
    if (own.d_probabilities.present())
      exchange.Scatter(op.d_probabilities, own.d_probabilities);
  }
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
  const MicroBatch& batch = context.whole_batch();
  const Tensor& marks = batch.padding_marks;
  context.stream().Run(TallyRouting{
      .probabilities = context.WholeOf(routing.probabilities),
      .picks = context.WholeOf(routing.picks),
      .positions = marks.present() ? marks.Rows({0, 1}) : batch.positions,
      .targets = marks.present() ? marks.Rows({1, 2}) : batch.targets,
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
  if (context.work().splits_sequences())
    return BalanceSplitSequences(op, context);
  context.stream().Run(op);
  AddToLoss(op.losses, context);
}

Tensor BalanceLossGradient(const LayerContext& context) {
  return context.work().training.router_balance() > 0
             ? context[context.model().routing.pick_counts]
             : Tensor();
}

}  // namespace lockstep
