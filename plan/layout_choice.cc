#include "plan/layout_choice.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

namespace lockstep {
namespace {

using v1::JobSpec;
using v1::TuningSpec;

constexpr double kShareOfNominalSpeed = 0.6;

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
  const int64_t share =
      CeilDiv(training.global_batch_size(), spec.resources().workers());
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

// Those that `given` allows, from the simplest to the smallest.
std::vector<TuningSpec> Tunings(const JobSpec& given,
                                const Hardware& hardware) {
  const TuningSpec& tuning = given.tuning();
  const int workers = given.resources().workers();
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

}  // namespace

double AvailableBytes(const Hardware& hardware, int workers) {
  return std::floor(hardware.memory_bytes / Sharers(hardware, workers));
}

double AssumedFlops(const Hardware& hardware, const Workload& work) {
  if (hardware.measured_flops > 0) return hardware.measured_flops;
  return kShareOfNominalSpeed *
         (work.compute == DType::kF32 ? hardware.single_flops
                                      : hardware.half_flops) /
         Sharers(hardware, work.workers);
}

StepSpeeds AssumedSpeeds(const ModelDescription& model, const Workload& work,
                         const Hardware& hardware) {
  const double tokens_a_pass =
      static_cast<double>(work.batch_size * work.sequence_length) /
      static_cast<double>(work.passes());
  const double seconds_a_flop = tokens_a_pass / AssumedFlops(hardware, work);
  const double seconds_a_byte =
      Sharers(hardware, work.workers) / hardware.memory_bytes_per_second;
  const auto trained = static_cast<double>(model.TrainedParameterCount());
  const auto state_bytes =
      static_cast<double>(SizeOf(work.StateType(/*is_vector=*/false)));
  // A pass of any size reads the weights each way, and adds to the gradients.
  // That is what small micro-batches cost, and a measured speed includes it.
  const double moving = hardware.measured_flops > 0 ? 0 : seconds_a_byte;
  const double weights_seconds =
      moving *
      static_cast<double>(model.ParameterCount() * SizeOf(work.compute));
  const StepFlops flops(model, work);
  const double fp8_saving =
      work.on_gpu && hardware.measured_flops == 0 ? 1 - 1 / kFp8SpeedUp : 0;
  // Two norms read and write the stream, and the activation writes its result.
  const int64_t remade_values =
      work.recompute == Recompute::kNone
          ? 0
          : int64_t{model.shape.layers() - model.first_backward_block} *
                (4 * model.shape.width() + model.shape.mlp_width());
  const double remaking_seconds =
      moving * tokens_a_pass *
      static_cast<double>(remade_values * SizeOf(work.compute));
  // The norm reads the gradients. AdamW reads four tensors and writes three,
  // and then rounds the weights.
  const double update_bytes = 8 * state_bytes + (work.compact_state ? 0 : 2);
  return {
      .forward_seconds = (flops.forward() - fp8_saving * flops.in_fp8.forward) *
                             seconds_a_flop +
                         weights_seconds,
      .backward_seconds =
          (flops.backward() - fp8_saving * flops.in_fp8.backward) *
              seconds_a_flop +
          remaking_seconds + weights_seconds +
          moving * 2 * state_bytes * trained,
      .update_seconds =
          update_bytes * trained / work.shard_group * seconds_a_byte,
      .all = RingOf(work.workers, 1, hardware, work.workers),
      .group = RingOf(work.shard_group, 1, hardware, work.workers),
      .replicas =
          RingOf(work.replicas(), work.shard_group, hardware, work.workers)};
}

bool ChooseLayout(const ModelDescription& model, JobSpec& spec,
                  const Hardware& hardware) {
  // The speeds are nominal, so a simpler layout stays unless it clearly loses.
  // A CPU's are only a guess.
  const double margin = hardware.shared ? 0.7 : 0.95;
  const std::vector<int> sizes = MicroBatchSizes(spec, hardware);
  const double room = AvailableBytes(hardware, spec.resources().workers()) -
                      hardware.runtime_bytes;
  std::optional<JobSpec> best;
  double best_seconds = INFINITY;
  for (const TuningSpec& tuning : Tunings(spec, hardware)) {
    *spec.mutable_tuning() = tuning;
    for (const int size : sizes) {
      spec.mutable_training()->set_micro_batch_size(size);
      const Workload work = WorkloadOf(spec);
      if (static_cast<double>(MemoryPlan(model, work).bytes()) > room) continue;
      const double seconds = EstimateStep(model, work, tuning.overlap(),
                                          AssumedSpeeds(model, work, hardware))
                                 .step_seconds();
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
