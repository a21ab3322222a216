#include "server/cluster/gang_launcher.h"

#include <algorithm>

#include "base/storage_area.h"
#include "base/units.h"
#include "proto/step_size.h"
#include "server/cluster/placement.h"

namespace lockstep {

using internal::WorkerOutcome;
using v1::Job;

namespace {

internal::Sizing SizingOf(const v1::ResolvedJob& job, const v1::JobSpec& fitted,
                          const DevicePool& pool) {
  internal::Sizing sizing;
  *sizing.mutable_unfitted() = job.spec();
  *sizing.mutable_unfitted()->mutable_resources() = fitted.resources();
  if (pool.is_gpu()) *sizing.mutable_gpu() = pool.gpu;
  sizing.set_devices_per_node(pool.devices_per_node);
  sizing.set_node_memory_bytes(pool.node_memory_bytes);
  return sizing;
}

}  // namespace

void GangLauncher::Start(const Decisions::Start& start) {
  JobRecord& record = *start.job;
  const DevicePool& pool = nodes_.pools()[start.pool];
  const std::vector<Seat> seats = Place(start);
  record.hosts.clear();
  for (const Seat& seat : seats) record.hosts.push_back(seat.node);
  record.pool = start.pool;
  record.hang_detector = {};
  record.started_at = transition_.uptime();
  record.grows_after = record.killed_at = Seconds::max();
  record.stored.clear_attempt();
  record.attempt().set_cause_kind(WorkerOutcome::COMPLETED);
  record.attempt().set_gpu_model(pool.gpu.model());

  Job& job = record.job();
  job.set_state(Job::RUNNING);
  job.clear_message();
  job.clear_workers();
  job.set_attempt(job.attempt() + 1);
  if (!job.has_start_time()) *job.mutable_start_time() = transition_.time();
  std::vector<const v1::Gpu*> gpus;
  for (int rank = 0; rank < start.workers; ++rank) {
    NodeRecord& node = *record.hosts[rank];
    v1::Worker& worker = *job.add_workers();
    worker.set_rank(rank);
    worker.set_node(node.name());
    if (pool.is_gpu())
      worker.set_gpu(
          gpus.emplace_back(nodes_.FreeGpu(node, start.pool, seats[rank].gpu))
              ->uuid());
    nodes_.Occupy(node, KeyOf(record.IdOf(rank)), worker.gpu());
    record.attempt().add_live_ranks(rank);
    record.hang_detector.Add(rank, transition_.uptime());
  }
  const v1::JobSpec spec =
      FitAttempt(record.resolved, record.stored, pool, start.workers);
  const int wanted = record.resources().workers();
  *record.stored.mutable_spec() = spec;
  record.stored.mutable_spec()->mutable_resources()->set_workers(wanted);
  if (start.workers < wanted) {
    job.set_message(fmt::format("It runs on {} of its {} until more are free.",
                                start.workers, Plural(wanted, "worker")));
  }
  transition_.Publish(record);
  SendTasks(record, spec, gpus);
}

// The last attempt's GPUs, if all are free. NCCL's sums then keep their order.
std::vector<GangLauncher::Seat> GangLauncher::FormerSeats(
    const Decisions::Start& start) {
  std::vector<Seat> seats;
  if (start.job->job().workers_size() != start.workers) return {};
  for (const v1::Worker& worker : start.job->job().workers()) {
    NodeRecord* node = nodes_.Find(worker.node());
    if (node == nullptr || !node->open() || worker.gpu().empty() ||
        nodes_.FreeGpu(*node, start.pool, worker.gpu()) == nullptr)
      return {};
    seats.push_back({node, worker.gpu()});
  }
  return seats;
}

// Away from the nodes that failed or slowed this job, if the others have room.
// Within that, where it was before.
std::vector<GangLauncher::Seat> GangLauncher::Place(
    const Decisions::Start& start) {
  const auto is_suspect = [&](const NodeRecord* node) {
    return std::ranges::count(start.job->stored.suspect_nodes(), node->name()) >
               0 ||
           std::ranges::count(start.job->stored.avoided_nodes(), node->name()) >
               0;
  };
  std::vector<Seat> former = FormerSeats(start);
  if (!former.empty() && std::ranges::none_of(former, is_suspect, &Seat::node))
    return former;
  std::vector<NodeRecord*> candidates;
  std::vector<int> free;
  std::vector<int> free_if_trusted;
  for (auto& [name, node] : nodes_.records()) {
    for (const NodeRecord::Shelf& shelf : node.shelves) {
      if (shelf.pool != start.pool || shelf.free == 0 || !node.open()) continue;
      candidates.push_back(&node);
      free.push_back(shelf.free);
      free_if_trusted.push_back(is_suspect(&node) ? 0 : shelf.free);
    }
  }
  std::vector<int> chosen = PlaceGang(free_if_trusted, start.workers);
  if (chosen.empty() && !former.empty()) return former;
  if (chosen.empty()) chosen = PlaceGang(free, start.workers);
  std::vector<Seat> seats;
  seats.reserve(chosen.size());
  for (const int index : chosen) seats.push_back({candidates[index]});
  return seats;
}

// A node's ranks are consecutive.
void GangLauncher::SendTasks(JobRecord& record, const v1::JobSpec& spec,
                             const std::vector<const v1::Gpu*>& gpus) {
  const std::vector<NodeRecord*>& hosts = record.hosts;
  const std::vector<std::string> folders = policy_.FoldersFor(record.stored);
  for (int rank = 0, first = 0; rank < std::ssize(hosts); ++rank) {
    if (hosts[rank] != hosts[first]) first = rank;
    internal::TrainTask& task =
        *transition_.NewCommand(*hosts[rank]).mutable_start();
    *task.mutable_id() = record.IdOf(rank);
    *task.mutable_job() = record.resolved;
    *task.mutable_job()->mutable_spec() = spec;
    if (LeavesSizeOpen(record.resolved))
      *task.mutable_sizing() =
          SizingOf(record.resolved, spec, nodes_.pools()[record.pool]);
    task.set_first_on_node(rank == first);
    task.set_folder_id(record.stored.folder_id());
    task.set_owner(record.job().owner());
    task.set_by_admin(record.stored.by_admin());
    if (rank == 0) *task.mutable_needed() = needs_.Of(record);
    task.mutable_allowed_paths()->Add(folders.begin(), folders.end());
    if (record.job().in_storage())
      task.set_storage_marker(
          JoinPath(StorageAreaOf(spec.output_dir()), kStorageMarkerName));
    task.set_storage_wait_seconds(1.5 * policy_.hang.count());
    if (gpus.empty()) continue;
    if (rank == 0) {
      for (const v1::Gpu* gpu : gpus) task.add_gang_gpus(gpu->uuid());
    }
    task.mutable_gpus()->set_local_rank(rank - first);
    for (int i = first; i < std::ssize(hosts) && hosts[i] == hosts[rank]; ++i)
      *task.mutable_gpus()->add_gpus() = *gpus[i];
  }
}

}  // namespace lockstep
