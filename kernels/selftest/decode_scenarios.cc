#include "kernels/selftest/decode_scenarios.h"

namespace lockstep {

Scenario Decoding(DType compute, const DecodeCase& shape) {
  return [=](Workbench& bench) {
    const auto [queries, keys, heads, key_heads, head_size, window,
                log_sum_exp] = shape;
    // Only the result is rounded to the compute type, so one wrong key shows.
    bench.AllowNoise(1e-5, /*least_largest=*/1);
    bench.Run(DecodeAttention{
        .q = bench.Normal(compute, queries, heads * head_size),
        .k = bench.Normal(compute, keys, key_heads * head_size),
        .v = bench.Normal(compute, keys, key_heads * head_size),
        .head_size = head_size,
        .window = window,
        .out = bench.Output(compute, queries, heads * head_size),
        .scale = UsualAttentionScale(head_size),
        .log_sum_exp = log_sum_exp ? bench.Output(DType::kF32, queries, heads)
                                   : Tensor()});
  };
}

}  // namespace lockstep
