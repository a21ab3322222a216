#include "server/cluster/job_observer.h"

#include "server/diagnosis/diagnose.h"

namespace lockstep {

void JobObserver::BeginObserving(JobRecord& record) const {
  const int workers = record.job().workers_size();
  record.observations = Observations(workers);
  record.meter =
      UsageMeter(transition_.uptime(), workers,
                 policy_.prices.For(nodes_.pools()[record.pool].model()));
  record.slow_nodes.clear();
  record.moving = false;
}

void JobObserver::ObserveStep(JobRecord& record, int rank,
                              const v1::StepMetrics& step) {
  record.observations.HearStep(rank, step);
  if (rank != 0) return;
  const bool is_new = step.step() > record.stored.furthest_step();
  if (is_new) record.stored.set_furthest_step(step.step());
  record.meter.CountStep(step, is_new, transition_.uptime(),
                         *record.job().mutable_usage());
  ledger_.Charge(record);
}

// The energy reaches the disk with the job's next step.
void JobObserver::ObserveNode(JobRecord& record, int rank,
                              const internal::Telemetry& telemetry) {
  const std::optional<double> joules =
      record.observations.HearNode(record.job(), rank, telemetry);
  if (!joules) return;
  v1::Usage& usage = *record.job().mutable_usage();
  usage.set_energy_joules(usage.energy_joules() + *joules);
}

void JobObserver::ObserveTime(JobRecord& record) {
  record.meter.CountTime(transition_.uptime(), *record.job().mutable_usage());
  ledger_.Charge(record);
}

void JobObserver::EndObserving(JobRecord& record) {
  ObserveTime(record);
  if (v1::Diagnosis diagnosis = Diagnose(record); diagnosis.steps() > 0)
    *record.stored.mutable_last_diagnosis() = std::move(diagnosis);
  record.observations = {};
}

v1::Diagnosis JobObserver::Diagnose(const JobRecord& record) const {
  const v1::Diagnosis& last = record.stored.last_diagnosis();
  if (!record.has_gang() && last.steps() > 0) return last;
  return DiagnoseAttempt(
      {record.job(), record.stored.spec(), record.resolved,
       record.observations},
      [&] { return HardwareOf(nodes_.pools()[record.pool]); });
}

}  // namespace lockstep
