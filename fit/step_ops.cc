#include "fit/step_ops.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "fit/hardware.h"
#include "worker/engine/context/peers.h"
#include "worker/engine/dry_run.h"
#include "worker/engine/transformer.h"
#include "worker/engine/worker_plan.h"

namespace lockstep {
namespace {

// The classifier's chunks are all alike, and a job may ask for millions.
constexpr int64_t kMostCountedChunks = 16;
// Fewer and larger tiles count the same, but for rereading the weights.
constexpr int64_t kMostCountedTiles = 16;

Workload WithFewTiles(Workload work) {
  if (work.tiles())
    work.tile_tokens = std::max(
        work.tile_tokens, CeilDiv(work.micro_batch_size * work.sequence_length,
                                  kMostCountedTiles));
  return work;
}

// Where a parameter lies changes no op, so all lie at the arena's start.
class UnplacedParameters final : public WeightAccess, public GradientAccess {
 public:
  UnplacedParameters(const Arena& arena, const Workload& work)
      : start_(arena[arena.plan().parameters].data), work_(work) {}

  Tensor Stored(const Parameter& parameter) override {
    return ViewOf(parameter, start_, work_.compute);
  }
  Tensor Gradient(const Parameter& parameter) override {
    return ViewOf(parameter, start_, work_.StateType(parameter.is_vector()));
  }

 private:
  std::byte* start_;
  const Workload& work_;
};

class OpCounter final : public DryRunStream {
 public:
  explicit OpCounter(const Arena& arena)
      : parameters_(arena[arena.plan().parameters]) {}

  void Run(const Op& op) override {
    CountedOp& counted = ops_.emplace_back(CountedOp{LeastWorkOf(op)});
    if (const auto* matmul = std::get_if<MatMul>(&op)) {
      counted.parameter_bytes =
          ParameterBytesOf(matmul->b) +
          (matmul->accumulate ? 2 : 1) * ParameterBytesOf(matmul->out);
    } else if (const auto* grouped = std::get_if<GroupedMatMul>(&op)) {
      counted.parameter_bytes =
          ParameterBytesOf(grouped->b.first) *
          static_cast<double>(std::min(grouped->b.count, grouped->a.rows));
    } else if (const auto* sum = std::get_if<GroupedWeightGradient>(&op)) {
      counted.parameter_bytes = (sum->accumulate ? 2 : 1) *
                                ParameterBytesOf(sum->out.first) *
                                static_cast<double>(sum->out.count);
    }
  }

  // Those since the last call, each as if it ran `times` times.
  std::vector<CountedOp> Take(double times = 1) {
    for (CountedOp& op : ops_) {
      for (double* count :
           {&op.cost.bytes, &op.cost.unfused_bytes, &op.cost.flops,
            &op.cost.repeated_flops, &op.parameter_bytes})
        *count *= times;
    }
    return std::exchange(ops_, {});
  }

 private:
  double ParameterBytesOf(const Tensor& operand) const {
    return operand.present() &&
                   operand.data < parameters_.At(0, parameters_.cols)
               ? static_cast<double>(operand.bytes())
               : 0;
  }

  const Tensor parameters_;
  std::vector<CountedOp> ops_;
};

// The first worker, which has heads in every round.
class ExchangeCounter final : public ContextPeers {
 public:
  int index() const override { return 0; }
  void AllToAll(PeerTransfers transfers) override {
    ++counted.count;
    for (const auto& [peer, data] : transfers.sends)
      counted.sent_bytes += peer == 0 ? 0 : static_cast<double>(data.bytes());
  }

  Exchanges counted;
};

// A model whose ops are only counted.
struct CountedModel {
  CountedModel(const ModelDescription& model, const Workload& workload,
               MemoryPlan plan)
      : work(workload),
        arena(std::move(plan), DryRunDevice::Addresses()),
        parameters(arena, work),
        counter(arena),
        context(model, work, arena, parameters, &parameters, counter) {}

