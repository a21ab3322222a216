#include "fit/step_ops.h"
#include "proto/job_models.h"
#include "server/diagnosis/inquiry.h"

namespace lockstep {
namespace {

double PeakFlops(const Inquiry& inquiry) {
  const Hardware& gpu = inquiry.hardware;
  if (inquiry.work.compute != DType::kF32) return gpu.half_flops;
  // TF32 runs at half the rate of BF16 on every GPU that we know.
  return inquiry.spec.tuning().tf32() ? gpu.half_flops / 2 : gpu.single_flops;
}

std::optional<double> GangWatts(const Observations& observations) {
  double watts = 0;
  for (const Observations::Rank& rank : observations.ranks()) {
    if (!rank.gpu.watts.known()) return std::nullopt;
    watts += rank.gpu.watts.value();
  }
  return watts;
}

}  // namespace

v1::Performance MeasurePerformance(const Inquiry& inquiry) {
  const StepTable& table = inquiry.table;
  const double seconds = table.step_seconds();
  v1::Performance speed;
  speed.set_step_seconds(seconds);
  speed.set_tokens_per_second(table.Mean(0, &StepSample::tokens) / seconds);
  const v1::DataSpec& data = inquiry.spec.data();
  const bool shares_rows =
      inquiry.work.has_pairs || (data.has_packing() && !data.packing());
  const double tokens = shares_rows ? table.Mean(0, &StepSample::input_tokens)
                                    : inquiry.model.tokens_per_step();
  if (inquiry.hardware.known_model && tokens > 0) {
    const UsefulFlops flops(
        ModelDescription(SameModelsWith(inquiry.models, inquiry.spec)),
        inquiry.work, tokens, table.Mean(0, &StepSample::tokens));
    speed.set_peak_flops(flops.PeakGiven(PeakFlops(inquiry)));
    speed.set_mfu(flops.all / (seconds * table.ranks() * speed.peak_flops()));
  }
  // The rank that comes last to a collective waits only for the links.
  const double in_collectives = MeanOf(table.Least(&StepSample::communication));
  if (table.ranks() > 1 && in_collectives > 0) {
    speed.set_bus_bytes_per_second(table.Mean(0, &StepSample::sent_bytes) /
                                   in_collectives);
  }
  if (const std::optional<double> watts = GangWatts(inquiry.observations);
      watts && speed.tokens_per_second() > 0)
    speed.set_joules_per_token(*watts / speed.tokens_per_second());
  for (int i = 0; i < table.ranks(); ++i) {
    v1::Performance::Rank& rank = *speed.add_ranks();
    rank.set_rank(i);
    rank.set_node(inquiry.job.workers(i).node());
    rank.set_data_wait_seconds(table.Mean(i, &StepSample::data_wait));
    rank.set_forward_seconds(table.Mean(i, &StepSample::forward));
    rank.set_backward_seconds(table.Mean(i, &StepSample::backward));
    rank.set_exposed_communication_seconds(table.Mean(i, &StepSample::exposed));
    rank.set_optimizer_seconds(table.Mean(i, &StepSample::optimizer));
    rank.set_checkpoint_seconds(table.Mean(i, &StepSample::checkpoint));
    rank.set_validation_seconds(table.Mean(i, &StepSample::validation));
    rank.set_idle_seconds(table.Mean(i, &StepSample::idle));
  }
  return speed;
}

}  // namespace lockstep
