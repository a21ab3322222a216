#include "model/layers/attention.h"

namespace lockstep {
namespace {

void DeclareQkNorms(AttentionLayer& layer, Declarer& declarer) {
  constexpr TokenBuffer::Cost kCost = TokenBuffer::Cost::kWholeBlock;
  const AttentionSpec& spec = layer.spec;
  const auto norm = [&](const char* name, const std::string& module,
                        int64_t heads) {
    const int64_t groups =
        spec.qk_norm == AttentionSpec::QkNorm::kEachHead ? heads : 1;
    return DeclareNorm(
        spec.norm, name,
        {declarer.Theirs(module), heads * spec.head_size / groups}, groups,
        kCost, declarer);
  };
  declarer.inventory().NextStage();
  layer.q_norm = norm("q_norm", declarer.names().q_norm, spec.heads);
  layer.k_norm = norm("k_norm", declarer.names().k_norm, spec.key_value_heads);
  layer.normed_qk = declarer.Saved(
      kCost,
      {.name = "attention.normed_qk", .cols = layer.k.end - layer.q.begin});
}

void DeclareAttentionBuffers(AttentionLayer& layer, Declarer& declarer) {
  using enum TokenBuffer::Cost;
  constexpr TokenBuffer::Type kFp32 = TokenBuffer::Type::kFp32;
  const int64_t queries = layer.q.size();
  layer.input = DeclareInput(layer.qkv, kElementwise,
                             {.name = "attention.input"}, declarer);
  layer.projected = declarer.Saved(
      kWholeBlock, {.name = "attention.projected", .cols = layer.v.end});
  layer.attended = declarer.Saved(
      kWholeBlock,
      {.name = "attention.attended",
       .cols = queries,
       .lora_cols = layer.spec.has_gate ? 0 : layer.out.weight->lora_cols});
  layer.gated = layer.spec.has_gate
                    ? DeclareInput(layer.out, kElementwise,
                                   {.name = "attention.gated"}, declarer)
                    : layer.attended;
  layer.log_sum_exp =
      declarer.Saved(kWholeBlock, {.name = "attention.log_sum_exp",
                                   .type = kFp32,
                                   .cols = layer.spec.heads});
  layer.d_attended =
      declarer.ForBackward({.name = "attention.d_attended",
                            .cols = queries,
                            .phases = TokenBuffer::kMixerBackward});
  layer.d_projected = declarer.ForBackward(
      {.name = "attention.d_projected",
       .cols = layer.v.end,
       .lora_cols = layer.qkv.weight->lora_cols,
       .phases = TokenBuffer::kMixerBackward | TokenBuffer::kInputBackward});
  layer.workspace =
      declarer.ForBackward({.name = "attention.workspace",
                            .type = kFp32,
                            .cols = 2 * queries,
                            .phases = TokenBuffer::kMixerBackward});
}

}  // namespace

AttentionLayer Declare(const AttentionSpec& spec, Declarer& declarer) {
  const ModuleNames& names = declarer.names();
  const int64_t queries = spec.query_width();
  const int64_t keys = spec.key_width();
  const int64_t gates = spec.has_gate ? queries : 0;
  AttentionLayer layer{.spec = spec,
                       .gate = {0, gates},
                       .q = Range{0, queries}.Shifted(gates),
                       .k = Range{0, keys}.Shifted(gates + queries),
                       .v = Range{keys, 2 * keys}.Shifted(gates + queries)};
  std::vector<Module> modules =
      declarer.Fused(names.qkv, {gates + queries, keys, keys});
  // transformers has each head's query and then its gate.
  if (spec.has_gate)
    modules.front().interleaving = {.run = spec.head_size,
                                    .starts_with_second = true};
  layer.qkv = DeclareLinear({.name = "qkv",
                             .modules = modules,
                             .inputs = declarer.width(),
                             .has_bias = spec.qkv_bias,
                             .initializer = declarer.Normal()},
                            declarer);
  if (spec.qk_norm != AttentionSpec::QkNorm::kNone)
    DeclareQkNorms(layer, declarer);
  if (spec.has_sinks)
    layer.sinks = declarer.inventory().Add(
        {.name = declarer.Ours("attention_sinks.weight"),
         .role = ParameterRole::kGain,
         .initializer = declarer.Normal()},
        {{declarer.Theirs(names.sinks), spec.heads, Module::Form::kTensor}});
  layer.out = DeclareLinear(
      {.name = "attention_out",
       .modules = {{declarer.Theirs(names.attention_out), declarer.width()}},
       .inputs = queries,
       .has_bias = spec.output_bias,
       .initializer = declarer.ResidualNormal()},
      declarer);
  DeclareAttentionBuffers(layer, declarer);
  return layer;
}

}  // namespace lockstep
