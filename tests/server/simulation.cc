#include "tests/server/simulation.h"

#include <algorithm>
#include <cmath>
#include <ctime>
#include <functional>
#include <memory>
#include <set>

#include "base/random.h"
#include "tests/server/fake_jobs.h"
#include "tests/server/invariants.h"

namespace lockstep {
namespace {

using internal::AgentCommand;
using internal::AgentMessage;
using internal::WorkerOutcome;
using internal::WorkerReport;

constexpr int kGpusOnNode = 8;
constexpr double kHeartbeatSeconds = 3;
constexpr double kStartSeconds = 2;
constexpr double kSaveSeconds = 1;
constexpr double kCheckpointSeconds = 30;

struct SimulatedGang {
  std::vector<std::pair<int, internal::WorkerId>> members;  // With their nodes.
  int size = 0;
  double trains_since = -1;
  bool hung = false;
  bool broken = false;
  bool stopping = false;
};

struct SimulatedWorker {
  AgentMessage::HeldWorker held;
  std::shared_ptr<SimulatedGang> gang;
  bool exited = false;
};

struct SimulatedNode {
  FakeNode fake;
  bool alive = true;
  bool reachable = true;  // False in a partition.
  bool connected = false;
  int64_t sequence = 0;
  std::vector<AgentMessage> unsent;
  std::map<WorkerKey, SimulatedWorker> workers;
};

// Progress is in GPU-seconds, which also serve as steps.
struct SimulatedJob {
  double work = 0;
  double saved = 0;
  std::weak_ptr<SimulatedGang> gang;
  int attempt = 0;
};

int QuotaOf(const SimulationOptions& options) {
  return std::max(1, 2 * options.nodes * kGpusOnNode / options.users);
}

Policy PolicyOf(const SimulationOptions& options) {
  if (options.users == 0) return {};
  internal::UserLimits limits;
  limits.set_gpus(QuotaOf(options));
  return {.users = UserPolicy(limits, {})};
}

class Simulation {
 public:
  explicit Simulation(const SimulationOptions& options)
      : options_(options), random_(options.seed), nodes_(options.nodes) {}

  absl::StatusOr<SimulationReport> Run() {
    for (int i = 0; i < options_.nodes; ++i) {
      nodes_[i].fake = {.name = std::to_string(i),
                        .gpus = kGpusOnNode,
                        .gpu_model = i % 4 == 0 ? "A100" : "H100"};
      Connect(i);
      After(kHeartbeatSeconds * random_.Uniform(), [this, i] { Beat(i); });
    }
    Tick();
    Submit();
    Fault();
    while (wrong_.empty() && (ended_ < options_.jobs || busy_gpus_ > 0)) {
      const auto next = agenda_.extract(agenda_.begin());
      if (invariants_.queued() > 0) {
        contended_seconds_ += next.key() - now_;
        busy_gpu_seconds_ += busy_gpus_ * (next.key() - now_);
      }
      now_ = next.key();
      next.mapped()();
      if (now_ - last_ending_ > 3600) wrong_ = "no job has ended for an hour";
    }
    if (!wrong_.empty()) {
      return Error(absl::StatusCode::kInternal, "Seed {}, at {:.2f}s: {}",
                   options_.seed, now_, wrong_);
    }
    report_.simulated_seconds = now_;
    report_.utilisation =
        busy_gpu_seconds_ / contended_seconds_ / (options_.nodes * kGpusOnNode);
    report_.goodput =
        report_.utilisation * saved_gpu_seconds_ / busy_gpu_seconds_;
    return report_;
  }

 private:
  using Gang = std::shared_ptr<SimulatedGang>;

  void After(double seconds, std::function<void()> action) {
    agenda_.emplace(now_ + seconds, std::move(action));
  }

  void Apply(ClusterEvent event) {
    Moment now{Seconds(now_)};
    now.time.set_seconds(static_cast<int64_t>(now_));
    const std::clock_t before = std::clock();
    auto actions = cluster_->Apply(std::move(event), now);
    const double seconds =
        static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC;
    ++report_.events;
    if (!actions.ok()) return;
    if (wrong_.empty())
      wrong_ = invariants_.Check(*cluster_, *actions, now.uptime);
    report_.longest_queue =
        std::max(report_.longest_queue, invariants_.queued());
    bool decided = false;
    for (ClusterAction& action : *actions) {
      Remember(action);
      if (const auto* drop = std::get_if<action::DropAgent>(&action))
        nodes_[std::stoi(drop->node)].connected = false;
      const auto* told = std::get_if<action::TellAgent>(&action);
      if (told == nullptr || told->command.has_welcome()) continue;
      decided = true;
      const int node = std::stoi(told->node);
      if (!nodes_[node].connected || !nodes_[node].reachable) continue;
      told->command.has_start() ? StartWorker(node, told->command.start())
                                : StopWorker(node, told->command.stop());
    }
    if (decided) report_.decision_seconds.push_back(seconds);
  }

