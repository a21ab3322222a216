#include "server/diagnosis/inquiry.h"

#include <set>

#include "base/units.h"
#include "fit/fit.h"
#include "proto/job_models.h"

namespace lockstep {
namespace {

std::vector<std::string> NodesOf(const v1::Job& job,
                                 const std::vector<int>& ranks) {
  std::vector<std::string> nodes;
  std::set<std::string> seen;
  for (const int rank : ranks) {
    const std::string& node = job.workers(rank).node();
    if (seen.insert(node).second) nodes.push_back(node);
  }
  return nodes;
}

}  // namespace

Inquiry::Inquiry(const AttemptFacts& attempt, const StepTable& steps,
                 Hardware devices)
    : job(attempt.job),
      models(attempt.models),
      observations(attempt.observations),
      table(steps),
      hardware(std::move(devices)),
      spec(attempt.spec) {
  spec.mutable_resources()->set_workers(job.workers_size());
  work = WorkloadOf(spec);
  v1::JobSpec plain = spec;
  plain.mutable_tuning()->set_recompute(v1::TuningSpec::RECOMPUTE_NONE);
  Hardware boundless = hardware;
  boundless.memory_bytes = 1e18;
  model = PlanFor(plain, boundless);
}

v1::Plan Inquiry::PlanFor(const v1::JobSpec& changed,
                          const Hardware& devices) const {
  v1::ResolvedJob resolved = SameModelsWith(models, changed);
  return FitJob(resolved, devices);
}

std::vector<std::string> Inquiry::Nodes() const {
  std::vector<int> ranks;
  for (const v1::Worker& worker : job.workers()) ranks.push_back(worker.rank());
  return NodesOf(job, ranks);
}

int64_t Inquiry::Passes() const { return work.passes(); }

v1::Finding& Inquiry::Report(v1::Finding::Cause cause, double lost_share,
                             const std::string& title,
                             const std::string& evidence,
                             const std::string& advice) {
  v1::Finding& finding = findings.emplace_back();
  finding.set_cause(cause);
  finding.set_lost_share(std::clamp(lost_share, 0.0, 1.0));
  finding.set_title(title);
  finding.set_evidence(evidence);
  finding.set_advice(advice);
  return finding;
}

void Inquiry::Blame(v1::Finding& finding, const std::vector<int>& ranks) const {
  finding.mutable_ranks()->Add(ranks.begin(), ranks.end());
  for (const std::string& node : NodesOf(job, ranks)) finding.add_nodes(node);
}

std::string Inquiry::Describe(const std::vector<int>& ranks) const {
  std::vector<std::string> numbers;
  numbers.reserve(ranks.size());
  for (const int rank : ranks) numbers.push_back(std::to_string(rank));
  return fmt::format("rank{} {} on {}", ranks.size() == 1 ? "" : "s",
                     ListBriefly(numbers), ListBriefly(NodesOf(job, ranks)));
}

std::string ListBriefly(const std::vector<std::string>& items) {
  constexpr int64_t kMostNamed = 4;
  const int64_t count = std::ssize(items);
  if (count <= 1) return count == 1 ? items[0] : "";
  const int64_t before_last = std::min(count, kMostNamed) - 1;
  std::string text = items[0];
  for (int64_t i = 1; i < before_last; ++i) text += ", " + items[i];
  return text + " and " +
         (count > kMostNamed ? Plural(count - before_last, "other")
                             : items.back());
}

std::string FormatDuration(double seconds) {
  if (seconds >= 99.95) return FormatSeconds(seconds);
  if (seconds >= 0.9995) return fmt::format("{:.3g} s", seconds);
  return fmt::format("{:.3g} ms", seconds < 1e-6 ? 0 : seconds * 1e3);
}

std::string FormatRate(double bytes_per_second) {
  return bytes_per_second >= 0.9995e9
             ? fmt::format("{:.3g} GB/s", bytes_per_second / 1e9)
             : fmt::format("{:.3g} MB/s", bytes_per_second / 1e6);
}

}  // namespace lockstep
