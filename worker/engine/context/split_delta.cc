#include "worker/engine/context/split_delta.h"

#include <array>

#include "worker/engine/context/head_exchange.h"

namespace lockstep {
namespace {

// The queries, keys or values among one of the own convolutions' channels. A
// part's queries and keys have weights that lie apart, so each is convolved
// alone.
struct DeltaChannels {
  Range ShareOf(const HeadExchange& exchange) const {
    return exchange.ShareOf(all.size(), by).Shifted(all.begin);
  }

  size_t convolution;
  Range all;
  HeadExchange::By by;
};

std::array<DeltaChannels, 3> ChannelsOf(const GatedDeltaSpec& spec) {
  using enum HeadExchange::By;
  const int64_t keys = spec.key_width();
  return {{{0, {0, keys}, kKeyHead},
           {0, {keys, 2 * keys}, kKeyHead},
           {1, {0, spec.value_width()}, kHead}}};
}

// Its rule has no `out` yet.
DeltaCore GatherCore(const GatedDeltaSpec& spec, const DeltaCore& own,
                     HeadExchange& exchange, DType fp32) {
  DeltaCore whole{.rule = own.rule};
  for (const DeltaChannels& channels : ChannelsOf(spec)) {
    ConvolutionForward& op =
        whole.convolutions.emplace_back(own.convolutions[channels.convolution]);
    op.in = exchange.Gather(op.in.Cols(channels.all), channels.by);
    op.weight = op.weight.Rows(channels.ShareOf(exchange));
    op.positions = exchange.positions();
    op.out = exchange.Room(op.in.dtype, op.in.rows, op.in.cols);
  }
  const Tensor a = exchange.Gather(own.gates.a);
  const Range heads = exchange.ShareOf(spec.value_heads);
  whole.gates = {.a = a,
                 .b = exchange.Gather(own.gates.b),
                 .a_log = own.gates.a_log.Cols(heads),
                 .dt_bias = own.gates.dt_bias.Cols(heads),
                 .log_decay = exchange.Room(fp32, a.rows, a.cols),
                 .beta = exchange.Room(fp32, a.rows, a.cols)};
  DeltaRuleForward& rule = whole.rule;
  rule.q = whole.convolutions[0].out;
  rule.k = whole.convolutions[1].out;
  rule.v = whole.convolutions[2].out;
  rule.log_decay = whole.gates.log_decay;
  rule.beta = whole.gates.beta;
  rule.positions = exchange.positions();
  rule.sequence_length = exchange.sequence_length();
  rule.out = {};
  return whole;
}

// The parameters' gradients are this worker's share, and the sum over the ranks
// adds the others'.
DeltaCoreGradients GatherGradients(const GatedDeltaSpec& spec,
                                   const DeltaCore& whole,
                                   const DeltaCoreGradients& own,
                                   HeadExchange& exchange) {
  const auto like = [&](const Tensor& tensor) {
    return exchange.Room(tensor.dtype, tensor.rows, tensor.cols);
  };
  const DeltaRuleForward& rule = whole.rule;
  const Range heads = exchange.ShareOf(spec.value_heads);
  DeltaCoreGradients gradients{
      .d_out = exchange.Gather(own.d_out),
      .d_convolved = exchange.Room(rule.v.dtype, rule.v.rows,
                                   2 * rule.k.cols + rule.v.cols),
      .d_log_decay = like(rule.log_decay),
      .d_beta = like(rule.beta),
      .d_a = whole.gates.a,
      .d_b = whole.gates.b,
      .d_a_log = own.d_a_log.Cols(heads),
      .d_dt_bias = own.d_dt_bias.Cols(heads)};
  for (const ConvolutionForward& op : whole.convolutions)
    gradients.d_inputs.push_back(like(op.in));
  for (const DeltaChannels& channels : ChannelsOf(spec))
    gradients.d_taps.push_back(
        own.d_taps[channels.convolution].Rows(channels.ShareOf(exchange)));
  return gradients;
}

}  // namespace

void ForwardSplitCore(const GatedDeltaSpec& spec, const DeltaCore& own,
                      LayerContext& context) {
  const HeadSplit split = HeadSplit::ForDelta(spec, context.work());
  for (int64_t round = 0; round < split.rounds(); ++round) {
    HeadExchange exchange(context, split, round);
    DeltaCore whole = GatherCore(spec, own, exchange, context.work().fp32());
    whole.rule.out = exchange.RoomFor(own.rule.out);
    if (exchange.has_heads()) ForwardCore(whole, context.stream());
    exchange.Scatter(whole.rule.out, own.rule.out);
  }
}

void BackwardSplitCore(const GatedDeltaSpec& spec, const DeltaCore& own,
                       const DeltaCoreGradients& gradients,
                       LayerContext& context) {
  const HeadSplit split = HeadSplit::ForDelta(spec, context.work());
  for (int64_t round = 0; round < split.rounds(); ++round) {
    HeadExchange exchange(context, split, round);
    const DeltaCore whole =
        GatherCore(spec, own, exchange, context.work().fp32());
    const DeltaCoreGradients found =
        GatherGradients(spec, whole, gradients, exchange);
    if (exchange.has_heads()) {
      MakeRuleInputs(whole, context.stream());
      BackwardCore(whole, found, context.stream());
    }
    auto d_input = found.d_inputs.begin();
    for (const auto& [convolution, all, by] : ChannelsOf(spec))
      exchange.Scatter(*d_input++, gradients.d_inputs[convolution].Cols(all),
                       by);
    exchange.Scatter(found.d_a, gradients.d_a);
    exchange.Scatter(found.d_b, gradients.d_b);
  }
}

}  // namespace lockstep