  // Plays the store, so that a restart knows only what it was told to keep.
  void Remember(const ClusterAction& action) {
    if (const auto* node = std::get_if<action::NodeChanged>(&action))
      changed_nodes_.insert(node->node);
    if (const auto* job = std::get_if<action::JobChanged>(&action))
      changed_jobs_.insert(job->job_id);
  }

  void Commit() {
    for (const std::string& name : std::exchange(changed_nodes_, {}))
      stored_nodes_[name] = cluster_->nodes().records().at(name).stored;
    for (const std::string& id : std::exchange(changed_jobs_, {})) StoreJob(id);
  }

  void StoreJob(const std::string& id) {
    const auto record = cluster_->FindJob(id);
    if (!record.ok()) {
      stored_jobs_.erase(id);
      return;
    }
    internal::StoredJob& stored = stored_jobs_[id].first;
    const v1::Job& job = (*record)->job();
    if (job.has_end_time() && !stored.job().has_end_time()) {
      ++report_.endings[v1::Job::State_Name(job.state())];
      report_.attempts += job.attempt();
      ++ended_;
      last_ending_ = now_;
      const SimulatedJob& simulated = jobs_[job.id()];
      if (job.state() == v1::Job::SUCCEEDED && simulated.saved < simulated.work)
        wrong_ = job.id() + " succeeded with work left";
    }
    stored = (*record)->stored;
  }

  void Tick() {
    Apply(event::Tick{});
    Commit();
    if (options_.users > 0) WatchUsers();
    After(0.5, [this] { Tick(); });
  }

  void WatchUsers() {
    // A restarted coordinator orders nothing until its nodes are back.
    for (const auto& [name, node] : cluster_->nodes().records()) {
      if (node.awaited) return;
    }
    std::map<std::string, int> within_quota;
    std::map<std::string, double> waiting;
    std::set<std::string> served;
    for (const auto& [key, record] : cluster_->jobs().line()) {
      const std::string& owner = record->job().owner();
      if (record->has_gang()) served.insert(owner);
      if (record->share.beyond_quota) continue;
      waiting[owner] =
          waiting_since_.contains(owner) ? waiting_since_[owner] : now_;
      if (record->job().state() == v1::Job::RUNNING)
        within_quota[owner] += record->job().workers_size();
      if (within_quota[owner] > QuotaOf(options_))
        wrong_ = owner + " holds more than their quota as of right";
    }
    std::erase_if(
        waiting, [&](const auto& user) { return served.contains(user.first); });
    for (const auto& [user, since] : waiting)
      report_.longest_user_wait =
          std::max(report_.longest_user_wait, now_ - since);
    waiting_since_ = std::move(waiting);
  }

  // Users ask for half as much again as the cluster can give.
  void Submit() {
    const int gpus = options_.nodes * kGpusOnNode;
    int workers = 1;
    while (workers * 2 <= std::min(options_.most_workers, gpus / 2) &&
           random_.Uniform() < 0.65)
      workers *= 2;
    v1::JobSpec spec = TinySpec(workers);
    spec.mutable_resources()->set_device(v1::ResourcesSpec::DEVICE_CUDA);
    spec.mutable_resources()->set_priority(random_.Uniform() < 0.1 ? 1 : 0);
    if (random_.Uniform() < 0.2)
      spec.mutable_resources()->set_min_workers((workers + 1) / 2);
    const std::string id = fmt::format("job-{}", jobs_.size());
    const double work = jobs_[id].work =
        workers * static_cast<double>(random_.Between(20, 120));
    const v1::ResolvedJob& job = stored_jobs_[id].second = ResolveUnread(spec);
    event::JobSubmitted submitted{id, job, job.spec()};
    if (options_.users > 0)
      submitted.owner = fmt::format(
          "user-{}",
          static_cast<int>(options_.users * std::pow(random_.Uniform(), 2)));
    Apply(std::move(submitted));
    if (std::ssize(jobs_) < options_.jobs)
      After(work / gpus / 1.5, [this] { Submit(); });
  }

  void Connect(int index) {
    SimulatedNode& node = nodes_[index];
    AgentMessage hello = node.fake.Hello();
    for (const auto& [key, worker] : node.workers)
      *hello.mutable_hello()->add_workers() = worker.held;
    std::erase_if(node.workers,
                  [](const auto& entry) { return entry.second.exited; });
    node.connected = true;
    Apply(event::AgentSaid{node.fake.name, hello});
    for (const AgentMessage& message : std::exchange(node.unsent, {}))
      Apply(event::AgentSaid{node.fake.name, message});
  }

