// step-speed[-cuda] MODEL SEQUENCES LENGTH [CHANGES [TRAINED_SHARE]]
// One worker's whole step on random tokens: tokens a second, then each op's
// time against its bound.
#include <algorithm>
#include <cstdlib>

#include "base/logging.h"
#include "base/machine.h"
#include "bench/step/cpu_ceilings.h"
#include "bench/step/lone_step.h"
#include "bench/step/timing_device.h"
#include "config/spec_fields.h"
#include "fit/fit.h"
#include "fit/step_ops.h"
#include "server/agent/gpus.h"
#include "worker/backend.h"

namespace lockstep {
namespace {

void PrintSpeed(const LoneJob& lone, const v1::Plan& plan,
                const Hardware& hardware, std::vector<double> seconds) {
  seconds.erase(seconds.begin());
  std::ranges::sort(seconds);
  const double median = seconds[seconds.size() / 2];
  const double rate = plan.tokens_per_step() / median;
  const UsefulFlops useful(ModelDescription(lone.job),
                           WorkloadOf(lone.job.spec()), plan.tokens_per_step(),
                           lone.trained_share * plan.tokens_per_step());
  const double flops = useful.all / median;
  const double peak = useful.PeakGiven(hardware.half_flops);
  fmt::print("lockstep: {:.0f} tokens/s, {:.4g} TFLOP/s, {}\n", rate,
             flops / 1e12,
             hardware.known_model ? fmt::format("MFU {:.1f}% of {:.0f}",
                                                100 * flops / peak, peak / 1e12)
                                  : "no MFU as the peak is unknown");
  fmt::print(
      "  median {:.1f} ms of {} steps ({:.1f} to {:.1f}), micro-batches of "
      "{}, recompute: {}\n",
      1e3 * median, seconds.size(), 1e3 * seconds.front(), 1e3 * seconds.back(),
      plan.micro_batch_size(), SpellEnum(plan.recompute()));
  std::fflush(stdout);
}

// The op that loses the most time against its bound comes first.
void PrintCosts(const std::map<std::string, OpCost>& costs,
                const Roofline& roofline) {
  std::vector<std::pair<std::string, OpCost>> rows(costs.begin(), costs.end());
  std::ranges::sort(rows, {}, [&](const auto& row) {
    return roofline.SecondsFor(row.second) - row.second.seconds;
  });
  double total = 0;
  double least = 0;
  for (const auto& [label, cost] : rows) {
    total += cost.seconds;
    least += roofline.SecondsFor(cost);
  }
  fmt::print(
      "  the ops take {:.1f} ms, and their bounds at {:.4g} TFLOP/s and {:.0f} "
      "GB/s {:.1f} ms\n",
      1e3 * total, roofline.flops / 1e12, roofline.bytes_per_second / 1e9,
      1e3 * least);
  fmt::print("  {:32}{:>6}{:>9}{:>9}{:>9}{:>9}{:>9}{:>9}\n", "op", "calls",
             "ms", "bound", "by", "lost", "GB/s", "TFLOP/s");
  for (const auto& [label, cost] : rows) {
    const double bound = roofline.SecondsFor(cost);
    fmt::print(
        "  {:32}{:6}{:9.2f}{:9.2f}{:>9}{:8.1f}%{:9.1f}{:>9}\n", label,
        cost.calls, 1e3 * cost.seconds, 1e3 * bound,
        roofline.ComputeBound(cost) ? "compute" : "memory",
        100 * (cost.seconds - bound) / total, cost.bytes / cost.seconds / 1e9,
        cost.flops > 0 ? fmt::format("{:.4g}", cost.flops / cost.seconds / 1e12)
                       : "");
  }
}

// A CPU's is measured, and a GPU's is its data sheet's.
Roofline RooflineOf(const Hardware& hardware, DType compute) {
  if (!hardware.shared) return NominalRoofline(hardware, compute);
  const CpuCeilings ceilings = MeasureCpuCeilings(UsableCores());
  return {.flops = compute == DType::kBF16
                       ? ceilings.bf16_flops.value_or(ceilings.fp32_flops)
                       : ceilings.fp32_flops,
          .bytes_per_second = ceilings.bytes_per_second};
}

absl::Status Measure(const std::vector<std::string>& arguments) {
  ASSIGN_OR_RETURN(LoneJob lone, JobFrom(arguments));
  v1::ResolvedJob& job = lone.job;
  internal::WorkerTask task;
  task.mutable_self_test()->set_threads(UsableCores());
  Hardware hardware = CpuNode(PhysicalMemoryBytes(), 1);
  if (arguments[0].ends_with("-cuda")) {
    const GpuInventory found = FindGpus();
    if (found.usable.empty()) return FailedPrecondition("{}", found.problem);
    internal::GpuAssignment& gpus = *task.mutable_self_test()->mutable_gpus();
    *gpus.add_gpus() = found.usable[0];
    for (const auto& [name, value] : WorkerEnvironment(gpus))
      setenv(name.c_str(), value.c_str(), 1);
    hardware = GpuNode(found.usable[0], 1);
  }
  const v1::Plan plan = FitJob(job, hardware);
  if (!plan.fits()) return FailedPrecondition("{}", plan.advice());
  ASSIGN_OR_RETURN(const auto backend, OpenBackend(task));
  fmt::print("{}, {} x {} tokens a step, on {}\n", arguments[1], arguments[2],
             arguments[3], backend->device().Description());
  std::fflush(stdout);
  Preparation preparation;
  RETURN_IF_ERROR(backend->Prepare(job, preparation));
  const bool long_steps = hardware.shared || plan.estimated_step_seconds() > 2;
  ASSIGN_OR_RETURN(const std::vector<double> seconds,
                   TimeSteps(lone, backend->device(), long_steps ? 4 : 8,
                             /*load_weights=*/true, [] {}));
  PrintSpeed(lone, plan, hardware, seconds);

  TimingDevice timed(backend->device());
  RETURN_IF_ERROR(TimeSteps(lone, timed, 2, /*load_weights=*/true, [&] {
                    timed.TakeCosts();
                  }).status());
  PrintCosts(timed.TakeCosts(),
             RooflineOf(hardware, WorkloadOf(job.spec()).compute));
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  lockstep::SetUpLogging("bench", lockstep::LogLevel::kInfo);
  const absl::Status status = lockstep::Measure({argv, argv + argc});
  if (!status.ok())
    fmt::print(stderr, "error: {}\n", lockstep::MessageOf(status));
  return status.ok() ? 0 : 1;
}
