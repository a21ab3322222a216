#include "fit/fit.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/units.h"
#include "fit/layout_choice.h"
#include "fit/remedy.h"
#include "proto/export_spec.h"
#include "worker/engine/worker_plan.h"

namespace lockstep {
namespace {

double CheckpointBytes(const MemoryPlan& memory) {
  double bytes = 0;
  for (const BucketBuffers& buffers : memory.buckets) {
    const int64_t tensors = 1 + std::ssize(buffers.rule_state);
    bytes += static_cast<double>(tensors * buffers.bucket.extent.size() *
                                 SizeOf(buffers.gradients.dtype));
  }
  return bytes;
}

// An adapter is exported in FP32.
double AdapterBytes(const v1::JobSpec& spec, double trained_parameters) {
  return spec.model().has_lora() ? trained_parameters * sizeof(float) : 0;
}

DiskSizes CountDiskSizes(const ModelDescription& model, const v1::JobSpec& spec,
                         const MemoryPlan& memory) {
  const int64_t merged =
      model.ParameterCount() * SizeOf(ComputeType(spec.training().precision()));
  // It holds a tied table twice, and may hold one that does not train.
  int64_t in_adapter = 0;
  for (const HfTensor& tensor : model.inventory.adapter_tensors())
    in_adapter += tensor.elements.size();
  return {.checkpoint = CheckpointBytes(memory),
          .merged = ExportsMergedModel(spec) ? static_cast<double>(merged) : 0,
          .adapter = AdapterBytes(spec, static_cast<double>(in_adapter))};
}

// Loading and exporting take a few pieces of a tensor at a time, never a model.
double HostBytes(const v1::JobSpec& spec, const MemoryPlan& memory,
                 const Hardware& hardware) {
  const v1::CheckpointSpec& when = spec.checkpoint();
  const bool saves_while_training =
      when.every_minutes() > 0 ||
      (when.every_steps() > 0 &&
       (spec.training().has_epochs() ||
        when.every_steps() < spec.training().steps()));
  return (hardware.shared ? 0 : kCudaProcessBytes) +
         (saves_while_training
              ? CheckpointBytes(memory) / spec.resources().workers()
              : 0);
}

void CountMemory(const ModelDescription& model, const v1::JobSpec& spec,
                 const Hardware& hardware, v1::Plan& plan) {
  const WorkerPlan worker(model, WorkloadOf(spec));
  const MemoryPlan& buffers = worker.memory;
  const auto bytes = [&](MemoryPart part) {
    return static_cast<double>(buffers.BytesOf(part));
  };
  v1::Plan::Memory& memory = *plan.mutable_memory();
  memory.set_weights(bytes(MemoryPart::kWeights));
  memory.set_gradients(bytes(MemoryPart::kGradients));
  memory.set_optimizer(bytes(MemoryPart::kOptimizer));
  // On the CPU, what is offloaded stays in the same memory.
  const auto offloaded = static_cast<double>(buffers.offloaded_bytes);
  const double beside_arena = hardware.shared ? offloaded : 0;
  plan.set_offloaded_bytes_per_worker(offloaded - beside_arena);
  memory.set_activations(bytes(MemoryPart::kActivations) + beside_arena);
  memory.set_logits(bytes(MemoryPart::kLogits));
  memory.set_runtime(RuntimeBytes(model, WorkloadOf(spec), hardware));
  if (worker.teacher)
    memory.set_teacher(static_cast<double>(worker.teacher->bytes()));
  plan.set_bytes_per_worker(static_cast<double>(worker.bytes()) + beside_arena +
                            memory.runtime());
  plan.set_available_bytes_per_worker(
      AvailableBytes(hardware, spec.resources().workers()));
  plan.set_host_bytes_per_worker(HostBytes(spec, buffers, hardware) +
                                 plan.offloaded_bytes_per_worker());
  const DiskSizes sizes = CountDiskSizes(model, spec, buffers);
  plan.set_checkpoint_bytes(sizes.checkpoint);
  plan.set_export_bytes(sizes.merged + sizes.adapter);
  plan.set_disk_bytes(DiskSpaceFor(spec, sizes, {0, INT32_MAX}, 0).most);
}

void EstimateSpeed(const ModelDescription& model, const v1::JobSpec& spec,
                   const Hardware& hardware, v1::Plan& plan) {
  const Workload work = WorkloadOf(spec);
  const StepOps ops = CountStepOps(model, work);
  plan.set_flops_per_step((FlopsOf(ops.teacher) + FlopsOf(ops.forward) +
                           FlopsOf(ops.classifier) + FlopsOf(ops.backward)) /
                          static_cast<double>(work.micro_batch_size) *
                          spec.training().global_batch_size() *
                          work.context_parallel);
  plan.set_wire_bytes_per_step(
      WireBytesPerStep(model, work) +
      std::round(ops.exchanges.sent_bytes /
                 static_cast<double>(work.micro_batch_size) *
                 static_cast<double>(work.batch_size)));
  const StepSpeeds speeds = AssumedSpeeds(ops, work, hardware);
  plan.set_assumed_flops(AssumedFlops(hardware, work));
  plan.set_assumed_link_bytes_per_second(speeds.all.bytes_per_second);
  *plan.mutable_with_overlap() = EstimateStep(model, work, true, speeds);
  *plan.mutable_without_overlap() = EstimateStep(model, work, false, speeds);
  plan.set_estimated_step_seconds(
      (spec.tuning().overlap() ? plan.with_overlap() : plan.without_overlap())
          .step_seconds());
}

std::string DescribeShortage(const v1::Plan& plan, const Hardware& hardware) {
  const auto bytes = [](double count) {
    return FormatBytes(std::llround(count));
  };
  if (plan.bytes_per_worker() > plan.available_bytes_per_worker())
    return fmt::format("each worker needs {} and has {}",
                       bytes(plan.bytes_per_worker()),
                       bytes(plan.available_bytes_per_worker()));
  return fmt::format(
      "each worker must offload {} of activations, and its node has room for "
      "{}",
      bytes(plan.offloaded_bytes_per_worker()),
      bytes(OffloadRoom(hardware, plan.workers())));
}

// At the spec's own degree of context parallelism.
bool ChooseLayoutAtDegree(const ModelDescription& model, v1::JobSpec& spec,
                          const Hardware& hardware) {
  constexpr double kShareLeftFree = 0.03;
  Hardware smaller = hardware;
  smaller.memory_bytes *= 1 - kShareLeftFree;
  const v1::JobSpec given = spec;
  const auto choose = [&](const Hardware& within, Savings savings) {
    spec = given;
    return ChooseLayout(model, spec, within, savings);
  };
  return choose(smaller, Savings::kAsGiven) ||
         choose(hardware, Savings::kAsGiven) ||
         choose(smaller, Savings::kAny) || choose(hardware, Savings::kAny);
}

// Whether it is worth showing as the smallest layout of a job that fits none.
bool IsMuchSmaller(const ModelDescription& model, const v1::JobSpec& split,
                   const v1::JobSpec& whole) {
  const auto bytes = [&](const v1::JobSpec& spec) {
    return WorkerPlan(model, WorkloadOf(spec)).bytes();
  };
  return bytes(split) < bytes(whole) / 10 * 9;
}

}  // namespace

bool ChooseRoomyLayout(const ModelDescription& model, v1::JobSpec& spec,
                       const Hardware& hardware) {
  const v1::JobSpec given = spec;
  if (ChooseLayoutAtDegree(model, spec, hardware)) return true;
  if (given.tuning().has_context_parallel()) return false;
  const int workers = given.resources().workers();
  std::optional<double> best_seconds;
  // Each smaller degree takes more memory.
  for (int degree = workers; degree > 1; --degree) {
    if (workers % degree != 0) continue;
    v1::JobSpec split = given;
    split.mutable_tuning()->set_context_parallel(degree);
    if (!ChooseLayoutAtDegree(model, split, hardware)) {
      if (!best_seconds && IsMuchSmaller(model, split, spec)) spec = split;
      break;
    }
    const double seconds = EstimatedSeconds(model, split, hardware);
    if (best_seconds && seconds > *best_seconds) continue;
    best_seconds = seconds;
    spec = split;
  }
  return best_seconds.has_value();
}

void PlanWholeJob(const v1::JobSpec& spec, int steps, v1::Plan& plan) {
  const int to_take = std::max(0, steps - spec.branch_from().step());
  plan.set_steps(to_take);
  plan.set_estimated_job_seconds(to_take * plan.estimated_step_seconds());
  const double adapter = AdapterBytes(spec, plan.trained_parameters());
  const DiskSizes sizes{plan.checkpoint_bytes(), plan.export_bytes() - adapter,
                        adapter};
  plan.set_disk_bytes(
      DiskSpaceFor(spec, sizes, {steps - to_take, steps}, 0).most);
}

DiskSizes PlanDiskSizes(const v1::ResolvedJob& job) {
  const ModelDescription model(job);
  return CountDiskSizes(model, job.spec(),
                        PlanMemory(model, WorkloadOf(job.spec())));
}

v1::Plan FitJob(v1::ResolvedJob& job, const Hardware& hardware) {
  v1::JobSpec& spec = *job.mutable_spec();
  if (!hardware.shared)
    spec.mutable_resources()->set_device(v1::ResourcesSpec::DEVICE_CUDA);
  const v1::JobSpec given = spec;
  const ModelDescription model(job);
  v1::Plan plan;
  plan.set_fits(ChooseRoomyLayout(model, spec, hardware));
  const Workload work = WorkloadOf(spec);
  CountMemory(model, spec, hardware, plan);
  plan.set_parameters(static_cast<double>(model.ParameterCount()));
  plan.set_trained_parameters(
      static_cast<double>(model.TrainedParameterCount()));
  if (model.teacher)
    plan.set_teacher_parameters(
        static_cast<double>(model.teacher->ParameterCount()));
  plan.set_hardware(hardware.name);
  plan.set_workers(work.workers);
  plan.set_micro_batch_size(spec.training().micro_batch_size());
  plan.set_sharding(spec.tuning().sharding());
  plan.set_shard_group(work.shard_group);
  plan.set_context_parallel(work.context_parallel);
  plan.set_recompute(spec.tuning().recompute());
  plan.set_offload(spec.tuning().offload());
  plan.set_tile_tokens(spec.tuning().tile_tokens());
  plan.set_tokens_per_step(static_cast<double>(
      spec.training().global_batch_size() * work.whole_length()));
  EstimateSpeed(model, spec, hardware, plan);
  if (spec.training().has_steps())
    PlanWholeJob(spec, spec.training().steps(), plan);
  if (work.fp8 && !hardware.has_fp8) {
    plan.set_fits(false);
    plan.set_advice(
        fmt::format("training.precision is fp8, which needs a GPU of compute "
                    "capability 8.9 or later, such as an H100, L40S or RTX "
                    "4090. {} has no FP8 Tensor Cores. Use bf16.",
                    hardware.name));
  } else if (!plan.fits()) {
    plan.set_advice(fmt::format("The job does not fit in memory: {}. {}",
                                DescribeShortage(plan, hardware),
                                Remedy(job, given, hardware)));
  }
  return plan;
}

}  // namespace lockstep