  const Workload work;
  const Arena arena;
  UnplacedParameters parameters;
  OpCounter counter;
  LayerContext context;
};

StepOps CountMicroBatch(CountedModel& model,
                        std::optional<CountedModel>& teacher,
                        const Objective& objective) {
  LayerContext& context = model.context;
  OpCounter& counter = model.counter;
  const Workload& work = context.work();
  const Arena& arena = context.arena();
  const MemoryPlan& plan = arena.plan();
  const auto first = [&](int64_t tokens) {
    MicroBatch batch = MicroBatch::Over(arena[plan.batch].Cols({0, tokens}),
                                        work.sequence_length);
    batch.dropout_keys = arena[plan.dropout_keys].Cols({0, tokens});
    batch.whole_sequences =
        arena[plan.whole_sequences].Cols({0, tokens * work.context_parallel});
    return batch;
  };
  const int64_t tokens = work.micro_batch_size * work.sequence_length;
  StepOps ops;
  ForwardTransformer(context, first(tokens));
  ops.forward = counter.Take();

  const int64_t counted =
      std::min(tokens, kMostCountedChunks * plan.logits.rows);
  context.Begin(first(counted));
  if (teacher) {
    ForwardTransformer(teacher->context, first(tokens));
    ops.teacher = teacher->counter.Take();
    teacher->context.Begin(first(counted));
  }
  objective.Backward(context, arena[plan.totals].As<StepTotals>(),
                     arena[plan.step_inputs].As<StepInputs>(),
                     arena[plan.update_state].As<UpdateState>());
  const double times =
      static_cast<double>(tokens) / static_cast<double>(counted);
  ops.classifier = counter.Take(times);
  if (teacher)
    std::ranges::copy(teacher->counter.Take(times),
                      std::back_inserter(ops.classifier));

  context.Begin(first(tokens));
  BackwardTransformer(context);
  ops.backward = counter.Take();
  return ops;
}

std::vector<CountedOp> CountUpdate(const Arena& arena, const Workload& work,
                                   OpCounter& counter) {
  // The rule's settings change no op's cost.
  AdamWRule rule(v1::JobSpec::default_instance(), arena.plan().trained, counter,
                 /*inputs=*/nullptr, /*state=*/nullptr);
  for (const BucketShard& shard : ShardBuckets(arena, work, /*rank=*/0)) {
    for (const Tensor& part : shard.gradients.norm_parts)
      counter.Run(Sum{.in = part, .squares = true});
    rule.Update(shard);
  }
  return counter.Take();
}

double ModelFlopsOf(const CountedOp& op) {
  return op.cost.flops - op.cost.repeated_flops;
}

}  // namespace

double FlopsOf(const std::vector<CountedOp>& ops) {
  double flops = 0;
  for (const CountedOp& op : ops) flops += ModelFlopsOf(op);
  return flops;
}

StepOps CountStepOps(const ModelDescription& model, const Workload& workload) {
  const Workload work = WithFewTiles(workload);
  WorkerPlan plan(model, work);
  CountedModel own(model, work, std::move(plan.memory));
  ExchangeCounter exchanges;
  own.context.UsePeers(&exchanges);
  std::optional<CountedModel> teacher;
  if (plan.teacher) {
    teacher.emplace(*model.teacher, TeachersWorkload(work),
                    *std::move(plan.teacher));
    own.context.UseTeacher(&teacher->context);
    teacher->context.UsePeers(&exchanges);
  }
  const Arena& arena = own.arena;
  own.context.fp8().Use(arena[arena.plan().fp8_scalings].As<Fp8Scaling>());
  // Only a step's first micro-batch converts weights that are kept in FP8, so
  // the second is the usual one.
  if (arena.plan().keeps_fp8_weights)
    CountMicroBatch(own, teacher, *plan.objective);
  exchanges.counted = {};
  StepOps ops = CountMicroBatch(own, teacher, *plan.objective);
  ops.exchanges = exchanges.counted;
  ops.offloaded_bytes = static_cast<double>(arena.plan().offloaded_bytes);
  ops.update = CountUpdate(arena, work, own.counter);
  return ops;
}

UsefulFlops::UsefulFlops(const ModelDescription& model, Workload work,
                         double tokens, double trained_tokens) {
  // One sequence, with nothing computed twice. A CPU would redo its adapters'
  // projections, and DPO its logits.
  work.sequence_length = work.longest_document();
  work.context_parallel = 1;
  work.micro_batch_size = work.batch_size = 1;
  work.recompute = Recompute::kNone;
  work.offloads = false;
  work.tile_tokens = 0;
  work.on_gpu = true;
  work.has_pairs = false;
  const StepOps ops = CountStepOps(model, work);
  for (const auto& [phase, phase_tokens] : {std::pair{&ops.forward, tokens},
                                            {&ops.teacher, tokens},
                                            {&ops.classifier, trained_tokens},
                                            {&ops.backward, tokens}}) {
    const double sequences =
        phase_tokens / static_cast<double>(work.sequence_length);
    for (const CountedOp& op : *phase) {
      all += sequences * ModelFlopsOf(op);
      if (op.cost.in_fp8) in_fp8 += sequences * ModelFlopsOf(op);
    }
  }
}

double UsefulFlops::PeakGiven(double compute_type_peak) const {
  const double share_in_fp8 = all > 0 ? in_fp8 / all : 0;
  return compute_type_peak / (1 - share_in_fp8 + share_in_fp8 / kFp8SpeedUp);
}

}  // namespace lockstep
