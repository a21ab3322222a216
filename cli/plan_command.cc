#include <algorithm>
#include <cmath>

#include "base/file_stamp.h"
#include "base/machine.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/local_devices.h"
#include "cli/local_sizing.h"
#include "cli/terminal.h"
#include "config/defaults.h"
#include "config/job_file.h"
#include "config/resolve.h"
#include "config/spec_fields.h"
#include "data/job_data.h"
#include "fit/fit.h"
#include "proto/message_io.h"
#include "proto/step_size.h"

namespace lockstep::cli {
namespace {

std::string DescribeRecompute(const v1::Plan& plan) {
  std::string text = SpellEnum(plan.recompute());
  if (plan.tile_tokens() > 0)
    text += fmt::format(", in tiles of {} tokens", plan.tile_tokens());
  if (plan.offload() == v1::TuningSpec::OFFLOAD_ACTIVATIONS)
    text += ", with activations offloaded";
  return text;
}

std::string DescribeSharing(const v1::Plan& plan) {
  if (plan.context_parallel() == 1) return "";
  return fmt::format(", {} to a sequence (context_parallel)",
                     plan.context_parallel());
}

std::string DescribeHostMemory(const v1::Plan& plan) {
  std::string text = FormatBytes(std::llround(plan.host_bytes_per_worker())) +
                     " more for each worker";
  if (const double pinned = plan.offloaded_bytes_per_worker(); pinned > 0)
    text += fmt::format(", of which {} is pinned for activations",
                        FormatBytes(std::llround(pinned)));
  return text;
}

std::string Describe(const v1::Plan& plan, const v1::ResolvedJob& job) {
  const auto bytes = [](double count) {
    return FormatBytes(std::llround(count));
  };
  const v1::Plan::Memory& memory = plan.memory();
  const v1::JobSpec& spec = job.spec();
  const bool overlap = spec.tuning().overlap();
  const bool grouped =
      plan.shard_group() > 1 && plan.shard_group() < plan.workers();
  const auto step = [&](const v1::Plan::StepEstimate& estimate) {
    const double seconds = estimate.step_seconds();
    std::string text =
        fmt::format("{:.3g}s, or {} tokens/s", seconds,
                    FormatCount(plan.tokens_per_step() / seconds));
    if (plan.workers() == 1) return text;
    return fmt::format(
        "{}; {:.1f}% of it waits for communication", text,
        100 * estimate.exposed_communication_seconds() / seconds);
  };
  std::vector<std::vector<std::string>> rows = {
      {"model", fmt::format("{}, {} parameters, {}", job.shape().family(),
                            FormatCount(plan.parameters()),
                            SpellEnum(spec.training().precision()))},
      {"trained", FormatCount(plan.trained_parameters()) + " parameters"},
      {"hardware", fmt::format("{} on {}", Plural(plan.workers(), "worker"),
                               plan.hardware()) +
                       DescribeSharing(plan)},
      {"step", DescribeBatch(spec)},
      {"learning rate", DescribeRates(spec)},
      {"micro_batch_size", std::to_string(plan.micro_batch_size())},
      {"sharding",
       SpellEnum(plan.sharding()) +
           (grouped ? fmt::format(", in groups of {}", plan.shard_group())
                    : "")},
      {"recompute", DescribeRecompute(plan)},
      {},
      {"memory a worker",
       fmt::format("{} of {}: {}", bytes(plan.bytes_per_worker()),
                   bytes(plan.available_bytes_per_worker()),
                   plan.fits() ? "fits" : "does not fit")},
      {"  weights", bytes(memory.weights())},
      {"  gradients", bytes(memory.gradients())},
      {"  optimizer", bytes(memory.optimizer())},
      {"  activations", bytes(memory.activations())},
      {"  logits", bytes(memory.logits())},
      {"  runtime", bytes(memory.runtime())},
      {"host memory", DescribeHostMemory(plan)},
      {"disk",
       fmt::format("up to {}: {} a checkpoint, and {} an export",
                   bytes(plan.disk_bytes()), bytes(plan.checkpoint_bytes()),
                   bytes(plan.export_bytes()))},
      {},
      {"FLOPs a step", fmt::format("{:.3g}", plan.flops_per_step())},
      {"sent a step", bytes(plan.wire_bytes_per_step()) + " by each worker"},
      {},
      {"estimates",
       fmt::format("not measurements: for {:.3g} TFLOP/s and {:.4g} Gbit/s a "
                   "worker",
                   plan.assumed_flops() / 1e12,
                   8 * plan.assumed_link_bytes_per_second() / 1e9)},
      {"  step time",
       step(overlap ? plan.with_overlap() : plan.without_overlap())},
  };
  if (job.has_teacher()) {
    const auto before = [&](const std::string& name) {
      return std::ranges::find_if(rows, [&](const auto& row) {
        return !row.empty() && row.front() == name;
      });
    };
    rows.insert(
        before("hardware"),
        {"teacher",
         fmt::format("{}, {} parameters", job.teacher().shape().family(),
                     FormatCount(plan.teacher_parameters()))});
    rows.insert(before("  runtime"), {"  teacher", bytes(memory.teacher())});
  }
  if (plan.workers() > 1) {
    rows.push_back(
        {overlap ? "  without overlap" : "  with overlap",
         step(overlap ? plan.without_overlap() : plan.with_overlap())});
  }
  rows.push_back(
      {"  whole job",
       plan.has_steps()
           ? fmt::format("{} for {}, without validation",
                         FormatSeconds(plan.estimated_job_seconds()),
                         Plural(plan.steps(), "step"))
           : "unknown, since its data was not counted. Set training.steps "
             "to see it"});
  return FormatTable(rows);
}

// Of a job in epochs. A plan must be quick and need no data, so this counts
// only what is on this machine, and little text. The tokens stay in the cache.
std::optional<int> CountSteps(const JobFile& file, const v1::JobSpec& fitted) {
  constexpr uintmax_t kMostTextBytes = 256 << 20;
  const auto is_on_hub = [](const v1::DataSource& source) {
    return !source.hub().empty();
  };
  const v1::JobSpec& spec = file.spec();
  if (std::ranges::any_of(spec.data().train(), is_on_hub) ||
      std::ranges::any_of(spec.data().validation(), is_on_hub))
    return std::nullopt;
  absl::StatusOr<Resolution> found = ResolveJob(spec, ResolveFor::kTraining);
  if (!found.ok()) return std::nullopt;
  v1::ResolvedJob& job = found->job;
  *job.mutable_spec() = fitted;
  job.mutable_spec()->mutable_data()->clear_validation();
  job.clear_validation_files();
  uintmax_t bytes = 0;
  for (const v1::ResolvedJob::Files& files : job.train_files()) {
    for (const std::string& path : files.paths()) {
      bytes += FileStamp::Of(path).value_or(FileStamp()).size;
    }
  }
  if (bytes > kMostTextBytes && !ReadsOnlyTokenShards(job)) return std::nullopt;
  const absl::StatusOr<JobData> data =
      OpenJobData(job, {.text = TextSettingsOf(job, found->model_dir),
                        .threads = UsableCores(),
                        .verify_shards = false});
  if (!data.ok()) return std::nullopt;
  const absl::StatusOr<JobLength> length = LengthOf(fitted, *data->train);
  return length.ok() ? std::optional(length->steps()) : std::nullopt;
}

// The job as `run` would size it. A plan needs no data and downloads none, so
// without it the job has the usual length and batch.
absl::StatusOr<Resolution> ResolveForPlan(const JobFile& file,
                                          const Hardware& hardware) {
  ASSIGN_OR_RETURN(Resolution unsized,
                   ResolveJobFile(file, ResolveFor::kPlanning));
  if (!LeavesSizeOpen(unsized.job)) return unsized;
  const auto is_local = [](const v1::DataSource& source) {
    return source.hub().empty();
  };
  const v1::DataSpec& data = file.spec().data();
  std::string reason = "A plan downloads no data.";
  if (std::ranges::all_of(data.train(), is_local) &&
      std::ranges::all_of(data.validation(), is_local)) {
    absl::StatusOr<Resolution> sized =
        ResolveJobFile(file, ResolveFor::kTraining);
    const absl::Status status =
        sized.ok()
            ? SizeLocally(sized->job,
                          {.text = TextSettingsOf(sized->job, sized->model_dir),
                           .threads = UsableCores()},
                          hardware)
            : sized.status();
    if (status.ok()) return sized;
    reason = MessageOf(status);
  }
  PrintRemark(fmt::format(
      "The job's data will decide its length or batch, and this plan assumes "
      "{}. {}",
      DescribeBatch(unsized.job.spec()), reason));
  return unsized;
}

}  // namespace

absl::Status Plan(const JobArguments& job, const PlanArguments& options,
                  bool json) {
  ASSIGN_OR_RETURN(JobFile file, JobFile::Read(job.file, job.overrides));
  ASSIGN_OR_RETURN(Hardware hardware, options.gpu.empty()
                                          ? LocalHardware(file)
                                          : NamedGpu(options.gpu));
  hardware.measured_flops = options.tflops * 1e12;
  hardware.measured_link_bytes_per_second = options.link_gbps * 1e9 / 8;
  ASSIGN_OR_RETURN(Resolution resolution, ResolveForPlan(file, hardware));
  v1::Plan plan = FitJob(resolution.job, hardware);
  const v1::JobSpec& spec = resolution.job.spec();
  if (!plan.has_steps()) {
    if (const std::optional<int> steps = CountSteps(file, spec))
      PlanWholeJob(spec, *steps, plan);
  }
  if (const int batch = spec.training().global_batch_size();
      plan.workers() / plan.context_parallel() > batch)
    PrintRemark(fmt::format(
        "{} would have nothing to compute, since training.global_batch_size is "
        "{}. Raise it or tuning.context_parallel, or lower resources.workers.",
        Plural(plan.workers() - batch * plan.context_parallel(), "worker"),
        batch));
  PrintResult(json ? ToJson(plan, JsonLayout::kIndented)
                   : Describe(plan, resolution.job));
  return plan.fits() ? absl::OkStatus()
                     : FailedPrecondition("{}", plan.advice());
}

}  // namespace lockstep::cli
