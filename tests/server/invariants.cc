#include "tests/server/invariants.h"

#include <set>

namespace lockstep {
namespace {

std::string ModelOf(const NodeRecord& node, const std::string& uuid) {
  for (const v1::Gpu& gpu : node.stored.node().gpus()) {
    if (gpu.uuid() == uuid) return gpu.model();
  }
  return "";
}

std::string CheckNode(const NodeRecord& node) {
  std::set<std::string> held;
  for (const auto& [worker, gpu] : node.occupants) {
    if (!held.insert(gpu).second) return gpu + " is held twice";
  }
  const int free = node.stored.node().gpus_size() - std::ssize(held);
  if (node.open() && NodeTable::Describe(node).free_gpus() != free)
    return node.name() + " miscounts its free GPUs";
  return "";
}

std::string CheckGang(const JobRecord& record) {
  const v1::Job& job = record.job();
  if (job.workers_size() < LeastWorkers(record.stored.spec()) ||
      job.workers_size() > record.resources().workers())
    return "has the wrong number of workers";
  if (job.state() == v1::Job::RUNNING && record.stored.attempt().cause_kind() !=
                                             internal::WorkerOutcome::COMPLETED)
    return "runs on with a broken gang";
  for (const int rank : record.stored.attempt().live_ranks()) {
    const NodeRecord& node = *record.hosts[rank];
    const auto held = node.occupants.find(KeyOf(record.IdOf(rank)));
    if (held == node.occupants.end() || held->second != job.workers(rank).gpu())
      return "has a rank without its GPU";
    if (ModelOf(node, held->second) != record.stored.attempt().gpu_model())
      return "mixes GPU models";
    if (job.state() == v1::Job::RUNNING && node.stored.drained())
      return "runs on a drained node";
  }
  return "";
}

}  // namespace

std::string Invariants::Check(const Cluster& cluster,
                              const ClusterActions& actions, Seconds now) {
  std::set<std::string> jobs;
  std::set<std::string> nodes;
  bool published = false;
  for (const ClusterAction& action : actions) {
    if (const auto* job = std::get_if<action::JobChanged>(&action))
      jobs.insert(job->job_id);
    if (const auto* node = std::get_if<action::NodeChanged>(&action))
      nodes.insert(node->node);
    if (const auto* told = std::get_if<action::TellAgent>(&action))
      nodes.insert(told->node);
    if (const auto* told = std::get_if<action::TellWatchers>(&action))
      published |= told->event.has_job();
  }
  for (const std::string& id : jobs) {
    if (const std::string wrong = CheckJob(cluster, id, published);
        !wrong.empty())
      return fmt::format("{} {}", id, wrong);
  }
  for (const std::string& name : nodes) {
    std::string wrong = CheckNode(cluster.nodes().records().at(name));
    if (!wrong.empty()) return wrong;
  }
  return published ? CheckHead(cluster, now) : "";
}

std::string Invariants::CheckJob(const Cluster& cluster, const std::string& id,
                                 bool published) {
  Seen& seen = seen_[id];
  queued_.erase(seen.key);
  started_.erase(seen.key);
  const absl::StatusOr<const JobRecord*> found = cluster.FindJob(id);
  if (!found.ok()) return seen.ended ? "" : "was lost";
  const JobRecord& record = **found;
  const v1::Job& job = record.job();
  if (seen.ended && !job.has_end_time()) return "came back from its end";
  if (job.attempt() < seen.attempt) return "reuses an attempt's number";
  seen = {record.key(), job.attempt(), job.has_end_time()};
  if (job.state() == v1::Job::QUEUED) queued_[seen.key] = id;
  if (record.has_gang() !=
      (job.state() == v1::Job::RUNNING || job.state() == v1::Job::STOPPING))
    return "has a state that belies its gang";
  if (!record.has_gang()) return "";
  started_[seen.key] = id;
  // A gang's devices change only with its state, which is always published.
  return published ? CheckGang(record) : "";
}

// No starvation: the first job in the queue never waits for devices that are
// idle or that jobs behind it run on, unless room is being made for it.
std::string Invariants::CheckHead(const Cluster& cluster, Seconds now) const {
  if (queued_.empty()) return "";
  const auto place_of = [&](const JobRecord* job) {
    return users_take_turns_
               ? QueueKey(job->share.beyond_quota, job->share.place)
               : job->key();
  };
  const JobRecord* first = *cluster.FindJob(queued_.begin()->second);
  if (users_take_turns_) {
    for (const auto& [key, job] : cluster.jobs().line()) {
      if (!job->has_gang() && place_of(job) < place_of(first)) first = job;
    }
  }
  const JobRecord& head = *first;
  if (head.starts_after > now - Seconds(1) || head.awaits_room) return "";
  std::map<std::string, int> reach;
  for (const auto& [name, node] : cluster.nodes().records()) {
    if (node.awaited) return "";
    if (!node.open()) continue;
    reach[node.stored.node().gpus(0).model()] +=
        node.stored.node().gpus_size() - std::ssize(node.occupants);
  }
  for (const auto& [key, id] : started_) {
    const JobRecord& other = **cluster.FindJob(id);
    const bool running = other.job().state() == v1::Job::RUNNING;
    const auto held = std::ranges::count_if(other.hosts, &NodeRecord::open);
    int& count = reach[other.stored.attempt().gpu_model()];
    if (place_of(&other) > place_of(&head)) {
      count += running ? held : 0;
    } else {  // It has first call on what it lacks.
      count -= other.resources().workers() - held;
    }
  }
  for (const auto& [model, count] : reach) {
    if (count >= LeastWorkers(head.stored.spec()))
      return fmt::format("{} waits though it could have {}", head.id(), count);
  }
  return "";
}

}  // namespace lockstep
