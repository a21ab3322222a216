#include "worker/engine/context/attend.h"

#include "kernels/unfused.h"
#include "worker/engine/context/head_exchange.h"

namespace lockstep {
namespace {

HeadSplit SplitOf(const AttentionForward& op, const Workload& work) {
  return HeadSplit::ForAttention(op.q.cols / op.head_size,
                                 op.k.cols / op.head_size, op.head_size, work);
}

AttentionForward WithWholeInputs(AttentionForward op, HeadExchange& exchange) {
  op.q = exchange.Gather(op.q);
  op.k = exchange.Gather(op.k, HeadExchange::By::kKeyHead);
  op.v = exchange.Gather(op.v, HeadExchange::By::kKeyHead);
  op.positions = exchange.positions();
  op.sequence_length = exchange.sequence_length();
  op.fp8 = {};
  return op;
}

}  // namespace

void Attend(const AttentionForward& op, LayerContext& context) {
  Stream& stream = context.stream();
  if (!context.work().splits_sequences()) return stream.Run(op);
  const HeadSplit split = SplitOf(op, context.work());
  for (int64_t round = 0; round < split.rounds(); ++round) {
    HeadExchange exchange(context, split, round);
    AttentionForward whole = WithWholeInputs(op, exchange);
    whole.out = exchange.RoomFor(op.out);
    whole.log_sum_exp = exchange.RoomFor(op.log_sum_exp);
    if (exchange.has_heads()) stream.Run(whole);
    exchange.Scatter(whole.out, op.out);
    exchange.Scatter(whole.log_sum_exp, op.log_sum_exp);
  }
  if (op.fp8.present()) stream.Run(QuantizeInto(op.fp8, {.in = op.out}));
}

void Attend(const AttentionBackward& op, LayerContext& context) {
  constexpr auto kKeys = HeadExchange::By::kKeyHead;
  if (!context.work().splits_sequences()) return context.stream().Run(op);
  const HeadSplit split = SplitOf(op.forward, context.work());
  for (int64_t round = 0; round < split.rounds(); ++round) {
    HeadExchange exchange(context, split, round);
    AttentionBackward whole = op;
    whole.forward = WithWholeInputs(op.forward, exchange);
    whole.forward.out = exchange.Gather(op.forward.out);
    whole.forward.log_sum_exp = exchange.Gather(op.forward.log_sum_exp);
    whole.d_out = exchange.Gather(op.d_out);
    whole.d_q = exchange.RoomFor(op.d_q);
    whole.d_k = exchange.RoomFor(op.d_k, kKeys);
    whole.d_v = exchange.RoomFor(op.d_v, kKeys);
    whole.workspace = exchange.Room(context.work().fp32(), exchange.tokens(),
                                    2 * whole.d_q.cols);
    if (exchange.has_heads()) context.stream().Run(whole);
    exchange.Scatter(whole.d_q, op.d_q);
    exchange.Scatter(whole.d_k, op.d_k, kKeys);
    exchange.Scatter(whole.d_v, op.d_v, kKeys);
  }
}

}  // namespace lockstep