  void Beat(int index) {
    After(kHeartbeatSeconds, [this, index] { Beat(index); });
    SimulatedNode& node = nodes_[index];
    if (!node.alive || !node.reachable) return;
    if (!node.connected) return Connect(index);
    AgentMessage message;
    AgentMessage::Heartbeat& heartbeat = *message.mutable_heartbeat();
    for (const auto& [key, worker] : node.workers) {
      WorkerReport& report = *heartbeat.add_workers();
      *report.mutable_id() = worker.held.id();
      internal::Progress& progress = *report.mutable_progress();
      progress.set_phase(internal::Progress::STEPPING);
      progress.set_longest_step_seconds(1);
      progress.set_beats(report_.events);
      if (!worker.gang->hung && !worker.gang->broken)
        progress.set_batches(report_.events);
    }
    Apply(event::AgentSaid{node.fake.name, std::move(message)});
  }

  void Report(int index, const internal::WorkerId& id, WorkerReport report) {
    SimulatedNode& node = nodes_[index];
    const auto worker = node.workers.find(KeyOf(id));
    if (worker == node.workers.end() || worker->second.exited) return;
    const bool heard = node.connected && node.reachable;
    if (report.has_exited()) {
      --busy_gpus_;
      worker->second.exited = worker->second.gang->broken = true;
      if (heard) node.workers.erase(worker);
    }
    AgentMessage message;
    message.set_sequence(++node.sequence);
    *report.mutable_id() = id;
    *message.mutable_report() = std::move(report);
    if (heard) return Apply(event::AgentSaid{node.fake.name, message});
    node.unsent.push_back(message);
  }

  void Exit(int node, const internal::WorkerId& id, WorkerOutcome::Kind kind) {
    WorkerReport report;
    report.mutable_exited()->set_kind(kind);
    Report(node, id, report);
  }

  void ExitAll(const Gang& gang, WorkerOutcome::Kind kind) {
    for (const auto& [node, id] : gang->members) Exit(node, id, kind);
  }

  void StartWorker(int index, const internal::TrainTask& task) {
    const std::string& gpu = task.gpus().gpus(task.gpus().local_rank()).uuid();
    for (const auto& [key, worker] : nodes_[index].workers) {
      if (!worker.exited && worker.held.gpu() == gpu)
        wrong_ = gpu + " was given to a second worker";
    }
    SimulatedJob& job = jobs_[task.id().job_id()];
    Gang gang = job.gang.lock();
    if (std::exchange(job.attempt, task.id().attempt()) != task.id().attempt())
      job.gang = gang = std::make_shared<SimulatedGang>();
    gang->size = task.job().spec().resources().workers();
    gang->members.emplace_back(index, task.id());
    SimulatedWorker& worker = nodes_[index].workers[KeyOf(task.id())];
    *worker.held.mutable_id() = task.id();
    worker.held.set_gpu(gpu);
    worker.gang = gang;
    ++busy_gpus_;
    if (std::ssize(gang->members) == gang->size)
      After(kStartSeconds, [this, gang] { Train(gang); });
  }

  // Keeps what the gang has done, unless a later attempt has shut it out.
  bool Save(const Gang& gang) {
    const auto& [node, leader] = gang->members[0];
    SimulatedJob& job = jobs_[leader.job_id()];
    if (gang->broken || gang->hung || job.attempt != leader.attempt())
      return false;
    WorkerReport report;
    if (gang->trains_since < 0) {
      report.mutable_ready()->set_step(static_cast<int>(job.saved));
    } else {
      const double work = (now_ - gang->trains_since) * gang->size;
      job.saved += work;
      if (invariants_.queued() > 0) saved_gpu_seconds_ += work;
      report.set_checkpoint_step(static_cast<int>(job.saved));
    }
    gang->trains_since = now_;
    Report(node, leader, report);
    return true;
  }

  void Train(const Gang& gang) {
    if (gang->stopping || !Save(gang)) return;
    const SimulatedJob& job = jobs_[gang->members[0].second.job_id()];
    if (job.saved >= job.work) return ExitAll(gang, WorkerOutcome::COMPLETED);
    After(std::min(kCheckpointSeconds,
                   (job.work - job.saved) / gang->size + 0.01),
          [this, gang] { Train(gang); });
  }

  void StopWorker(int node, const AgentCommand::StopWorker& order) {
    const auto worker = nodes_[node].workers.find(KeyOf(order.id()));
    if (worker == nodes_[node].workers.end()) return;
    const Gang gang = worker->second.gang;
    if (order.manner() != AgentCommand::StopWorker::SAVE) {
      After(0.1, [this, node, id = order.id()] {
        Exit(node, id, WorkerOutcome::LOST_PEERS);
      });
    } else if (!std::exchange(gang->stopping, true)) {
      After(kSaveSeconds, [this, gang] {
        if (gang->trains_since < 0)
          return ExitAll(gang, WorkerOutcome::INTERRUPTED);
        if (Save(gang)) ExitAll(gang, WorkerOutcome::STOPPED);
      });
    }
  }

