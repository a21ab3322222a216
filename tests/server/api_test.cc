// A real coordinator, called over gRPC, with fake agents.
#include <grpcpp/impl/client_unary_call.h>

#include <filesystem>
#include <future>
#include <set>

#include "base/file.h"
#include "base/secrets.h"
#include "lockstep/v1/job_service.grpc.pb.h"
#include "server/coordinator/database.h"
#include "server/coordinator/server.h"
#include "tests/server/fake_agent.h"
#include "tests/server/fake_jobs.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using absl::StatusCode;
using Stub = v1::JobService::Stub;

template <typename Request>
Request About(const std::string& id) {
  Request request;
  request.set_id(id);
  return request;
}

class Api : public testing::Test {
 protected:
  void SetUp() override { ASSERT_OK(Restart()); }

  absl::Status Restart() {
    server_.reset();
    ASSIGN_OR_RETURN(server_, CoordinatorServer::Start(options_));
    endpoint_ = {.address = server_->address().ToString()};
    stub_ = v1::JobService::NewStub(OpenChannel(endpoint_));
    return absl::OkStatus();
  }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(
      grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                   Response*),
      const Request& request) {
    grpc::ClientContext context;
    SetTimeout(context, std::chrono::seconds(60));
    Response response;
    RETURN_IF_ERROR(FromGrpc((*stub_.*method)(&context, request, &response)));
    return response;
  }

  v1::CreateJobRequest NewJob(const std::string& name = "job") const {
    v1::CreateJobRequest request;
    *request.mutable_spec() = TinySpec(1, data_);
    request.mutable_spec()->set_name(name);
    request.mutable_spec()->set_output_dir(folder_.Path(RandomHex(8)));
    return request;
  }

  std::string Create(const std::string& name = "job") {
    return ValueOf(Call(&Stub::CreateJob, NewJob(name))).id();
  }

  std::vector<v1::JobEvent> Watch(const std::string& id, int64_t after) {
    auto request = About<v1::WatchJobRequest>(id);
    request.set_after_cursor(after);
    grpc::ClientContext context;
    SetTimeout(context, std::chrono::seconds(60));
    const auto reader = stub_->WatchJob(&context, request);
    std::vector<v1::JobEvent> events;
    for (v1::JobEvent event; reader->Read(&event);) events.push_back(event);
    EXPECT_OK(FromGrpc(reader->Finish()));
    return events;
  }

  TempFolder folder_;
  std::string data_ = folder_.Write("data", "");
  CoordinatorServer::Options options_{.listen = {.host = "127.0.0.1"},
                                      .state_dir = folder_.Path("state"),
                                      .policy = {.lease = Seconds(600)}};
  std::unique_ptr<CoordinatorServer> server_;
  Endpoint endpoint_;
  std::unique_ptr<Stub> stub_;
};

TEST_F(Api, OneRequestIdFromTwentyClientsMakesOneJob) {
  v1::CreateJobRequest request = NewJob();
  request.set_request_id("once");
  request.set_validate_only(true);
  const v1::Job preview = ValueOf(Call(&Stub::CreateJob, request));
  EXPECT_EQ(preview.id(), "");
  EXPECT_EQ(preview.spec().checkpoint().keep(), 3);
  request.set_validate_only(false);
  std::vector<std::future<std::string>> calls(20);
  for (auto& call : calls)
    call = std::async(std::launch::async, [&] {
      return ValueOf(Call(&Stub::CreateJob, request)).id();
    });
  std::set<std::string> ids;
  for (auto& call : calls) ids.insert(call.get());
  ASSERT_OK(Restart());
  ASSERT_OK(RemoveRecursively(data_));
  ids.insert(ValueOf(Call(&Stub::CreateJob, request)).id());
  EXPECT_EQ(ids.size(), 1);
  EXPECT_EQ(ValueOf(Call(&Stub::ListJobs, {})).jobs_size(), 1);
  request.mutable_spec()->set_name("other");
  EXPECT_EQ(Call(&Stub::CreateJob, request).status().code(),
            StatusCode::kAlreadyExists);
}

