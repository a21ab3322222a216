#include "kernels/selftest/sink_scenarios.h"

namespace lockstep {

Scenario Sinks(DType compute, int64_t tokens, int64_t heads,
               int64_t head_size) {
  return [=](Workbench& bench) {
    const auto values = [&] {
      return bench.Normal(compute, tokens, heads * head_size);
    };
    bench.AllowNoise(1e-5, /*least_largest=*/1);
    for (const double deviation : {2.0, 100.0}) {
      bench.Run(ApplySinks{bench.Normal(compute, 1, heads, deviation), values(),
                           bench.Normal(DType::kF32, tokens, heads, 2)});
    }
    bench.Run(SinkGradient{{bench.Normal(compute, 1, heads), values(),
                            bench.Normal(DType::kF32, tokens, heads, 0.5, 3)},
                           values(),
                           bench.Normal(DType::kF32, 1, heads)});
  };
}

}  // namespace lockstep
