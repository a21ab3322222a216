// What slows a job even on sound machines and links.
#include <cmath>

#include "base/units.h"
#include "model/layer_spec.h"
#include "server/diagnosis/inquiry.h"

namespace lockstep {
namespace {

double ComputeShare(const Inquiry& inquiry) {
  return inquiry.table.ShareOf(inquiry.table.Mean(0, &StepSample::compute));
}

// A wait for data costs nothing while a slower rank is still at work.
void CheckInput(Inquiry& inquiry) {
  const StepTable& table = inquiry.table;
  StepSeries lost = table.Most(
      [](const StepSample& step) { return step.work() + step.data_wait; });
  const StepSeries fed = table.Most(&StepSample::work);
  for (int step = 0; step < table.steps(); ++step) lost[step] -= fed[step];
  if (table.LastingShareOf(lost) < kShareWorthReporting) return;
  std::vector<double> waits(table.ranks());
  for (int rank = 0; rank < table.ranks(); ++rank)
    waits[rank] = table.Mean(rank, &StepSample::data_wait);
  const double longest = std::ranges::max(waits);
  std::vector<int> starved;
  for (int rank = 0; rank < table.ranks(); ++rank) {
    if (waits[rank] >= longest / 2) starved.push_back(rank);
  }
  std::ranges::stable_sort(starved, std::greater(),
                           [&](int rank) { return waits[rank]; });
  inquiry.Blame(
      inquiry.Report(
          v1::Finding::STARVED_INPUT, table.ShareOf(MeanOf(lost)),
          "Data comes too slowly to " + inquiry.Describe(starved),
          fmt::format("Rank {} waits {} a step for its batch.", starved[0],
                      FormatDuration(longest)),
          inquiry.spec.training().has_policy()
              ? "The job waits for its sampler. Give that more devices, or "
                "sample the next step while this one trains."
              : "Put the files of data.train, or for text LOCKSTEP_CACHE_DIR, "
                "on "
                "faster storage, and leave the node cores and memory for "
                "reading."),
      starved);
}

// Gaps inside a phase are counted in it, and only NVML sees them.
std::optional<double> ShareWithoutKernels(const Inquiry& inquiry) {
  double least = 1;
  for (int rank = 0; rank < inquiry.table.ranks(); ++rank) {
    const RecentMean& busy = inquiry.observations.ranks()[rank].gpu.utilization;
    if (!busy.known()) return std::nullopt;
    const double waits = inquiry.table.Mean(rank, [](const StepSample& step) {
      return step.data_wait + step.checkpoint + step.exposed;
    });
    least = std::min(least, 1 - busy.value() - inquiry.table.ShareOf(waits));
  }
  return least;
}

// Gaps on only some ranks make them stragglers.
void CheckGaps(Inquiry& inquiry) {
  constexpr double kLeastShare = 0.15;
  const StepTable& table = inquiry.table;
  const StepSeries idle = table.Least(&StepSample::idle);
  const double timed = table.LastingShareOf(idle) >= kLeastShare
                           ? table.ShareOf(MeanOf(idle))
                           : 0;
  const double sensed = ShareWithoutKernels(inquiry).value_or(0);
  if (std::max(timed, sensed) < kLeastShare) return;
  inquiry.Report(
      v1::Finding::KERNEL_GAPS, std::max(timed, sensed),
      "The devices stand idle between kernels",
      timed >= sensed
          ? fmt::format("Each device has nothing queued for {} a step.",
                        FormatDuration(MeanOf(idle)))
          : fmt::format("NVML sees no kernel running for {:.0f}% of the time, "
                        "beyond the known waits.",
                        100 * sensed),
      inquiry.on_gpus() && !inquiry.spec.tuning().cuda_graph()
          ? "Set tuning.cuda_graph to true."
          : "The host is slow between steps. Check that the nodes have free "
            "cores and that output_dir answers quickly, or raise "
            "training.global_batch_size.");
}

void CheckStalls(Inquiry& inquiry) {
  constexpr double kLeastCheckpointShare = 0.05;
  constexpr double kLeastValidationShare = 0.2;
  constexpr double kShareAimedAt = 0.02;
  const Observations::Totals& all = inquiry.observations.totals();
  const auto evidence = [&](std::string_view what, double seconds) {
    return fmt::format("{} held up the last {} for {} of their {}.", what,
                       Plural(all.steps, "step"), FormatDuration(seconds),
                       FormatDuration(all.seconds));
  };
  if (const double share = all.checkpoint_seconds / all.seconds;
      all.checkpoint_stalls > 1 && share >= kLeastCheckpointShare) {
    const v1::CheckpointSpec& when = inquiry.spec.checkpoint();
    const double times = share / std::max(1 - share, 1e-3) / kShareAimedAt;
    inquiry.Report(
        v1::Finding::CHECKPOINT_STALLS, share, "Checkpoints stall the steps",
        evidence("Saving", all.checkpoint_seconds),
        (when.every_steps() > 0 && when.every_steps() <= all.steps
             ? fmt::format(
                   "Raise checkpoint.every_steps from {} to about {:.0f}",
                   when.every_steps(), std::ceil(when.every_steps() * times))
             : "Raise checkpoint.every_minutes") +
            ", or put output_dir on faster storage.");
  }
  if (const double share = all.validation_seconds / all.seconds;
      all.validations > 1 && share >= kLeastValidationShare) {
    inquiry.Report(
        v1::Finding::VALIDATION, share, "Validation takes much of the time",
        evidence("Validation", all.validation_seconds),
        "Raise evaluation.every_steps, or set evaluation.max_sequences.");
  }
}

// A few overflows are how the scale is found, at the start and after it grows.
void CheckLossScale(Inquiry& inquiry) {
  constexpr int kStepsToSettle = 30;
  const StepTable& table = inquiry.table;
  const StepSeries wasted = table.OfRank(
      0, [](const StepSample& step) { return step.skipped ? step.wall : 0; });
  if (inquiry.job.step() < kStepsToSettle ||
      table.LastingShareOf(wasted) < kShareWorthReporting / 2)
    return;
  const StepSeries scales = table.OfRank(0, &StepSample::loss_scale);
  inquiry.Report(
      v1::Finding::LOSS_SCALE_COLLAPSE, table.ShareOf(MeanOf(wasted)),
      "The loss scale keeps collapsing",
      fmt::format(
          "{:.0f} of the last {} overflowed and were skipped. The scale "
          "has moved between {:g} and {:g}, and is now {:g}.",
          table.Mean(0, &StepSample::skipped) * table.steps(),
          Plural(table.steps(), "step"), std::ranges::min(scales),
          std::ranges::max(scales), scales.back()),
      "Set training.precision to bf16, which needs no scale. Or raise "
      "training.loss_scale.growth_steps, and lower "
      "optimizer.adamw.learning_rate.");
}

// Pretrained routers are far from even, so only a layer that has nearly stopped
// choosing counts. It costs no time: what is lost is the other experts.
void CheckRouters(Inquiry& inquiry) {
  constexpr double kLeastSpread = 0.1;
  constexpr double kLeastPicksOfAnExpert = 4;
  const StepTable& table = inquiry.table;
  const auto layers =
      Architecture::Of(inquiry.models.shape()).All<ExpertsSpec>();
  if (layers.empty()) return;
  const auto count = static_cast<double>(layers.front().count);
  const auto per_token = static_cast<double>(layers.front().per_token);
  // A few tokens cannot reach many experts.
  if (table.Mean(0, &StepSample::input_tokens) * per_token <
      kLeastPicksOfAnExpert * count)
    return;
  const StepSeries spread = table.OfRank(0, &StepSample::effective_experts);
  const double lately =
      *std::max_element(spread.begin() + table.steps() / 2, spread.end());
  if (count == per_token ||
      lately >= per_token + kLeastSpread * (count - per_token))
    return;
  const double balance = inquiry.spec.training().router_balance();
  inquiry.Report(
      v1::Finding::ROUTER_COLLAPSE, /*lost_share=*/0, "A router has collapsed",
      fmt::format(
          "In the last {}, a layer's tokens went to about {:.1f} of its "
          "{:g} experts, though each token picks {:g}.",
          Plural(table.steps() - table.steps() / 2, "step"), lately, count,
          per_token),
      fmt::format("Branch from an earlier step with training.router_balance at "
                  "{:g}, or with a lower optimizer.adamw.learning_rate.",
                  std::max(0.001, 10 * balance)));
}

// The speed-ups are low guesses for a whole pass, which is not all matmuls.
void CheckPrecision(Inquiry& inquiry) {
  if (inquiry.work.compute != DType::kF32) return;
  const auto& nodes = inquiry.observations.nodes();
  const bool cpus_have_bf16 =
      nodes.size() == inquiry.Nodes().size() &&
      std::ranges::all_of(nodes, [](const auto& node) {
        return node.second.latest.telemetry.cpu_has_bf16();
      });
  if (!inquiry.on_gpus() && !cpus_have_bf16) return;
  const double speed_up =
      inquiry.on_gpus() && !inquiry.spec.tuning().tf32() ? 2 : 1.3;
  const double share = ComputeShare(inquiry) * (1 - 1 / speed_up);
  if (share < kShareWorthReporting) return;
  inquiry
      .Report(v1::Finding::FP32, share, "The job computes in FP32",
              fmt::format("Forward and backward take {:.0f}% of a step, and in "
                          "BF16 these {} should run them at least {:g} times "
                          "as fast.",
                          100 * ComputeShare(inquiry),
                          inquiry.on_gpus() ? "GPUs" : "processors", speed_up),
              "Set training.precision to bf16.")
      .set_estimated(true);
}

// A pass of any size reads each weight twice, and reads and writes its
// gradient.
void CheckMicroBatch(Inquiry& inquiry) {
  const Workload& work = inquiry.work;
  const Hardware& hardware = inquiry.hardware;
  const double trained_share =
      inquiry.model.trained_parameters() / inquiry.model.parameters();
  const double seconds_a_weight =
      2 *
      (static_cast<double>(SizeOf(work.compute)) +
       trained_share *
           static_cast<double>(SizeOf(work.StateType(/*is_vector=*/false)))) /
      hardware.memory_bytes_per_second;
  const double flops =
      work.compute == DType::kF32 ? hardware.single_flops : hardware.half_flops;
  // So many tokens take as long to multiply as the weights take to move.
  const double even_tokens = seconds_a_weight * flops / (4 + 2 * trained_share);
  const auto tokens =
      static_cast<double>(work.micro_batch_size * work.sequence_length);
  if (even_tokens < kShareWorthReporting * tokens) return;
  v1::JobSpec open = inquiry.spec;
  open.mutable_training()->clear_micro_batch_size();
  const int64_t best = inquiry.PlanFor(open, hardware).micro_batch_size();
  double share = 0;
  std::string advice;
  if (best >= 2 * work.micro_batch_size) {
    const auto more = static_cast<double>(best * work.sequence_length);
    share = ComputeShare(inquiry) *
            (1 - (1 + even_tokens / more) / (1 + even_tokens / tokens));
    advice = fmt::format("Raise training.micro_batch_size from {} to {}.",
                         work.micro_batch_size, best);
  } else if (hardware.known_model) {
    share = std::min(
        ComputeShare(inquiry),
        inquiry.table.ShareOf(static_cast<double>(inquiry.Passes()) *
                              inquiry.model.parameters() * seconds_a_weight));
    advice = inquiry.Passes() > 1
                 ? "Free memory for a larger training.micro_batch_size with "
                   "tuning.sharding or tuning.recompute."
                 : "Raise training.global_batch_size, or lower "
                   "resources.workers.";
  }
  if (share < 2 * kShareWorthReporting) return;
  inquiry
      .Report(v1::Finding::SMALL_MICRO_BATCH, share,
              "The micro-batch is too small",
              fmt::format("A pass has {:.0f} tokens, and moving the weights "
                          "for it takes as long as computing about {:.0f}.",
                          tokens, even_tokens),
              advice)
      .set_estimated(true);
}

}  // namespace

void CheckStepLoop(Inquiry& inquiry) {
  CheckInput(inquiry);
  CheckGaps(inquiry);
  CheckStalls(inquiry);
  CheckLossScale(inquiry);
  CheckRouters(inquiry);
  CheckPrecision(inquiry);
  CheckMicroBatch(inquiry);
}

}  // namespace lockstep