TEST_F(Api, PagesCoverTheFilteredJobsOnceWhileOthersAreDeleted) {
  std::vector<std::string> wanted;
  std::vector<std::string> cancelled;
  for (int i = 0; i < 21; ++i) {
    const std::string id = Create(i % 3 == 0 ? "other" : "it's");
    if (i % 3 == 1) wanted.push_back(id);
    if (i % 3 != 2) continue;
    ASSERT_OK(Call(&Stub::CancelJob, About<v1::CancelJobRequest>(id)));
    cancelled.push_back(id);
  }
  v1::ListJobsRequest request;
  request.set_page_size(3);
  request.set_name("it's");
  request.add_states(v1::Job::QUEUED);
  std::vector<std::string> listed;
  int pages = 0;
  do {
    const v1::ListJobsResponse page = ValueOf(Call(&Stub::ListJobs, request));
    for (const v1::Job& job : page.jobs()) listed.push_back(job.id());
    request.set_page_token(page.next_page_token());
    ASSERT_OK(Call(&Stub::DeleteJob,
                   About<v1::DeleteJobRequest>(cancelled[pages++])));
  } while (!request.page_token().empty());
  EXPECT_EQ(listed, wanted);
  EXPECT_EQ(pages, 3);
}

TEST_F(Api, EachMistakeHasItsStatusCode) {
  const auto code = [](const auto& result) { return result.status().code(); };
  const std::string id = Create();
  EXPECT_EQ(code(Call(&Stub::DeleteJob, About<v1::DeleteJobRequest>(id))),
            StatusCode::kFailedPrecondition);
  ASSERT_OK(Call(&Stub::CancelJob, About<v1::CancelJobRequest>(id)));
  EXPECT_EQ(code(Call(&Stub::ResumeJob, About<v1::ResumeJobRequest>(id))),
            StatusCode::kFailedPrecondition);
  ASSERT_OK(Call(&Stub::DeleteJob, About<v1::DeleteJobRequest>(id)));
  EXPECT_EQ(code(Call(&Stub::PauseJob, About<v1::PauseJobRequest>(id))),
            StatusCode::kNotFound);
  EXPECT_EQ(code(Call(&Stub::DrainNode, {})), StatusCode::kNotFound);
  v1::ListJobsRequest list;
  list.set_page_token("junk");
  EXPECT_EQ(code(Call(&Stub::ListJobs, list)), StatusCode::kInvalidArgument);
  EXPECT_EQ(code(Call(&Stub::CreateJob, NewJob(std::string(129, 'n')))),
            StatusCode::kInvalidArgument);
  EXPECT_EQ(code(Call(&Stub::CreateJob, NewJob(std::string(5 << 20, 'n')))),
            StatusCode::kResourceExhausted);
  v1::CreateJobRequest request = NewJob();
  request.set_request_id(std::string(129, 'r'));
  EXPECT_EQ(code(Call(&Stub::CreateJob, request)),
            StatusCode::kInvalidArgument);
  request = NewJob();
  v1::JobSpec::GetReflection()
      ->MutableUnknownFields(request.mutable_spec())
      ->AddVarint(99, 1);
  EXPECT_EQ(code(Call(&Stub::CreateJob, request)),
            StatusCode::kInvalidArgument);
}

