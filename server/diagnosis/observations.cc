#include "server/diagnosis/observations.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

using internal::GpuReading;

constexpr size_t kStepsKept = 100;
constexpr int kReadingsInMean = 30;
constexpr double kSecondsBetweenBaselines = 300;

float Plausible(double value) {
  return value > 0 && value < 1e30 ? static_cast<float>(value) : 0;
}

StepSample SampleOf(const v1::StepMetrics& step) {
  StepSample sample{
      .data_wait = Plausible(step.data_wait_seconds()),
      .forward = Plausible(step.forward_seconds()),
      .backward = Plausible(step.backward_seconds()),
      .exposed = Plausible(step.exposed_communication_seconds()),
      .optimizer = Plausible(step.optimizer_seconds()),
      .checkpoint = Plausible(step.checkpoint_seconds()),
      .validation = Plausible(step.validation_seconds()),
      .communication = Plausible(step.communication_seconds()),
      .sent_bytes = Plausible(step.communication_bytes()),
      .tokens = Plausible(step.tokens()),
      .input_tokens =
          Plausible(std::max(step.input_tokens(), step.pair_tokens())),
      .loss_scale = Plausible(step.loss_scale()),
      .effective_experts = Plausible(step.effective_experts_min()),
      .skipped = step.skipped()};
  const float parts = sample.data_wait + sample.work() + sample.exposed +
                      sample.checkpoint + sample.validation;
  sample.wall = std::max({Plausible(step.step_seconds()), parts, 1e-9F});
  sample.idle = sample.wall - parts;
  return sample;
}

void FollowClocks(const GpuReading& gpu, GpuTrend& trend) {
  if (!gpu.has_throttles() || !gpu.has_sm_hertz() || gpu.max_sm_hertz() <= 0)
    return;
  const auto held_by = [&](uint64_t reasons) {
    return (gpu.throttles() & reasons) != 0;
  };
  // A hardware slowdown is for heat unless the brake is on.
  const bool hot =
      held_by(GpuReading::SOFTWARE_THERMAL | GpuReading::HARDWARE_THERMAL) ||
      (held_by(GpuReading::HARDWARE_SLOWDOWN) &&
       !held_by(GpuReading::POWER_BRAKE));
  const bool capped = held_by(GpuReading::POWER_CAP | GpuReading::POWER_BRAKE);
  const double loss =
      std::clamp(1 - gpu.sm_hertz() / gpu.max_sm_hertz(), 0.0, 1.0);
  trend.thermal_loss.Add(hot ? loss : 0);
  trend.power_loss.Add(capped && !hot ? loss : 0);
}

void FollowProcesses(const v1::Job& job, const v1::Worker& worker,
                     const GpuReading& gpu, GpuTrend& trend) {
  trend.strangers.clear();
  trend.worker_is_unknown = true;
  double busiest = 0;
  double share = 0;
  for (const GpuReading::Process& process : gpu.processes()) {
    if (process.pid() == worker.pid()) trend.worker_is_unknown = false;
    if (process.pid() == worker.pid() ||
        std::ranges::any_of(job.workers(), [&](const v1::Worker& peer) {
          return peer.pid() == process.pid() && peer.node() == worker.node();
        }))
      continue;
    trend.strangers.push_back(process);
    // Busy processes take turns, so one that is not measured may take its part.
    const double use = process.has_utilization() ? process.utilization()
                                                 : 1.0 / gpu.processes_size();
    share += use;
    busiest = std::max(busiest, use);
  }
  if (std::ssize(trend.strangers) <= (trend.worker_is_unknown ? 1 : 0)) {
    trend.strangers.clear();
    trend.strangers_share = {};
    return;
  }
  trend.strangers_share.Add(share - (trend.worker_is_unknown ? busiest : 0));
}

}  // namespace

void RecentMean::Add(double value) {
  if (!std::isfinite(value)) return;
  count_ = std::min(count_ + 1, kReadingsInMean);
  mean_ += (value - mean_) / count_;
}

void Observations::HearStep(int rank, const v1::StepMetrics& step) {
  Rank& history = ranks_[rank];
  const int previous = std::exchange(history.last_step, step.step());
  if (step.step() != int64_t{previous} + 1) history.steps.clear();
  if (previous == 0) return;  // The first step warms up.
  const StepSample& sample = history.steps.emplace_back(SampleOf(step));
  if (history.steps.size() > kStepsKept) history.steps.pop_front();
  if (rank != 0) return;
  ++totals_.steps;
  totals_.seconds += sample.wall;
  totals_.sent_bytes += sample.sent_bytes;
  totals_.checkpoint_stalls += sample.checkpoint > 0 ? 1 : 0;
  totals_.checkpoint_seconds += sample.checkpoint;
  totals_.validations += sample.validation > 0 ? 1 : 0;
  totals_.validation_seconds += sample.validation;
}

std::optional<double> Observations::HearNode(
    const v1::Job& job, int rank, const internal::Telemetry& telemetry) {
  const v1::Worker& worker = job.workers(rank);
  // What a GPU does while the job starts or saves says nothing of its steps.
  const bool stepping = ranks_[rank].last_step > 0 &&
                        ranks_[rank].last_step != job.total_steps() &&
                        job.state() == v1::Job::RUNNING;
  if (stepping) HearPorts(worker.node(), telemetry);
  const auto gpu =
      std::ranges::find(telemetry.gpus(), worker.gpu(), &GpuReading::uuid);
  GpuTrend& trend = ranks_[rank].gpu;
  const double seconds = telemetry.seconds() - trend.latest_seconds;
  if (gpu == telemetry.gpus().end() || seconds <= 0) return std::nullopt;
  std::optional<double> joules;
  if (gpu->has_joules() && trend.latest.has_joules())
    joules = std::max(0.0, gpu->joules() - trend.latest.joules());
  trend.latest_seconds = telemetry.seconds();
  if (!stepping) {
    if (gpu->has_joules()) trend.latest.set_joules(gpu->joules());
    return joules;
  }
  trend.latest = *gpu;
  if (joules) trend.watts.Add(*joules / seconds);
  if (gpu->has_utilization()) trend.utilization.Add(gpu->utilization());
  FollowClocks(*gpu, trend);
  FollowProcesses(job, worker, *gpu, trend);
  return joules;
}

void Observations::HearPorts(const std::string& node,
                             const internal::Telemetry& telemetry) {
  const auto [entry, first] = nodes_.try_emplace(node);
  NodeTrend& trend = entry->second;
  if (!first && telemetry.seconds() <= trend.latest.telemetry.seconds()) return;
  trend.latest = {telemetry, totals_.steps, totals_.sent_bytes};
  trend.latest.telemetry.mutable_gpus()->DeleteSubrange(0,
                                                        telemetry.gpus_size());
  if (first) trend.baseline = trend.next_baseline = trend.latest;
  if (telemetry.seconds() - trend.next_baseline.telemetry.seconds() >
      kSecondsBetweenBaselines)
    trend.baseline = std::exchange(trend.next_baseline, trend.latest);
}

}  // namespace lockstep
