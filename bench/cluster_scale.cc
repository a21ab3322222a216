// How the coordinator scales.
//   cluster-scale simulate [SEED]   1,000 nodes and 10,000 jobs, under faults
//   cluster-scale load [SECONDS]    a real coordinator with 1,000 fake workers
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <future>
#include <span>
#include <thread>

#include "base/machine.h"
#include "base/random.h"
#include "base/secrets.h"
#include "base/stopwatch.h"
#include "base/subprocess.h"
#include "lockstep/v1/job_service.grpc.pb.h"
#include "server/cluster/policy.h"
#include "tests/server/fake_agent.h"
#include "tests/server/fake_jobs.h"
#include "tests/server/simulation.h"

namespace lockstep {
namespace {

constexpr int kFakeWorkers = 1000;

std::string Percentiles(std::vector<double> seconds) {
  std::ranges::sort(seconds);
  const auto at = [&](size_t percent) {
    return 1e3 * seconds[(seconds.size() - 1) * percent / 100];
  };
  return fmt::format(
      "median {:.2f} ms, p99 {:.2f} ms, longest {:.1f} ms, of {}", at(50),
      at(99), at(100), seconds.size());
}

absl::Status RunSimulation(int seed, int users) {
  const Stopwatch elapsed;
  ASSIGN_OR_RETURN(
      const SimulationReport report,
      Simulate({.seed = static_cast<uint64_t>(seed), .users = users}));
  fmt::print(
      "{} events in {:.0f} simulated seconds ({:.0f} real); no invariant "
      "broke.\n",
      report.events, report.simulated_seconds, elapsed.Seconds());
  for (const auto& counts : {report.faults, report.endings}) {
    for (const auto& [what, count] : counts)
      fmt::print("  {}: {}\n", what, count);
  }
  fmt::print("Attempts: {}. Longest queue: {}.\n", report.attempts,
             report.longest_queue);
  fmt::print(
      "Utilisation while jobs waited: {:.1f}%, and {:.1f}% in work that was "
      "saved\n",
      100 * report.utilisation, 100 * report.goodput);
  if (users > 0)
    fmt::print("Longest wait of a user with nothing running: {:.0f}s\n",
               report.longest_user_wait);
  fmt::print("Decisions: {}\n", Percentiles(report.decision_seconds));
  return absl::OkStatus();
}

// A number from /proc/PID/status.
int64_t ProcessFigure(pid_t pid, const std::string& key) {
  std::ifstream file(fmt::format("/proc/{}/status", pid));
  int64_t value = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> value) break;
  }
  return value;
}

// Each fake worker has an agent and a connection of its own, and reports a step
// and a log line every second.
class LoadTest {
 public:
  ~LoadTest() {
    streamer_ = {};
    for (const auto& node : nodes_) node->agent.HangUp();
    nodes_.clear();
    coordinator_.reset();
    RemoveRecursively(folder_).IgnoreError();
  }

  absl::Status Run(int seconds) {
    RETURN_IF_ERROR(StartCoordinator());
    for (int i = 0; i < kFakeWorkers; ++i)
      nodes_.push_back(
          std::make_unique<Node>(endpoint_, FakeNode{std::to_string(i)}));
    streamer_ =
        std::jthread([this](const std::stop_token& stop) { Stream(stop); });
    RETURN_IF_ERROR(SubmitAll());
    std::vector<double> calls;
    std::vector<double> commands;
    Random random(1);
    const Stopwatch elapsed;
    for (int report = 0; report <= 6;) {
      const std::string& id = ids_[random.Between(0, std::ssize(ids_) - 1)];
      const Stopwatch asking;
      const bool by_command = random.Between(0, 9) == 0;
      RETURN_IF_ERROR(by_command ? RunStatus(id) : GetJob(id).status());
      (by_command ? commands : calls).push_back(asking.Seconds());
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      if (elapsed.Seconds() < report * seconds / 6.0) continue;
      ++report;
      fmt::print("{:4.0f}s: {:.1f} MiB resident, {} threads\n",
                 elapsed.Seconds(),
                 ProcessFigure(coordinator_->pid(), "VmRSS:") / 1024.0,
                 ProcessFigure(coordinator_->pid(), "Threads:"));
    }
    fmt::print("GetJob: {}\n`lockstep status`, as a process: {}\n",
               Percentiles(calls), Percentiles(commands));
    return CheckJobs();
  }

 private:
  struct Node {
    Node(const Endpoint& endpoint, const FakeNode& node)
        : agent(endpoint, node.Hello()), reader([this] {
            while (const auto command = agent.Read()) {
              if (!command->has_start()) continue;
              worker = command->start().id();
              started = true;
              return;  // A thousand readers would delay the calls being timed.
            }
          }) {}

    FakeAgent agent;
    internal::WorkerId worker;
    std::atomic<bool> started = false;
    std::jthread reader;
  };

  static std::string Program() {
    return JoinPath(ExecutableFolder(), "lockstep");
  }

  absl::Status StartCoordinator() {
    RETURN_IF_ERROR(CreateFolders(folder_));
    const std::string log_path = JoinPath(folder_, "log");
    ASSIGN_OR_RETURN(log_, OpenFile(log_path, O_WRONLY | O_CREAT | O_APPEND));
    ASSIGN_OR_RETURN(coordinator_,
                     Subprocess::Start(
                         {.arguments = {Program(), "coordinator", "--state-dir",
                                        folder_, "--listen", "127.0.0.1:0"},
                          .descriptors = {{STDERR_FILENO, log_.get()}}}));
    for (const Stopwatch waited; waited.Seconds() < 60;
         std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
      ASSIGN_OR_RETURN(const std::string log, ReadFile(log_path, 1 << 20));
      const size_t at = log.find("127.0.0.1:");
      if (at == std::string::npos || !log.ends_with('\n')) continue;
      endpoint_.address = log.substr(at, log.find('\n', at) - at);
      stub_ = v1::JobService::NewStub(OpenChannel(endpoint_));
      return absl::OkStatus();
    }
    return FailedPrecondition("The coordinator did not start.");
  }