  void Fault() {
    if (std::ssize(jobs_) < options_.jobs || invariants_.queued() > 0) {
      After(2 * options_.seconds_between_faults * random_.Uniform(),
            [this] { Fault(); });
    }
    const auto index = static_cast<int>(random_.Between(0, options_.nodes - 1));
    SimulatedNode& node = nodes_[index];
    const double later = static_cast<double>(random_.Between(1, 60));
    const int64_t choice = random_.Between(0, 99);
    if (!node.alive || !node.reachable || node.workers.empty()) return;
    const SimulatedWorker victim = node.workers.begin()->second;
    const std::string& job = victim.held.id().job_id();
    if (choice < 30) {
      ++report_.faults["worker killed"];
      Exit(index, victim.held.id(), WorkerOutcome::CRASHED);
    } else if (choice < 45) {
      ++report_.faults["gang hung"];
      victim.gang->hung = true;
    } else if (choice < 60) {
      ++report_.faults["agent killed"];
      KillAgent(index, later);
    } else if (choice < 75) {
      ++report_.faults["partition"];
      Partition(index, later);
    } else if (choice < 85) {
      ++report_.faults["drain"];
      Apply(event::DrainRequest{node.fake.name});
      After(later, [this, &node] {
        Apply(event::DrainRequest{node.fake.name, true});
      });
    } else if (choice < 93) {
      ++report_.faults["pause"];
      Apply(event::JobRequest{event::Verb::kPause, job});
      After(later, [this, job] {
        Apply(event::JobRequest{event::Verb::kResume, job});
      });
    } else if (choice < 98) {
      ++report_.faults["cancel"];
      Apply(event::JobRequest{event::Verb::kCancel, job});
    } else {
      ++report_.faults["coordinator killed"];
      RestartCoordinator();
    }
  }

  void KillAgent(int index, double down_seconds) {
    SimulatedNode& node = nodes_[index];
    for (const auto& [key, worker] : std::exchange(node.workers, {})) {
      worker.gang->broken = true;
      busy_gpus_ -= worker.exited ? 0 : 1;
    }
    node = {.fake = node.fake, .alive = false};
    node.fake.incarnation += "+";
    Apply(event::AgentDisconnected{node.fake.name});
    After(down_seconds, [&node] { node.alive = true; });
  }

  // A gang that lies wholly on the node trains on, and any other stands still.
  void Partition(int index, double seconds) {
    SimulatedNode& node = nodes_[index];
    node.reachable = node.connected = false;
    for (const auto& [key, worker] : node.workers) {
      if (worker.gang->members.front().first !=
          worker.gang->members.back().first)
        worker.gang->hung = true;
    }
    After(seconds, [&node] { node.reachable = true; });
  }

  void RestartCoordinator() {
    Commit();
    StoredCluster state;
    for (const auto& [name, node] : stored_nodes_) state.nodes.push_back(node);
    for (const auto& [id, job] : stored_jobs_) state.jobs.push_back(job);
    for (const auto& [name, user] : cluster_->ledger().users())
      state.users.push_back(user);
    cluster_ = std::make_unique<Cluster>(PolicyOf(options_), std::move(state),
                                         Seconds(now_));
    for (SimulatedNode& node : nodes_) node.connected = false;
  }

  const SimulationOptions options_;
  Random random_;
  double now_ = 0;
  std::multimap<double, std::function<void()>> agenda_;
  std::unique_ptr<Cluster> cluster_ =
      std::make_unique<Cluster>(PolicyOf(options_));
  Invariants invariants_{options_.users > 0};
  std::map<std::string, double> waiting_since_;
  std::vector<SimulatedNode> nodes_;
  std::map<std::string, SimulatedJob> jobs_;
  std::map<std::string, internal::StoredNode> stored_nodes_;
  std::map<std::string, std::pair<internal::StoredJob, v1::ResolvedJob>>
      stored_jobs_;
  std::set<std::string> changed_nodes_;
  std::set<std::string> changed_jobs_;
  int ended_ = 0;
  double last_ending_ = 0;
  int busy_gpus_ = 0;
  double busy_gpu_seconds_ = 0;
  double saved_gpu_seconds_ = 0;
  double contended_seconds_ = 0;
  std::string wrong_;
  SimulationReport report_;
};

}  // namespace

absl::StatusOr<SimulationReport> Simulate(const SimulationOptions& options) {
  return Simulation(options).Run();
}

}  // namespace lockstep
