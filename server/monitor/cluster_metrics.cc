#include "server/monitor/cluster_metrics.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "output/step_figures.h"

namespace lockstep {
namespace {

using google::protobuf::Timestamp;

double SecondsSince(const Timestamp& then, const Timestamp& now) {
  return std::max(0.0, static_cast<double>(now.seconds() - then.seconds()) +
                           1e-9 * (now.nanos() - then.nanos()));
}

// Every state has a series, so that 0 can be told from silence.
void AddByState(std::string_view name, std::string_view help,
                const google::protobuf::EnumDescriptor& states,
                std::map<int, int> counts, MetricSet& metrics) {
  for (int i = 1; i < states.value_count(); ++i) {
    const auto& state = *states.value(i);
    metrics.Add(name, help, {{"state", absl::AsciiStrToLower(state.name())}},
                counts[state.number()]);
  }
}

// Adds one job's series, whose names all start "job_".
class JobSeries {
 public:
  JobSeries(const v1::Job& job, MetricSet& metrics)
      : job_(job), labels_{{"job_id", job.id()}}, metrics_(metrics) {}

  void AddProgress(const Timestamp& now) {
    Add("info", "Always 1.", 1,
        {{"name", job_.name()},
         {"state", absl::AsciiStrToLower(v1::Job::State_Name(job_.state()))}});
    Add("step", "The last step that ended.", job_.step());
    Add("planned_steps", "Steps in all; 0 until known.", job_.total_steps());
    Add("restarts_total", "Attempts that failed and were made again.",
        job_.restarts());
    Add("checkpoint_step", "The step that it would resume from.",
        job_.checkpoint_step());
    Add("checkpoint_age_seconds",
        "Time since its last checkpoint, or since it started.",
        SecondsSince(job_.has_checkpoint_time() ? job_.checkpoint_time()
                                                : job_.start_time(),
                     now));
    if (job_.has_validation_loss())
      Add("validation_loss", "The latest one.", job_.validation_loss());
    if (!job_.has_metrics()) return;
    const v1::StepMetrics& step = job_.metrics();
    Add("loss", "Training loss of the last step.", step.loss());
    Add("learning_rate", "Of the last step.", step.learning_rate());
    if (step.has_grad_norm())
      Add("gradient_norm", "Of the last step, unclipped.", step.grad_norm());
    if (step.has_loss_scale())
      Add("loss_scale", "Of the last step, under FP16.", step.loss_scale());
    for (const StepFigure& figure : FiguresOf(step))
      Add(figure.name, figure.help, figure.value);
  }

  void AddUsage() {
    const v1::Usage& usage = job_.usage();
    Add("tokens_total", "Tokens trained, each step counted once.",
        usage.tokens());
    Add("running_seconds_total", "Time for which it has held devices.",
        usage.running_seconds());
    Add("useful_seconds_total", "The part of that in which it advanced.",
        usage.useful_seconds());
    if (usage.running_seconds() > 0) {
      Add("useful_ratio", "Useful time over running time, since it started.",
          usage.useful_seconds() / usage.running_seconds());
    }
    Add("device_seconds_total", "Running time multiplied by devices.",
        usage.device_seconds());
    if (usage.has_energy_joules())
      Add("energy_joules_total", "Used by its GPUs.", usage.energy_joules());
    if (usage.has_cost())
      Add("cost_total", "Device-hours at their price.", usage.cost());
  }

  void AddWorkers() {
    const bool has_gang =
        job_.state() == v1::Job::RUNNING || job_.state() == v1::Job::STOPPING;
    Add("workers", "Workers that it has now.",
        has_gang ? job_.workers_size() : 0);
    for (const v1::Worker& worker : job_.workers()) {
      if (!has_gang || worker.gpu().empty()) continue;
      Add("gpu_info", "Always 1. It joins a job to its GPUs' series.", 1,
          {{"rank", std::to_string(worker.rank())},
           {"node", worker.node()},
           {"gpu", worker.gpu()}});
    }
  }

  void AddPerformance(const v1::Performance& speed) {
    Add("step_seconds", "Mean of the recent steps.", speed.step_seconds());
    Add("tokens_per_second", "Over the recent steps.",
        speed.tokens_per_second());
    if (speed.has_mfu()) {
      Add("mfu_ratio", "The model's FLOPs a second over its devices' peak.",
          speed.mfu());
      Add("peak_flops", "One device's peak in the job's precision.",
          speed.peak_flops());
    }
    if (speed.has_bus_bytes_per_second()) {
      Add("bus_bytes_per_second", "Bus bandwidth of its collectives.",
          speed.bus_bytes_per_second());
    }
    if (speed.has_joules_per_token())
      Add("joules_per_token", "Of its GPUs, lately.", speed.joules_per_token());
    for (const v1::Performance::Rank& rank : speed.ranks()) AddPhases(rank);
  }