  absl::Status Submit(std::span<std::string> ids) {
    v1::CreateJobRequest request;
    *request.mutable_spec() = TinySpec(1, JoinPath(folder_, "log"));
    for (std::string& id : ids) {
      grpc::ClientContext context;
      SetTimeout(context, std::chrono::seconds(60));
      v1::Job job;
      RETURN_IF_ERROR(FromGrpc(stub_->CreateJob(&context, request, &job)));
      id = job.id();
    }
    return absl::OkStatus();
  }

  // The first to come are those that run.
  absl::Status SubmitAll() {
    constexpr size_t kClients = 20;
    const Stopwatch elapsed;
    ids_.resize(kFakeWorkers + kMaxWaitingJobs);
    const std::span all(ids_);
    for (const auto part :
         {all.first(kFakeWorkers), all.last(kMaxWaitingJobs)}) {
      const size_t share = part.size() / kClients;
      std::vector<std::future<absl::Status>> clients(kClients);
      for (size_t i = 0; i < kClients; ++i) {
        clients[i] = std::async(std::launch::async, &LoadTest::Submit, this,
                                part.subspan(i * share, share));
      }
      for (auto& client : clients) RETURN_IF_ERROR(client.get());
    }
    fmt::print("{} clients submitted {} jobs in {:.1f}s.\n", kClients,
               ids_.size(), elapsed.Seconds());
    return absl::OkStatus();
  }

  void Stream(const std::stop_token& stop) {
    auto due = std::chrono::steady_clock::now();
    for (int step = 1; !stop.stop_requested(); ++step) {
      for (const auto& node : nodes_) {
        std::this_thread::sleep_until(
            due += std::chrono::microseconds(1'000'000 / kFakeWorkers));
        internal::AgentMessage beat;
        internal::AgentMessage::Heartbeat& heartbeat =
            *beat.mutable_heartbeat();
        if (node->started) {
          internal::WorkerReport report;
          report.mutable_step()->set_step(step);
          node->agent.Report(node->worker, report);
          report.set_output_line(std::string(100, 'x'));
          node->agent.Report(node->worker, report);
          *report.mutable_id() = node->worker;
          report.mutable_progress()->set_beats(step);
          report.mutable_progress()->set_batches(step);
          *heartbeat.add_workers() = report;
        }
        node->agent.Send(beat);
      }
      steps_sent_ = step;
    }
  }

  absl::StatusOr<v1::Job> GetJob(const std::string& id) {
    v1::GetJobRequest request;
    request.set_id(id);
    grpc::ClientContext context;
    SetTimeout(context, std::chrono::seconds(60));
    v1::Job job;
    RETURN_IF_ERROR(FromGrpc(stub_->GetJob(&context, request, &job)));
    return job;
  }

  absl::Status RunStatus(const std::string& id) {
    ASSIGN_OR_RETURN(
        const auto command,
        Subprocess::Start({.arguments = {Program(), "status", id,
                                         "--coordinator", endpoint_.address},
                           .descriptors = {{STDOUT_FILENO, log_.get()}}}));
    return command->Wait().code == 0
               ? absl::OkStatus()
               : FailedPrecondition("`lockstep status` failed.");
  }

  absl::Status CheckJobs() {
    const int sent = steps_sent_;
    int current = 0;
    for (int i = 0; i < kFakeWorkers; ++i) {
      ASSIGN_OR_RETURN(const v1::Job job, GetJob(ids_[i]));
      current += job.state() == v1::Job::RUNNING && job.attempt() == 1 &&
                 job.step() >= sent - 1;
    }
    fmt::print(
        "{} jobs run on their first attempt, and are up to date at step {}.\n",
        current, sent);
    return current == kFakeWorkers
               ? absl::OkStatus()
               : FailedPrecondition("Some jobs were disturbed.");
  }

  const std::string folder_ = std::filesystem::temp_directory_path() /
                              ("lockstep-load-" + RandomHex(4));
  UniqueFd log_;
  std::unique_ptr<Subprocess> coordinator_;
  Endpoint endpoint_;
  std::unique_ptr<v1::JobService::Stub> stub_;
  std::vector<std::string> ids_;
  std::vector<std::unique_ptr<Node>> nodes_;
  std::atomic<int> steps_sent_ = 0;
  std::jthread streamer_;
};

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  const std::string mode = argc > 1 ? argv[1] : "";
  const int number = argc > 2 ? std::atoi(argv[2]) : (mode == "load" ? 120 : 1);
  if ((mode != "simulate" && mode != "load") || number < 1 ||
      argc > (mode == "load" ? 3 : 4)) {
    fmt::print(
        stderr,
        "Usage: cluster-scale simulate [SEED [USERS]] | load [SECONDS]\n");
    return 2;
  }
  lockstep::RaiseOpenFileLimit();
  setlinebuf(stdout);
  const absl::Status status =
      mode == "load"
          ? lockstep::LoadTest().Run(number)
          : lockstep::RunSimulation(number, argc > 3 ? std::atoi(argv[3]) : 0);
  if (!status.ok()) fmt::print(stderr, "{}\n", lockstep::MessageOf(status));
  return status.ok() ? 0 : 1;
}
