#include "fit/layout_choice.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "worker/engine/worker_plan.h"

namespace lockstep {
namespace {

using v1::JobSpec;
using v1::TuningSpec;

// What a step reaches of the data sheet's speeds: of matmuls and links, of
// matmuls in FP8, and of memory. They were set against the tokens a second
// that llmq measures on an H100, in BF16 and in FP8.
constexpr double kShareOfNominalSpeed = 0.6;
constexpr double kShareOfNominalFp8Speed = 0.5;
constexpr double kShareOfNominalBandwidth = 0.8;

// How many workers divide one device's memory and speed.
int Sharers(const Hardware& hardware, int workers) {
  return hardware.shared ? std::min(workers, hardware.workers_per_node) : 1;
}

// Of `size` workers that are `spacing` ranks apart.
RingSpeed RingOf(int size, int spacing, const Hardware& hardware, int workers) {
  const int64_t nodes = std::min<int64_t>(
      size, CeilDiv(int64_t{size} * spacing, hardware.workers_per_node));
  // A measured link is the slowest that the job uses.
  const bool measured = hardware.measured_link_bytes_per_second > 0 &&
                        (nodes > 1 || workers <= hardware.workers_per_node);
  const double nominal = nodes > 1 ? hardware.network_bytes_per_second
                                   : hardware.local_link_bytes_per_second;
  return {
      .lap_latency_seconds =
          static_cast<double>(nodes - 1) * hardware.network_latency_seconds +
          static_cast<double>(size - nodes) * hardware.local_latency_seconds,
      .bytes_per_second = measured ? hardware.measured_link_bytes_per_second
                                   : kShareOfNominalSpeed * nominal};
}

// From the largest down, each the evenest size for its number of passes.
std::vector<int> MicroBatchSizes(const JobSpec& spec,
                                 const Hardware& hardware) {
  const v1::TrainingSpec& training = spec.training();
  const int64_t share = WorkloadOf(spec).batch_size;
  int limit =
      training.has_micro_batch_size()
          ? training.micro_batch_size()
          : std::max(1, hardware.micro_batch_tokens /
                            static_cast<int>(WorkloadOf(spec).sequence_length));
  std::vector<int> sizes;
  do {
    sizes.push_back(static_cast<int>(CeilDiv(share, CeilDiv(share, limit))));
    limit = sizes.back() / 2;
  } while (limit > 0 && !training.has_micro_batch_size());
  return sizes;
}

// `tuning` with its tiles and offloading settled, from the simplest to the
// smallest. Either of them settles its recomputation.
std::vector<TuningSpec> TilesAndOffloads(const TuningSpec& tuning,
                                         const Hardware& hardware,
                                         Savings savings) {
  const bool is_open = tuning.recompute() == TuningSpec::RECOMPUTE_UNSPECIFIED;
  const bool may_add =
      savings == Savings::kAny &&
      (is_open || tuning.recompute() == TuningSpec::RECOMPUTE_BLOCKS);
  const int fastest = hardware.micro_batch_tokens;
  std::vector tiles = {tuning.tile_tokens()};
  if (may_add && !tuning.has_tile_tokens())
    tiles = {fastest, fastest / 4, fastest / 16};
  std::vector offloads = {std::max(tuning.offload(), TuningSpec::OFFLOAD_NONE)};
  // A CPU has no other memory.
  if (may_add && tuning.offload() == TuningSpec::OFFLOAD_UNSPECIFIED &&
      !hardware.shared)
    offloads.push_back(TuningSpec::OFFLOAD_ACTIVATIONS);

  std::vector<TuningSpec> tunings;
  for (const int tile : tiles) {
    for (const TuningSpec::Offload offload : offloads) {
      TuningSpec& next = tunings.emplace_back(tuning);
      next.set_tile_tokens(tile);
      next.set_offload(offload);
      if (is_open && (tile > 0 || offload != TuningSpec::OFFLOAD_NONE))
        next.set_recompute(TuningSpec::RECOMPUTE_BLOCKS);
    }
  }
  return tunings;
}

// Those that `tuning` allows, from the simplest to the smallest.
std::vector<TuningSpec> RecomputesAndShardings(const TuningSpec& tuning,
                                               int workers,
                                               const Hardware& hardware) {
  std::vector recomputes = {
      TuningSpec::RECOMPUTE_NONE, TuningSpec::RECOMPUTE_ACTIVATIONS,
      TuningSpec::RECOMPUTE_MLP, TuningSpec::RECOMPUTE_BLOCKS};
  if (tuning.recompute() != TuningSpec::RECOMPUTE_UNSPECIFIED)
    recomputes = {tuning.recompute()};
  std::vector shardings = {
      TuningSpec::SHARDING_NONE, TuningSpec::SHARDING_OPTIMIZER,
      TuningSpec::SHARDING_GRADIENTS, TuningSpec::SHARDING_WEIGHTS};
  if (workers == 1) shardings.resize(1);
  if (tuning.has_shard_group() && workers > 1)
    shardings.erase(shardings.begin());
  if (tuning.sharding() != TuningSpec::SHARDING_UNSPECIFIED)
    shardings = {tuning.sharding()};
  // One node, two, four and so on, and then all.
  std::vector<int> groups;
  for (int size = hardware.workers_per_node; size < workers; size *= 2) {
    if (size > 1 && workers % size == 0) groups.push_back(size);
  }
  groups.push_back(workers);
  if (tuning.has_shard_group()) groups = {tuning.shard_group()};

  std::vector<TuningSpec> tunings;
  for (const TuningSpec::Recompute recompute : recomputes) {
    for (const TuningSpec::Sharding sharding : shardings) {
      for (const int group : groups) {
        TuningSpec& next = tunings.emplace_back(tuning);
        next.set_recompute(recompute);
        next.set_sharding(sharding);
        if (sharding == TuningSpec::SHARDING_NONE) break;
        next.set_shard_group(group);
      }
    }
  }
  return tunings;
}

bool FitsInMemory(const ModelDescription& model, const Workload& work,
                  const Hardware& hardware) {
  const WorkerPlan plan(model, work);
  const double room = AvailableBytes(hardware, work.workers) -
                      RuntimeBytes(model, work, hardware);
  const auto own = static_cast<double>(plan.bytes());
  const auto offloaded = static_cast<double>(plan.memory.offloaded_bytes);
  if (hardware.shared) return own + offloaded <= room;
  return own <= room && offloaded <= OffloadRoom(hardware, work.workers);
}

// Those that are worth trying, or else the smallest. `spec` has its
// smallest micro-batch.
std::vector<TuningSpec> Tunings(const ModelDescription& model, JobSpec spec,
                                const Hardware& hardware, Savings savings) {
  const int workers = spec.resources().workers();
  const std::vector<TuningSpec> options =
      TilesAndOffloads(spec.tuning(), hardware, savings);
  std::vector<TuningSpec> tunings;
  for (const TuningSpec& option : options) {
    const std::vector<TuningSpec> layouts =
        RecomputesAndShardings(option, workers, hardware);
    *spec.mutable_tuning() = layouts.back();
    // A remedy searches many times, and mostly in vain.
    if (savings == Savings::kAsGiven ||
        FitsInMemory(model, WorkloadOf(spec), hardware))
      tunings.insert(tunings.end(), layouts.begin(), layouts.end());
  }
  if (tunings.empty()) tunings.push_back(spec.tuning());
  return tunings;
}

}  // namespace

double AvailableBytes(const Hardware& hardware, int workers) {
  return std::floor(hardware.memory_bytes / Sharers(hardware, workers));
}

double RuntimeBytes(const ModelDescription& model, const Workload& work,
                    const Hardware& hardware) {
  if (!hardware.shared) return hardware.runtime_bytes;
  // The CPU's attention packs one head's keys and values for a whole sequence:
  // two copies in forward, and five with their gradients in backward.
  constexpr int64_t kPackedCopies = 7;
  int64_t head_size = 0;
  for (const AttentionSpec& attention : model.architecture.All<AttentionSpec>())
    head_size = std::max(head_size, attention.head_size);
  return hardware.runtime_bytes +
         static_cast<double>(kPackedCopies * head_size * work.whole_length() *
                             SizeOf(DType::kF32));
}

double OffloadRoom(const Hardware& hardware, int workers) {
  // Pinned memory cannot be reclaimed, and the system needs some too.
  constexpr double kShareOfNode = 0.9;
  return std::max(0.0, kShareOfNode * hardware.host_memory_bytes /
                               std::min(workers, hardware.workers_per_node) -
                           kCudaProcessBytes);
}

double AssumedFlops(const Hardware& hardware, const Workload& work) {
  if (hardware.measured_flops > 0) return hardware.measured_flops;
  return kShareOfNominalSpeed *
         (work.compute == DType::kF32 ? hardware.single_flops
                                      : hardware.half_flops) /
         Sharers(hardware, work.workers);
}

StepSpeeds AssumedSpeeds(const StepOps& ops, const Workload& work,
                         const Hardware& hardware) {
  const double flops = AssumedFlops(hardware, work);
  const double fp8_flops =
      work.on_gpu ? kShareOfNominalFp8Speed * kFp8SpeedUp * hardware.half_flops
                  : flops;
  const double bandwidth = kShareOfNominalBandwidth *
                           hardware.memory_bytes_per_second /
                           Sharers(hardware, work.workers);
  const auto nominal_seconds = [&](const std::vector<CountedOp>& phase) {
    double seconds = 0;
    // A matmul hides the moving of its activations. Moving its parameters is
    // added, since that is what makes small micro-batches slow.
    for (const auto& [cost, parameter_bytes] : phase) {
      seconds += std::max(cost.flops / (cost.in_fp8 ? fp8_flops : flops),
                          (cost.bytes - parameter_bytes) / bandwidth) +
                 parameter_bytes / bandwidth;
      if (!hardware.is_hopper) seconds += cost.unfused_bytes / bandwidth;
    }
    return seconds;
  };
  // Some micro-batches may be a sequence short.
  const double fullness =
      static_cast<double>(work.batch_size) /
      static_cast<double>(work.passes() * work.micro_batch_size);
  const auto pass_seconds = [&](const std::vector<CountedOp>& phase) {
    // A measured speed includes the passes over memory.
    return fullness * (hardware.measured_flops > 0 ? FlopsOf(phase) / flops
                                                   : nominal_seconds(phase));
  };
  // Each block's computation hides the copy of one input, or waits for it.
  const double offload_seconds =
      work.offloads
          ? fullness * ops.offloaded_bytes /
                (kShareOfNominalSpeed * hardware.host_link_bytes_per_second)
          : 0;
  // An all-to-all sends to each peer once, as a lap of a ring does.
  const RingSpeed peers =
      RingOf(work.context_parallel, 1, hardware, work.workers);
  const double exchange_seconds =
      static_cast<double>(ops.exchanges.count) * peers.lap_latency_seconds +
      fullness * ops.exchanges.sent_bytes / peers.bytes_per_second;
  return {
      .forward_seconds = std::max(pass_seconds(ops.forward), offload_seconds),
      .classifier_seconds = pass_seconds(ops.classifier),
      .backward_seconds = std::max(pass_seconds(ops.backward), offload_seconds),
      .update_seconds = nominal_seconds(ops.update),
      .all = RingOf(work.workers, 1, hardware, work.workers),
      .group = RingOf(work.shard_group, 1, hardware, work.workers),
      .replicas =
          RingOf(work.replicas(), work.shard_group, hardware, work.workers),
      .teacher_seconds = pass_seconds(ops.teacher),
      .exchange_seconds = exchange_seconds};
}

double EstimatedSeconds(const ModelDescription& model, const JobSpec& spec,
                        const Hardware& hardware) {
  const Workload work = WorkloadOf(spec);
  const StepSpeeds speeds =
      AssumedSpeeds(CountStepOps(model, work), work, hardware);
  return EstimateStep(model, work, spec.tuning().overlap(), speeds)
      .step_seconds();
}

bool ChooseLayout(const ModelDescription& model, JobSpec& spec,
                  const Hardware& hardware, Savings savings) {
  // The speeds are nominal, so a simpler layout stays unless it clearly loses.
  // A CPU's are only a guess.
  const double margin = hardware.shared ? 0.7 : 0.95;
  const std::vector<int> sizes = MicroBatchSizes(spec, hardware);
  std::optional<JobSpec> best;
  double best_seconds = INFINITY;
  spec.mutable_training()->set_micro_batch_size(sizes.back());
  for (const TuningSpec& tuning : Tunings(model, spec, hardware, savings)) {
    // Smaller tiles are only slower.
    if (best && tuning.tile_tokens() < best->tuning().tile_tokens()) break;
    *spec.mutable_tuning() = tuning;
    for (const int size : sizes) {
      spec.mutable_training()->set_micro_batch_size(size);
      const Workload work = WorkloadOf(spec);
      if (!FitsInMemory(model, work, hardware)) continue;
      const double seconds = EstimatedSeconds(model, spec, hardware);
      if (!best || seconds < margin * best_seconds) {
        best = spec;
        best_seconds = seconds;
      }
      break;
    }
  }
  if (best) spec = *best;
  return best.has_value();
}

}  // namespace lockstep
