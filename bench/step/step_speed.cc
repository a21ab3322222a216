// step-speed[-cuda] PRESET SEQUENCES LENGTH [TUNING]
// One worker's whole BF16 step on random tokens: tokens a second, then where
// the time goes. TUNING is a TuningSpec in protobuf's text format.
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "base/logging.h"
#include "base/machine.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "bench/step/timing_device.h"
#include "comm/gloo_communicator.h"
#include "config/fit.h"
#include "config/resolve.h"
#include "server/agent/gpus.h"
#include "worker/backend.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

class NoPeers final : public Rendezvous {
 public:
  absl::Status Put(const std::string& /*key*/,
                   const std::string& /*value*/) override {
    return absl::InternalError("a lone rank has no one to meet");
  }
  absl::StatusOr<std::string> Get(const std::string& key) override {
    return Put(key, "");
  }
};

// As spread as a real start, since zeros would draw less power and run faster,
// but quick to make.
absl::Status QuickWeights(const Parameter& parameter, Range elements,
                          float* out) {
  Random random(parameter.extent.begin + elements.begin);
  for (int64_t i = 0; i < elements.size(); ++i)
    out[i] = parameter.is_matrix
                 ? static_cast<float>(0.07 * (random.Uniform() - 0.5))
             : parameter.name.ends_with(".bias") ? 0
                                                 : 1;
  return absl::OkStatus();
}

// The seconds of each of `steps` steps, in order. `before_each` is called
// first.
absl::StatusOr<std::vector<double>> TimeSteps(
    const v1::ResolvedJob& job, Device& device, int steps,
    const std::function<void()>& before_each) {
  NoPeers nobody;
  ASSIGN_OR_RETURN(const auto alone, ConnectGloo({}, nobody));
  ASSIGN_OR_RETURN(const auto trainer,
                   Trainer::Create(job, device, *alone, [] { return false; }));
  RETURN_IF_ERROR(trainer->Load({.master = QuickWeights}, {}));
  const Workload work = WorkloadOf(job.spec());
  const int64_t tokens = work.batch_size * work.sequence_length;
  ASSIGN_OR_RETURN(const Memory staging, device.AllocateStaging(12 * tokens));
  const Batch batch{
      SequenceArrays::Over(reinterpret_cast<int32_t*>(staging.get()), tokens),
      work.batch_size, tokens, work.batch_size};
  Random random(1);
  std::vector<double> seconds;
  while (std::ssize(seconds) < steps) {
    for (int64_t i = 0; i < tokens; ++i) {
      for (int32_t* ids : {batch.data.tokens, batch.data.targets})
        ids[i] = static_cast<int32_t>(
            random.Between(0, job.shape().vocab_size() - 1));
      batch.data.positions[i] = static_cast<int32_t>(i % work.sequence_length);
    }
    before_each();
    const Stopwatch stopwatch;
    ASSIGN_OR_RETURN(const StepResult result, trainer->Step(batch, 1e-4));
    seconds.push_back(stopwatch.Seconds());
    if (result.skipped)
      return absl::InternalError("The gradients are not finite.");
  }
  return seconds;
}

void PrintSpeed(const v1::ResolvedJob& job, const v1::Plan& plan,
                const Hardware& hardware, std::vector<double> seconds) {
  seconds.erase(seconds.begin());
  std::ranges::sort(seconds);
  const double median = seconds[seconds.size() / 2];
  const double rate = plan.tokens_per_step() / median;
  const v1::ModelShape& shape = job.shape();
  const double flops =
      rate * 6 *
      (plan.parameters() + 1.0 * shape.layers() * shape.width() *
                               job.spec().data().sequence_length());
  fmt::print("lockstep: {:.0f} tokens/s, {:.4g} TFLOP/s by 6N + 6LdT, {}\n",
             rate, flops / 1e12,
             hardware.known_model
                 ? fmt::format("MFU {:.1f}% of {:.0f}",
                               100 * flops / hardware.half_flops,
                               hardware.half_flops / 1e12)
                 : "no MFU as the peak is unknown");
  fmt::print(
      "  median {:.1f} ms of {} steps ({:.1f} to {:.1f}), micro-batches of "
      "{}\n",
      1e3 * median, seconds.size(), 1e3 * seconds.front(), 1e3 * seconds.back(),
      plan.micro_batch_size());
  std::fflush(stdout);
}

void PrintCosts(const std::map<std::string, OpCost>& costs) {
  std::vector<std::pair<std::string, OpCost>> rows(costs.begin(), costs.end());
  std::ranges::sort(rows, {},
                    [](const auto& row) { return -row.second.seconds; });
  double total = 0;
  for (const auto& row : rows) total += row.second.seconds;
  fmt::print("  {:34}{:>6}{:>10}{:>7}{:>9}{:>9}\n", "op", "calls", "ms",
             "share", "GB/s", "TFLOP/s");
  for (const auto& [label, cost] : rows) {
    fmt::print("  {:34}{:6}{:10.2f}{:6.1f}%{:9.1f}{:>9}\n", label, cost.calls,
               1e3 * cost.seconds, 100 * cost.seconds / total,
               cost.bytes / cost.seconds / 1e9,
               cost.flops > 0
                   ? fmt::format("{:.4g}", cost.flops / cost.seconds / 1e12)
                   : "");
  }
}

absl::StatusOr<v1::ResolvedJob> JobFrom(
    const std::vector<std::string>& arguments) {
  v1::JobSpec spec;
  if (arguments.size() < 4 ||
      !google::protobuf::TextFormat::ParseFromString(
          fmt::format(R"(model {{preset: "{}"}} output_dir: "/unused"
              training {{steps: 1 global_batch_size: {}}} tuning {{{}}}
              data {{train {{path: "/unused.bin"}} sequence_length: {}}})",
                      arguments[1], arguments[2],
                      arguments.size() > 4 ? arguments[4] : "", arguments[3]),
          &spec)) {
    return InvalidArgument("Usage: {} PRESET SEQUENCES LENGTH [TUNING]",
                           arguments[0]);
  }
  ASSIGN_OR_RETURN(Resolution resolution,
                   ResolveJob(spec, ResolveFor::kPlanning));
  resolution.job.add_train_files()->add_paths("/unused.bin");
  return resolution.job;
}

absl::Status Measure(const std::vector<std::string>& arguments) {
  ASSIGN_OR_RETURN(v1::ResolvedJob job, JobFrom(arguments));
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
  RETURN_IF_ERROR(backend->Prepare(job, "").status());
  ASSIGN_OR_RETURN(
      const std::vector<double> seconds,
      TimeSteps(job, backend->device(), hardware.shared ? 4 : 8, [] {}));
  PrintSpeed(job, plan, hardware, seconds);

  TimingDevice timed(backend->device());
  RETURN_IF_ERROR(
      TimeSteps(job, timed, 2, [&] { timed.TakeCosts(); }).status());
  PrintCosts(timed.TakeCosts());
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
