#include "bench/step/delta_rule_speed.h"

#include "bench/step/packed_positions.h"
#include "kernels/cuda/matmul/known_values.h"
#include "kernels/cuda/trial_bench.h"

namespace lockstep {
namespace {

constexpr DType kBf16 = DType::kBF16;

// Its keys and gates come from the layer's own ops, on random values.
absl::StatusOr<DeltaRuleForward> RandomRule(cuda::TrialBench& bench,
                                            const DeltaRuleShape& shape,
                                            int64_t mean_document) {
  const int64_t tokens = shape.tokens;
  const int64_t heads = shape.value_heads;
  const Range q{0, shape.key_heads * shape.key_size};
  ConvolutionForward keys{.head_size = shape.key_size};
  ASSIGN_OR_RETURN(keys.in, bench.Normal(kBf16, tokens, 2 * q.end));
  ASSIGN_OR_RETURN(keys.weight, bench.Normal(kBf16, 2 * q.end, 4));
  ASSIGN_OR_RETURN(keys.out, bench.Zeros(kBf16, tokens, 2 * q.end));
  ASSIGN_OR_RETURN(keys.positions, bench.Zeros(DType::kI32, 1, tokens));
  DeltaGatesForward gates;
  ASSIGN_OR_RETURN(gates.a, bench.Normal(kBf16, tokens, heads));
  ASSIGN_OR_RETURN(gates.b, bench.Normal(kBf16, tokens, heads));
  ASSIGN_OR_RETURN(gates.a_log, bench.Normal(kBf16, 1, heads));
  ASSIGN_OR_RETURN(gates.dt_bias, bench.Normal(kBf16, 1, heads));
  ASSIGN_OR_RETURN(gates.log_decay, bench.Zeros(DType::kF32, tokens, heads));
  ASSIGN_OR_RETURN(gates.beta, bench.Zeros(DType::kF32, tokens, heads));
  DeltaRuleForward op{.q = keys.out.Cols(q),
                      .k = keys.out.Cols(q.Shifted(q.end)),
                      .log_decay = gates.log_decay,
                      .beta = gates.beta,
                      .positions = keys.positions,
                      .sequence_length = shape.sequence_length,
                      .key_size = shape.key_size,
                      .scale = 1};
  ASSIGN_OR_RETURN(op.v, bench.Normal(kBf16, tokens, heads * shape.value_size));
  ASSIGN_OR_RETURN(op.workspace,
                   bench.Zeros(DType::kF32, 1, shape.BackwardWorkspace()));
  const std::vector<int32_t> positions = PackedPositions(
      tokens / shape.sequence_length, shape.sequence_length, mean_document);
  bench.stream().Copy(positions.data(), op.positions.data,
                      op.positions.bytes());
  bench.stream().Run(keys);
  bench.stream().Run(gates);
  RETURN_IF_ERROR(bench.stream().Synchronize());
  return op;
}

struct TimedRule {
  DeltaRuleBackward op;
  double forward_seconds = 0;
  double backward_seconds = 0;
};

// Into results of its own. The values also stand in for the result's gradient.
absl::StatusOr<TimedRule> TimeRule(cuda::TrialBench& bench,
                                   const DeltaRuleForward& forward, int runs) {
  TimedRule timed{
      {.forward = forward, .d_out = forward.v, .workspace = forward.workspace}};
  DeltaRuleBackward& op = timed.op;
  for (const auto& [result, like] : {std::pair{&op.forward.out, forward.v},
                                     {&op.d_q, forward.q},
                                     {&op.d_k, forward.k},
                                     {&op.d_v, forward.v},
                                     {&op.d_log_decay, forward.beta},
                                     {&op.d_beta, forward.beta}}) {
    ASSIGN_OR_RETURN(*result, bench.Zeros(like.dtype, like.rows, like.cols));
  }
  const auto time = [&](const Op& pass) {
    return bench.Time(
        [&] {
          bench.stream().Run(pass);
          return absl::OkStatus();
        },
        runs);
  };
  ASSIGN_OR_RETURN(timed.forward_seconds, time(op.forward));
  ASSIGN_OR_RETURN(timed.backward_seconds, time(op));
  return timed;
}

absl::Status CheckAgreement(cuda::TrialBench& bench, const Tensor& got,
                            const Tensor& want) {
  constexpr float kTolerance = 0.2F;  // Far beyond rounding.
  cuda::Difference found;
  ASSIGN_OR_RETURN(const Tensor room,
                   bench.Zeros(DType::kU8, 1, sizeof(found)));
  bench.stream().Copy(&found, room.data, sizeof(found));
  RETURN_IF_ERROR(cuda::StatusOf(
      cuda::FindDifference(got, want, kTolerance, room.As<cuda::Difference>(),
                           bench.queue()),
      "Comparing results"));
  bench.stream().Copy(room.data, &found, sizeof(found));
  RETURN_IF_ERROR(bench.stream().Synchronize());
  if (found.row < 0) return absl::OkStatus();
  return DataLoss("it disagrees with the recurrence: [{}, {}] is {}, not {}",
                  found.row, found.col, found.got, found.want);
}

absl::StatusOr<std::string> MeasureRule(cuda::CudaDevice& device,
                                        const DeltaRuleShape& shape,
                                        int64_t mean_document, int runs) {
  cuda::TrialBench bench(device);
  ASSIGN_OR_RETURN(const DeltaRuleForward op,
                   RandomRule(bench, shape, mean_document));
  device.UseTensorCoresForDeltaRule(false);
  ASSIGN_OR_RETURN(const TimedRule plain, TimeRule(bench, op, 1));
  device.UseTensorCoresForDeltaRule(true);
  ASSIGN_OR_RETURN(const TimedRule fast, TimeRule(bench, op, runs));
  RETURN_IF_ERROR(
      CheckAgreement(bench, fast.op.forward.out, plain.op.forward.out));
  RETURN_IF_ERROR(CheckAgreement(bench, fast.op.d_v, plain.op.d_v));
  return fmt::format(
      "forward {:.3f} ms ({:.1f}x the recurrence), backward {:.3f} ms "
      "({:.1f}x)",
      1e3 * fast.forward_seconds, plain.forward_seconds / fast.forward_seconds,
      1e3 * fast.backward_seconds,
      plain.backward_seconds / fast.backward_seconds);
}

}  // namespace

absl::Status MeasureDeltaRule(bool toy) {
  struct Batch {
    int64_t sequences, length, mean_document;
  };
  const std::vector<Batch> batches =
      toy ? std::vector<Batch>{{1, 72, 40}}
          : std::vector<Batch>{{4, 2048, 1000}, {1, 8192, 0}, {1, 32768, 0}};
  ASSIGN_OR_RETURN(const auto device, cuda::CudaDevice::Open(0));
  for (const auto& [sequences, length, mean_document] : batches) {
    // The real sizes are those of Qwen3.5-4B and 9B.
    const DeltaRuleShape shape =
        toy ? DeltaRuleShape{sequences * length, length, 1, 2, 16, 16}
            : DeltaRuleShape{sequences * length, length, 16, 32, 128, 128};
    const absl::StatusOr<std::string> result =
        MeasureRule(*device, shape, mean_document, toy ? 1 : 20);
    fmt::print("delta_rule: {} x {} tokens, {}/{} heads of {}: {}\n", sequences,
               length, shape.value_heads, shape.key_heads, shape.key_size,
               result.ok() ? *result : "FAILED, " + MessageOf(result.status()));
    std::fflush(stdout);
    RETURN_IF_ERROR(result.status());
  }
  return absl::OkStatus();
}

}  // namespace lockstep