TEST_F(Api, AWatcherResumesFromItsCursorAndSeesWhereHistoryWasDropped) {
  const std::string id = Create();
  FakeAgent agent(endpoint_, FakeNode{"a"}.Hello());
  ASSERT_TRUE(agent.Read()->has_welcome());
  const internal::WorkerId worker = agent.Read()->start().id();
  internal::WorkerReport report;
  for (int step = 1; step <= 10'100; ++step) {
    report.mutable_step()->set_step(step);
    agent.Report(worker, report);
  }
  report.mutable_exited()->set_kind(internal::WorkerOutcome::COMPLETED);
  agent.Report(worker, report);
  const std::vector<v1::JobEvent> tail = Watch(id, 10'100);
  ASSERT_EQ(tail.size(), 3);
  EXPECT_EQ(tail.back().job().state(), v1::Job::SUCCEEDED);
  ASSERT_OK(Restart());
  const std::vector<v1::JobEvent> kept = Watch(id, 0);
  EXPECT_EQ(kept.size(), 10'000);
  EXPECT_EQ(kept.front().cursor(), 104);
  EXPECT_EQ(kept.back().cursor(), tail.back().cursor());
}

TEST_F(Api, AnAgentOfAnotherVersionIsToldBoth) {
  internal::AgentMessage hello = FakeNode{"a"}.Hello();
  hello.mutable_hello()->set_version("9.9.9");
  EXPECT_TRUE(FailsWith(FakeAgent(endpoint_, hello).Finish(),
                        {"9.9.9", LOCKSTEP_VERSION}));
  hello = FakeNode{"a"}.Hello();
  hello.mutable_hello()->clear_protocol();
  EXPECT_TRUE(FailsWith(FakeAgent(endpoint_, hello).Finish(),
                        {"protocol 0", "protocol 3"}));
  EXPECT_EQ(ValueOf(Call(&Stub::ListNodes, {})).nodes_size(), 0);
}

TEST_F(Api, ANewerOrDamagedDatabaseIsRefusedAndLeftAsItIs) {
  server_.reset();
  const std::string path = folder_.Path("state/lockstep.db");
  ASSERT_OK(ValueOf(Database::Open(path)).Run("PRAGMA user_version = 99"));
  const std::string before = Contents(path);
  EXPECT_TRUE(FailsWith(Restart(), {path, "version 99", "Upgrade"}));
  EXPECT_TRUE(Contents(path) == before);
  folder_.Write("state/lockstep.db", std::string(4096, 'x'));
  EXPECT_TRUE(FailsWith(Restart(), {path, "not a database", "Restore"}));
}

// tests/stored holds what each released schema version wrote. Never rewrite it.
TEST_F(Api, WhatSchemaVersion1StoredStillOpens) {
  server_.reset();
  options_.state_dir = folder_.Path("stored");
  std::filesystem::copy(SourcePath("tests/stored/state-v1"),
                        options_.state_dir);
  ASSERT_OK(Restart());
  std::map<std::string, v1::Job> jobs;
  const v1::ListJobsResponse listed = ValueOf(Call(&Stub::ListJobs, {}));
  for (const v1::Job& job : listed.jobs())
    jobs[job.name()] =
        ValueOf(Call(&Stub::GetJob, About<v1::GetJobRequest>(job.id())));
  ASSERT_EQ(jobs.size(), 5);
  for (const auto& [name, job] : jobs)
    EXPECT_EQ(v1::Job::State_Name(job.state()), name);
  EXPECT_EQ(jobs["RUNNING"].workers(0).node(), "a");
  EXPECT_EQ(jobs["QUEUED"].spec().resources().workers(), 5);
  EXPECT_EQ(jobs["SUCCEEDED"].failures(0).node(), "a");
  EXPECT_EQ(Watch(jobs["SUCCEEDED"].id(), 0).back().job().step(), 6);

  FakeAgent drained(endpoint_, FakeNode{"b"}.Hello());
  ASSERT_TRUE(drained.Read()->has_welcome());
  EXPECT_EQ(ValueOf(Call(&Stub::ListNodes, {})).nodes(0).state(),
            v1::Node::DRAINED);
  FakeAgent agent(endpoint_, FakeNode{"a"}.Hello());
  ASSERT_TRUE(agent.Read()->has_welcome());
  const internal::TrainTask task = agent.Read()->start();
  EXPECT_EQ(task.id().job_id(), jobs["RUNNING"].id());
  EXPECT_EQ(task.id().attempt(), 2);
  EXPECT_EQ(task.job().train_files(0).paths_size(), 1);
}

// Each has one job that succeeded on two slots. Version 1 had no accounts, and
// they start from the jobs that it remembers.
TEST_F(Api, EachSchemaVersionOpensWithItsAccountsAndKeepsNewChanges) {
  for (const auto& [stored, owner] :
       {std::pair{"state-v1-usage", ""}, {"state-v2", "trainer"}}) {
    options_.state_dir = folder_.Path(stored);
    std::filesystem::copy(SourcePath(fmt::format("tests/stored/{}", stored)),
                          options_.state_dir);
    ASSERT_OK(Restart());
    const v1::Job job = ValueOf(Call(&Stub::ListJobs, {})).jobs(0);
    EXPECT_EQ(job.owner(), owner);
    EXPECT_GT(job.usage().device_seconds(), 0);
    ASSERT_OK(Restart());
    ASSERT_OK(Call(&Stub::DeleteJob, About<v1::DeleteJobRequest>(job.id())));
    ASSERT_OK(Restart());
    const v1::ListUsageResponse usage = ValueOf(Call(&Stub::ListUsage, {}));
    ASSERT_EQ(usage.users_size(), 1);
    EXPECT_EQ(usage.users(0).user(), owner);
    EXPECT_NEAR(usage.users(0).usage().device_seconds(),
                job.usage().device_seconds(), 1e-9);
    const v1::ListChangesResponse listed =
        ValueOf(Call(&Stub::ListChanges, {}));
    ASSERT_EQ(listed.changes_size(), job.owner().empty() ? 1 : 2);
    EXPECT_EQ(listed.changes().rbegin()->action(), "delete");
  }
}

// Sends one empty message, whatever kind of method it is.
StatusCode CallByName(const Endpoint& endpoint, const std::string& method) {
  grpc::ClientContext context;
  SetTimeout(context, std::chrono::seconds(60));
  v1::DeleteJobResponse empty;
  return FromGrpc(
             grpc::internal::BlockingUnaryCall(
                 OpenChannel(endpoint).get(),
                 grpc::internal::RpcMethod(
                     method.c_str(), grpc::internal::RpcMethod::NORMAL_RPC),
                 &context, v1::DeleteJobResponse(), &empty))
      .code();
}

TEST_F(Api, EveryMethodNeedsATokenOfItsRole) {
  ASSERT_OK(CreateCredentials(folder_.Path("keys"), {"head"}));
  options_.credentials = ValueOf(Credentials::Load(folder_.Path("keys")));
  ASSERT_OK(Restart());
  const auto as = [&](const std::string& role) {
    return ValueOf(Endpoint::Load(
        endpoint_.address, folder_.Path("keys/ca.pem"),
        role.empty() ? "" : folder_.Path("keys/" + role + ".token")));
  };
  Endpoint impostor = as("submitter");
  impostor.token.back() ^= 1;

  using Roles = std::set<std::string>;
  std::map<std::string, Roles> methods = {
      {"/lockstep.internal.ClusterService/Attach", {"agent"}},
      {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
       {"reader", "submitter"}}};
  const auto& service = *v1::GetJobRequest::descriptor()->file()->service(0);
  for (int i = 0; i < service.method_count(); ++i) {
    const std::string& name = service.method(i)->name();
    const bool reads = testing::Value(
        name, testing::ContainsRegex("^(Get|List|Watch|Read|Diagnose)"));
    methods["/lockstep.v1.JobService/" + name] =
        reads ? Roles{"reader", "submitter"} : Roles{"submitter"};
  }
  ASSERT_GE(methods.size(), 19);
  for (const auto& [method, roles] : methods) {
    SCOPED_TRACE(method);
    EXPECT_EQ(CallByName(endpoint_, method), StatusCode::kUnavailable)
        << "without TLS";
    EXPECT_EQ(CallByName(as(""), method), StatusCode::kUnauthenticated);
    EXPECT_EQ(CallByName(impostor, method), StatusCode::kUnauthenticated);
    for (const std::string role : {"reader", "submitter", "agent"}) {
      const StatusCode code = CallByName(as(role), method);
      if (roles.contains(role)) {
        EXPECT_THAT(code, testing::AnyOf(StatusCode::kOk, StatusCode::kNotFound,
                                         StatusCode::kInvalidArgument,
                                         StatusCode::kFailedPrecondition));
      } else {
        EXPECT_EQ(code, StatusCode::kPermissionDenied) << role;
      }
    }
  }
  EXPECT_EQ(CallByName(as(""), "/grpc.health.v1.Health/Check"),
            StatusCode::kOk);
}

}  // namespace
}  // namespace lockstep
