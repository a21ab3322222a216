// A coordinator, two agents and their workers, as separate processes.
// tests/cluster has them under faults.
#include <csignal>
#include <cstdlib>

#include "tests/end_to_end/command.h"

namespace lockstep {
namespace {

constexpr const char* kEndless = "training.steps=1000000";

class RealCluster : public JobTest {
 protected:
  void SetUp() override {
    StartCoordinator("127.0.0.1:0");
    for (const char* name : {"a", "b"})
      agents_.push_back(std::make_unique<Command>(
          Arguments{"agent", "--name", name, "--cpu-slots", "1"}));
    ASSERT_TRUE(
        Eventually([&] { return Ask({"nodes"})["nodes"].size() == 2; }));
  }

  void StartCoordinator(const std::string& listen) {
    coordinator_ = std::make_unique<Command>(
        Arguments{"coordinator", "--state-dir", folder_.Path("state"),
                  "--listen", listen});
    ASSERT_TRUE(Eventually([&] {
      return coordinator_->ErrorsSoFar().find('\n') != std::string::npos;
    }));
    const std::string log = coordinator_->ErrorsSoFar();
    const size_t begin = log.find("127.0.0.1:");
    address_ = log.substr(begin, log.find('\n') - begin);
    setenv("LOCKSTEP_COORDINATOR", address_.c_str(), 1);
  }

  static Json Ask(Arguments arguments) {
    arguments.emplace_back("--json");
    const Result result = Lockstep(arguments);
    EXPECT_TRUE(Succeeded(result));
    return Json::parse(result.out, nullptr, /*allow_exceptions=*/false);
  }

  std::string Submit(const Arguments& settings) const {
    const Result result = Lockstep(With("submit", settings));
    EXPECT_TRUE(Succeeded(result));
    EXPECT_THAT(result.out, testing::MatchesRegex("job-[0-9a-f]+\n"));
    return result.out.substr(0, result.out.size() - 1);
  }

  // An endless job on both nodes, once it has taken a step.
  Json StartTraining() {
    const std::string id = Submit({kEndless, "resources.workers=2"});
    EXPECT_TRUE(Eventually([&] { return Ask({"status", id})["step"] > 0; }));
    return Ask({"status", id});
  }

  std::string address_;
  std::unique_ptr<Command> coordinator_;
  std::vector<std::unique_ptr<Command>> agents_;
};

TEST_F(RealCluster, AJobSpansNodesAndEveryCommandSeesIt) {
  const std::string id = Submit({"resources.workers=2", "name=my {job}"});
  EXPECT_TRUE(Succeeded(Lockstep({"wait", id})));
  const std::vector<double> want =
      ValueOf(ReadJsonObject(Golden("llama/expected.json")))["losses"];
  EXPECT_THAT(Column("loss"),
              testing::Pointwise(testing::DoubleNear(1e-4), want));

  const Json job = Ask({"status", id});
  EXPECT_EQ(job["state"], "SUCCEEDED");
  EXPECT_EQ(job["step"], 20);
  EXPECT_NE(job["workers"][0]["node"], job["workers"][1]["node"]);
  EXPECT_EQ(job["workers"][1]["metrics"]["step"], 20);
  EXPECT_TRUE(Mentions(Lockstep({"status", id}).out,
                       {"succeeded", "20/20", folder_.Path("out/model")}));
  EXPECT_TRUE(Mentions(Lockstep({"jobs"}).out, {id, "my {job}", "succeeded"}));
  EXPECT_TRUE(
      Mentions(Lockstep({"logs", id}).out,
               {"[rank 0]", "[rank 1]", "Saved a checkpoint of step 20"}));
  const Result watch = Lockstep({"watch", id, "--json"});
  EXPECT_TRUE(Exited(watch, 0, {"step 20/20", "The model is in"}));
  for (int step = 1; step <= 20; ++step)
    EXPECT_TRUE(
        Mentions(watch.out, {fmt::format("\"step\":{{\"step\":{},", step)}));
  EXPECT_TRUE(Exited(Lockstep({"cancel", id}), 1, {"already succeeded"}));
}

TEST_F(RealCluster, CancelSavesAndLetsTheQueueMove) {
  const std::string first = StartTraining()["id"];
  const std::string too_large =
      Submit({"resources.workers=3", Set("output_dir", "large")});
  const std::string next = Submit({Set("output_dir", "next")});
  EXPECT_TRUE(Mentions(Ask({"status", too_large})["message"],
                       {"needs 3 slots", "have 2"}));
  EXPECT_EQ(Ask({"status", next})["state"], "QUEUED");

  EXPECT_TRUE(Succeeded(Lockstep({"cancel", first})));
  EXPECT_TRUE(Exited(Lockstep({"wait", first}), 1, {"Stopped after step"}));
  const Json cancelled = Ask({"status", first});
  EXPECT_EQ(cancelled["state"], "CANCELLED");
  EXPECT_TRUE(PathExists(folder_.Path(
      fmt::format("out/checkpoints/attempt-0001/step-{:08}/manifest.json",
                  cancelled["step"].get<int>()))));
  EXPECT_TRUE(Succeeded(Lockstep({"wait", next})));
  EXPECT_EQ(Ask({"cancel", too_large})["state"], "CANCELLED");
}

TEST_F(RealCluster, MistakesAreExplained) {
  EXPECT_TRUE(Exited(Lockstep({"status", "job-0"}), 1, {"no job \"job-0\""}));
  EXPECT_TRUE(Exited(Lockstep({"watch", "job-0"}), 1, {"no job"}));
  EXPECT_TRUE(Exited(Lockstep({"logs", "job-0"}), 1, {"no job"}));
  EXPECT_TRUE(Exited(Lockstep(With("submit", {"training.steps=0"})), 2,
                     {"--set training.steps=0", "at least 1"}));
  EXPECT_TRUE(
      Exited(Lockstep({"agent", "--name", "a"}), 1, {"already connected"}));
  EXPECT_TRUE(
      Exited(Lockstep({"coordinator", "--state-dir", folder_.Path("state"),
                       "--listen", "127.0.0.1:0"}),
             1, {"another coordinator"}));
  EXPECT_TRUE(Exited(Lockstep({"coordinator", "--state-dir",
                               folder_.Path("other"), "--listen", address_}),
                     1, {"Cannot listen on " + address_}));
  // With the state folder taken, this would not listen even if its guard
  // failed.
  EXPECT_TRUE(Exited(Lockstep({"coordinator", "--state-dir",
                               folder_.Path("state"), "--listen", "0.0.0.0:0"}),
                     2, {"--insecure"}));
  EXPECT_TRUE(
      Exited(Lockstep({"jobs", "--coordinator", "no-port"}), 2, {"HOST:PORT"}));
  coordinator_->process().Signal(SIGTERM);
  EXPECT_TRUE(Succeeded(coordinator_->Finish()));
  EXPECT_TRUE(Exited(Lockstep({"jobs"}), 1,
                     {"No answer from a coordinator at " + address_}));
}

}  // namespace
}  // namespace lockstep
