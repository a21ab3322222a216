// Real agents and a real coordinator in one process, so that a sanitizer sees
// all their threads. Only the workers are fakes.
#include "server/agent/agent.h"

#include <array>
#include <csignal>
#include <thread>

#include "base/stopwatch.h"
#include "lockstep/v1/job_service.grpc.pb.h"
#include "proto/rpc.h"
#include "server/coordinator/server.h"
#include "tests/server/fake_jobs.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using Stub = v1::JobService::Stub;

class Agents : public testing::Test {
 protected:
  Agents() {
    std::signal(SIGPIPE, SIG_IGN);
    StartCoordinator();
    for (const char* name : {"a", "b"}) {
      agents_.push_back(Agent::Start({.coordinator = endpoint_,
                                      .name = name,
                                      .advertise_address = "127.0.0.1",
                                      .cpu_slots = 2}));
      EXPECT_OK(agents_.back()->AwaitAttached());
    }
  }

  void StartCoordinator() {
    server_.reset();
    server_ = ValueOf(CoordinatorServer::Start(options_));
    options_.listen = server_->address();
    endpoint_ = {.address = options_.listen.ToString()};
    stub_ = v1::JobService::NewStub(OpenChannel(endpoint_));
  }

  template <typename Request>
  v1::Job Call(grpc::Status (Stub::*method)(grpc::ClientContext*,
                                            const Request&, v1::Job*),
               const Request& request) {
    grpc::ClientContext context;
    SetTimeout(context, std::chrono::seconds(60));
    context.set_wait_for_ready(true);
    v1::Job job;
    EXPECT_OK(FromGrpc((*stub_.*method)(&context, request, &job)));
    return job;
  }

  template <typename Request>
  v1::Job Ask(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                           v1::Job*),
              const std::string& id) {
    Request request;
    request.set_id(id);
    return Call(method, request);
  }

  std::string Submit(const std::string& name, int workers, int steps) {
    v1::CreateJobRequest request;
    v1::JobSpec& spec = *request.mutable_spec() =
        TinySpec(workers, folder_.Write(name, ""));
    spec.set_name(name);
    spec.mutable_training()->set_steps(steps);
    return Call(&Stub::CreateJob, request).id();
  }

  // As Prometheus and the probes do, beside the daemons' own threads.
  void Scrape() {
    for (Monitored* daemon : std::array<Monitored*, 3>{
             server_.get(), agents_[0].get(), agents_[1].get()}) {
      MetricSet metrics;
      daemon->Collect(metrics);
      daemon->CheckReady().IgnoreError();
    }
  }

  v1::Job Await(const std::string& id,
                const std::function<bool(const v1::Job&)>& condition) {
    for (const Stopwatch waited;;
         std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
      Scrape();
      v1::Job job = Ask(&Stub::GetJob, id);
      if (condition(job)) return job;
      if (waited.Seconds() < 60) continue;
      ADD_FAILURE() << job.DebugString();
      return job;
    }
  }

  TempFolder folder_;
  CoordinatorServer::Options options_{.listen = {.host = "127.0.0.1"},
                                      .state_dir = folder_.Path("state")};
  std::unique_ptr<CoordinatorServer> server_;
  Endpoint endpoint_;
  std::unique_ptr<Stub> stub_;
  std::vector<std::unique_ptr<Agent>> agents_;
};

TEST_F(Agents, AGangOverBothRestartsOnceAfterACrash) {
  const v1::Job job = Await(Submit("crashes", 3, 20), &v1::Job::has_end_time);
  EXPECT_EQ(job.state(), v1::Job::SUCCEEDED);
  EXPECT_EQ(job.step(), 20);
  ASSERT_EQ(job.failures_size(), 1);
  EXPECT_EQ(job.failures(0).rank(), 1);
}

TEST_F(Agents, WorkersOutliveTheirCoordinator) {
  const std::string id = Submit("long", 4, 1'000'000);
  Await(id, [](const v1::Job& job) {
    return job.workers_size() > 0 &&
           std::ranges::all_of(job.workers(), &v1::Worker::has_metrics);
  });
  StartCoordinator();
  const int step = Ask(&Stub::GetJob, id).step();
  Await(id, [&](const v1::Job& job) { return job.step() > step + 10; });
  Ask(&Stub::CancelJob, id);
  const v1::Job job = Await(id, &v1::Job::has_end_time);
  EXPECT_EQ(job.state(), v1::Job::CANCELLED);
  EXPECT_EQ(job.attempt(), 1);
}

TEST_F(Agents, OneThatLeavesHandsItsJobToTheOther) {
  const std::string id = Submit("long", 2, 1'000'000);
  const std::string node =
      Await(id, [](const v1::Job& job) { return job.step() > 2; })
          .workers(0)
          .node();
  Agent& leaver = *agents_[node == "a" ? 0 : 1];
  leaver.Leave(/*at_once=*/false);
  EXPECT_OK(leaver.AwaitEnd());
  const v1::Job job =
      Await(id, [](const v1::Job& now) { return now.attempt() == 2; });
  EXPECT_NE(job.workers(0).node(), node);
  EXPECT_EQ(job.restarts(), 0);
}

}  // namespace
}  // namespace lockstep