  void AddFindings(const v1::Diagnosis& diagnosis) {
    std::map<v1::Finding::Cause, double> worst;
    for (const v1::Finding& finding : diagnosis.findings())
      worst.try_emplace(finding.cause(), finding.lost_share());
    for (const auto& [cause, share] : worst) {
      Add("lost_ratio",
          "Share of a step lost to a cause that `diagnose` finds.", share,
          {{"cause", absl::AsciiStrToLower(v1::Finding::Cause_Name(cause))}});
    }
  }

 private:
  void AddPhases(const v1::Performance::Rank& rank) {
    for (const auto& [phase, seconds] :
         {std::pair{"data_wait", rank.data_wait_seconds()},
          {"forward", rank.forward_seconds()},
          {"backward", rank.backward_seconds()},
          {"exposed_communication", rank.exposed_communication_seconds()},
          {"optimizer", rank.optimizer_seconds()},
          {"checkpoint", rank.checkpoint_seconds()},
          {"validation", rank.validation_seconds()},
          {"idle", rank.idle_seconds()}}) {
      Add("phase_seconds", "A rank's mean time in each part of a step.",
          seconds,
          {{"rank", std::to_string(rank.rank())},
           {"node", rank.node()},
           {"phase", phase}});
    }
  }

  void Add(const std::string& name, std::string_view help, double value,
           Labels more = {}) {
    more.insert(more.begin(), labels_.begin(), labels_.end());
    metrics_.Add("job_" + name, help, more, value);
  }

  const v1::Job& job_;
  const Labels labels_;
  MetricSet& metrics_;
};

}  // namespace

void AddClusterMetrics(const Cluster& cluster, const Timestamp& now,
                       MetricSet& metrics) {
  std::map<int, int> jobs;
  double longest_wait = 0;
  for (const auto& [age, record] : cluster.jobs().by_age()) {
    const v1::Job& job = record->job();
    ++jobs[job.state()];
    if (job.state() == v1::Job::QUEUED && job.attempt() == 0)
      longest_wait =
          std::max(longest_wait, SecondsSince(job.create_time(), now));
  }
  AddByState("jobs", "Jobs that the coordinator remembers.",
             *v1::Job::State_descriptor(), std::move(jobs), metrics);
  metrics.Add("queue_longest_wait_seconds",
              "Age of the oldest job that waits for its first start.", {},
              longest_wait);
  metrics.Add("restarts_total", "Attempts that failed and were made again.", {},
              static_cast<double>(cluster.jobs().tally().restarts));
  metrics.Add("failed_jobs_total", "Jobs that have failed for good.", {},
              static_cast<double>(cluster.jobs().tally().failed_jobs));

  for (const auto& [name, user] : cluster.ledger().users()) {
    const Labels labels = {{"user", name}};
    const v1::Usage& usage = user.usage();
    metrics.Add("user_device_seconds_total",
                "Time that a user's jobs have held GPUs or CPU slots.", labels,
                usage.device_seconds());
    if (usage.has_energy_joules())
      metrics.Add("user_energy_joules_total", "Energy of those GPUs.", labels,
                  usage.energy_joules());
    if (usage.has_cost())
      metrics.Add("user_cost_total", "Their cost.", labels, usage.cost());
  }

  const NodeTable& table = cluster.nodes();
  std::map<int, int> nodes;
  for (const auto& [name, node] : table.records())
    ++nodes[NodeTable::StateOf(node)];
  AddByState("nodes", "Nodes that the coordinator knows.",
             *v1::Node::State_descriptor(), std::move(nodes), metrics);
  const std::vector<Capacity> capacity = CountCapacity(table);
  for (size_t i = 0; i < capacity.size(); ++i) {
    const Labels model = {{"model", table.pools()[i].model()}};
    metrics.Add("devices", "GPUs or CPU slots on the nodes in service.", model,
                capacity[i].total);
    metrics.Add("free_devices", "Those that no worker holds.", model,
                capacity[i].free);
  }
}

void AddJobMetrics(const v1::Job& job, const v1::Diagnosis& diagnosis,
                   const Timestamp& now, MetricSet& metrics) {
  JobSeries series(job, metrics);
  series.AddProgress(now);
  series.AddUsage();
  series.AddWorkers();
  if (diagnosis.has_performance())
    series.AddPerformance(diagnosis.performance());
  series.AddFindings(diagnosis);
}

}  // namespace lockstep
