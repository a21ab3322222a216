// The rules of a diagnosis, on made-up steps of jobs that no test could run.
#include <cmath>

#include "base/json.h"
#include "base/random.h"
#include "fit/fit.h"
#include "server/cluster/usage_meter.h"
#include "server/diagnosis/diagnose.h"
#include "server/monitor/trace_format.h"
#include "tests/server/fake_jobs.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using v1::Finding;

// Llama 7B on nodes of eight H100s. A rank computes for about a second a step.
class Gang {
 public:
  explicit Gang(int workers, uint64_t seed = 1, const char* preset = "llama-7b")
      : random(seed), slowdown(workers, 1), observations_(workers) {
    v1::JobSpec spec = TinySpec(workers);
    spec.mutable_model()->set_preset(preset);
    spec.mutable_data()->set_sequence_length(4096);
    spec.mutable_training()->set_global_batch_size(2 * workers);
    job_ = ResolveUnread(spec);
    v1::Gpu gpu;
    gpu.set_model("NVIDIA H100 80GB HBM3");
    gpu.set_memory_bytes(int64_t{80} << 30);
    hardware = GpuNode(gpu, 8);
    FitJob(job_, hardware);
    state_.set_state(v1::Job::RUNNING);
    for (int rank = 0; rank < workers; ++rank) {
      v1::Worker& worker = *state_.add_workers();
      worker.set_rank(rank);
      worker.set_node(fmt::format("n{}", rank / 8));
      worker.set_gpu(fmt::format("GPU-{}", rank));
      worker.set_pid(100 + rank);
    }
  }

  double Between(double least, double most) {
    return least +
           (most - least) * static_cast<double>(random.Bits() % 1001) / 1000;
  }

  // Every rank waits for the slowest, as in a real gang.
  void Step(int count) {
    for (; count > 0; --count) {
      std::vector<double> work = slowdown;
      for (double& seconds : work) seconds *= Between(1 - noise, 1 + noise);
      const double slowest = std::ranges::max(work);
      state_.set_step(state_.step() + 1);
      for (int rank = 0; rank < std::ssize(work); ++rank) {
        v1::StepMetrics step;
        step.set_step(state_.step());
        step.set_tokens(job_.spec().training().global_batch_size() * 4096);
        if (pair_tokens > 0) step.set_pair_tokens(pair_tokens);
        step.set_input_tokens(pair_tokens > 0 ? pair_tokens : step.tokens());
        step.set_effective_experts_min(effective_experts);
        step.set_step_seconds(slowest + 0.02);
        step.set_forward_seconds(0.3 * work[rank]);
        step.set_backward_seconds(0.65 * work[rank]);
        step.set_optimizer_seconds(0.05 * work[rank]);
        step.set_exposed_communication_seconds(slowest - work[rank] + 0.02);
        step.set_communication_seconds(slowest - work[rank] + 0.5);
        step.set_communication_bytes(10e9);
        Hear(rank, step);
      }
    }
  }

  void Hear(int rank, const v1::StepMetrics& step) {
    observations_.HearStep(rank, step);
  }

  // Gives the rank's GPU this reading for some seconds.
  void Sense(int rank, internal::GpuReading reading) {
    reading.set_uuid(state_.workers(rank).gpu());
    for (int i = 0; i < 5; ++i) {
      internal::Telemetry telemetry;
      telemetry.set_seconds(++seconds_);
      reading.set_joules(500 * seconds_);
      *telemetry.add_gpus() = reading;
      observations_.HearNode(state_, rank, telemetry);
    }
  }

  v1::Diagnosis Diagnose() const {
    return DiagnoseAttempt({state_, job_.spec(), job_, observations_},
                           [&] { return hardware; });
  }

  v1::JobSpec& spec() { return *job_.mutable_spec(); }

  Random random;
  int pair_tokens = 0;
  double effective_experts = 0;
  std::vector<double> slowdown;
  double noise = 0.03;
  Hardware hardware;

 private:
  v1::ResolvedJob job_;
  v1::Job state_;
  Observations observations_;
  double seconds_ = 0;
};

std::vector<Finding::Cause> CausesOf(const v1::Diagnosis& diagnosis) {
  std::vector<Finding::Cause> causes;
  for (const Finding& finding : diagnosis.findings())
    causes.push_back(finding.cause());
  return causes;
}

TEST(Diagnosis, NoiseAndOneHiccupAccuseNobody) {
  for (uint64_t seed = 1; seed <= 30; ++seed) {
    Gang gang(8 * (1 + static_cast<int>(seed % 4)), seed);
    gang.noise = gang.Between(0, 0.15);
    gang.Step(static_cast<int>(gang.Between(20, 150)));
    double& victim = gang.slowdown[seed % gang.slowdown.size()];
    victim = gang.Between(2, 60);
    gang.Step(1);
    victim = 1;
    gang.Step(static_cast<int>(gang.Between(0, 60)));
    EXPECT_EQ(gang.Diagnose().message(), "Nothing found.") << seed;
  }
}

TEST(Diagnosis, NamesARouterThatHasCollapsedAndNotOneThatIsUneven) {
  Gang gang(8, /*seed=*/1, "qwen3-30b-a3b");
  const auto causes_after = [&](int steps, double effective_experts) {
    gang.effective_experts = effective_experts;
    gang.Step(steps);
    return CausesOf(gang.Diagnose());
  };
  const auto collapse = testing::Contains(Finding::ROUTER_COLLAPSE);
  EXPECT_THAT(causes_after(30, 40), testing::Not(collapse));
  EXPECT_THAT(causes_after(2, 9), testing::Not(collapse));
  EXPECT_THAT(causes_after(40, 9), collapse);
  EXPECT_THAT(causes_after(2, 60), testing::Not(collapse));
}

TEST(Diagnosis, NamesAnySlowRankAndWhatItCosts) {
  for (uint64_t seed = 1; seed <= 30; ++seed) {
    Gang gang(8 * (1 + static_cast<int>(seed % 4)), seed);
    const auto slow =
        static_cast<int>(gang.random.Bits() % gang.slowdown.size());
    const double factor = gang.slowdown[slow] = gang.Between(1.2, 5);
    gang.Step(40);
    const v1::Diagnosis diagnosis = gang.Diagnose();
    ASSERT_THAT(CausesOf(diagnosis), ElementsAre(Finding::STRAGGLER)) << seed;
    const Finding& finding = diagnosis.findings(0);
    EXPECT_THAT(finding.ranks(), ElementsAre(slow));
    EXPECT_THAT(finding.nodes(), ElementsAre(fmt::format("n{}", slow / 8)));
    EXPECT_NEAR(finding.lost_share(), 1 - 1 / factor, 0.03);
  }
}

TEST(Diagnosis, NamesASlowNodeThatIsHalfOfTheGangAndForgetsIt) {
  Gang gang(16);
  std::fill(gang.slowdown.begin() + 8, gang.slowdown.end(), 1.5);
  gang.Step(30);
  const v1::Diagnosis diagnosis = gang.Diagnose();
  ASSERT_THAT(CausesOf(diagnosis), ElementsAre(Finding::STRAGGLER));
  EXPECT_EQ(diagnosis.findings(0).ranks_size(), 8);
  EXPECT_THAT(diagnosis.findings(0).nodes(), ElementsAre("n1"));
  gang.slowdown.assign(16, 1);
  gang.Step(60);
  EXPECT_THAT(CausesOf(gang.Diagnose()), IsEmpty());
}

TEST(Diagnosis, AStragglerWhoseGpuIsHotIsReportedOnceForItsReason) {
  Gang gang(8);
  gang.slowdown[5] = 2;
  gang.Step(20);
  internal::GpuReading reading;
  reading.set_max_sm_hertz(2e9);
  reading.set_sm_hertz(1.5e9);
  for (int rank = 0; rank < 8; ++rank) {
    reading.set_throttles(rank == 5 ? 0x48 : 0x4);
    gang.Sense(rank, reading);
  }
  const v1::Diagnosis diagnosis = gang.Diagnose();
  ASSERT_THAT(CausesOf(diagnosis), ElementsAre(Finding::THERMAL_THROTTLING));
  EXPECT_THAT(diagnosis.findings(0).ranks(), ElementsAre(5));
  EXPECT_NEAR(diagnosis.findings(0).lost_share(), 0.5, 0.03);
  EXPECT_FALSE(diagnosis.findings(0).estimated());
}

TEST(Diagnosis, AWorkerInAContainerIsNotItsOwnStranger) {
  Gang gang(8);
  gang.Step(20);
  internal::GpuReading reading;
  reading.add_processes()->set_pid(90'001);
  gang.Sense(2, reading);
  EXPECT_THAT(CausesOf(gang.Diagnose()), IsEmpty());
  reading.add_processes()->set_pid(90'002);
  gang.Sense(2, reading);
  EXPECT_THAT(CausesOf(gang.Diagnose()), ElementsAre(Finding::FOREIGN_PROCESS));
}

TEST(Diagnosis, MfuIsTheUsualFormulaAndNeedsAKnownPeak) {
  Gang gang(16);
  gang.noise = 0;
  gang.Step(10);
  for (int rank = 0; rank < 16; ++rank) gang.Sense(rank, {});
  const v1::Performance speed = gang.Diagnose().performance();
  // Llama 7B multiplies by 6.607e9 of its weights, in 32 layers of width 4096.
  const double flops_a_token = 6 * 6.607e9 + 6.0 * 32 * 4096 * 4096;
  const double tokens_a_second = 32 * 4096 / 1.02;
  EXPECT_NEAR(speed.mfu(), flops_a_token * tokens_a_second / (16 * 989e12),
              1e-4);
  EXPECT_NEAR(speed.joules_per_token(), 16 * 500 / tokens_a_second, 1e-6);
  EXPECT_NEAR(speed.bus_bytes_per_second(), 20e9, 1e4);
  gang.hardware.known_model = false;
  EXPECT_FALSE(gang.Diagnose().performance().has_mfu());
}

TEST(Diagnosis, MfuUnderDpoCountsTheTokensThatThePairsHold) {
  Gang gang(16);
  gang.spec().mutable_training()->set_objective(
      v1::TrainingSpec::OBJECTIVE_DPO);
  gang.noise = 0;
  gang.pair_tokens = 200'000;  // Of 262,144 that its rows could hold.
  gang.Step(10);
  // The classifier's 131e6 weights count for the trained tokens alone.
  const double flops = 200e3 * (6 * 6.476e9 + 6.0 * 32 * 4096 * 4096) +
                       32 * 4096 * 6 * 131.072e6;
  EXPECT_NEAR(gang.Diagnose().performance().mfu(), flops / (1.02 * 16 * 989e12),
              1e-4);
}

TEST(Diagnosis, AnyReportsGiveFiniteFigures) {
  const std::array odd = {0.0,   -1.0,        1e-300,          0.5,
                          1e300, double{NAN}, double{INFINITY}};
  for (uint64_t seed = 1; seed <= 20; ++seed) {
    Gang gang(8, seed);
    for (int i = 0; i < 8 * 60; ++i) {
      v1::StepMetrics step;
      const auto& fields = *v1::StepMetrics::descriptor();
      for (int f = 0; f < fields.field_count(); ++f) {
        if (fields.field(f)->type() ==
            google::protobuf::FieldDescriptor::TYPE_DOUBLE)
          v1::StepMetrics::GetReflection()->SetDouble(
              &step, fields.field(f), odd[gang.random.Bits() % odd.size()]);
      }
      step.set_step(gang.random.Bits() % 300 == 0 ? -5 : 1 + i / 8);
      gang.Hear(i % 8, step);
    }
    const v1::Diagnosis diagnosis = gang.Diagnose();
    EXPECT_THAT(diagnosis.DebugString(),
                testing::Not(testing::ContainsRegex(" -?(nan|inf)\\b")));
    for (const Finding& finding : diagnosis.findings())
      EXPECT_TRUE(finding.lost_share() >= 0 && finding.lost_share() <= 1);
  }
}

TEST(Usage, CountsTheStepsThatWereTakenWhileTheCoordinatorWasAway) {
  v1::Usage usage;
  UsageMeter meter(Seconds(0), /*devices=*/4, /*hourly_price=*/9);
  v1::StepMetrics step;
  step.set_step_seconds(10);
  step.set_checkpoint_seconds(1);
  step.set_tokens(100);
  for (int i = 0; i < 10; ++i)
    meter.CountStep(step, /*is_new=*/i >= 2, Seconds(1), usage);
  EXPECT_EQ(usage.running_seconds(), 100);
  EXPECT_EQ(usage.useful_seconds(), 72);
  EXPECT_EQ(usage.tokens(), 800);
  EXPECT_NEAR(usage.cost(), 1, 1e-12);
}

TEST(Prices, TheLongestModelThatMatchesDecides) {
  const PriceList prices = ValueOf(PriceList::Parse({"h100=3", "H100 PCIe=2"}));
  EXPECT_EQ(prices.For("NVIDIA H100 PCIe"), 2);
  EXPECT_EQ(prices.For("NVIDIA H100 80GB HBM3"), 3);
  EXPECT_EQ(prices.For("cpu"), std::nullopt);
  EXPECT_FALSE(PriceList::Parse({"1", "2"}).ok());
}

TEST(TraceFormat, SpansOfATrackNestAndStartAfterZero) {
  Random random(1);
  JobTrace trace;
  trace.job.add_workers()->set_node("\"\xff");
  trace.job.add_workers()->set_rank(1);
  for (int i = 0; i < 15'000; ++i) {
    internal::RankTrace::Span& span = *trace.ranks[0].add_spans();
    span.set_track("compute");
    span.set_start_seconds(1e-4 * static_cast<double>(random.Bits() % 90'000) -
                           1);
    span.set_seconds(1e-4 * static_cast<double>(random.Bits() % 30));
  }
  std::vector<std::string> pieces;
  FormatTrace(trace,
              [&](const std::string& piece) { pieces.push_back(piece); });
  ASSERT_EQ(pieces.size(), 2);
  const Json events = Json::parse(pieces[0] + pieces[1])["traceEvents"];
  EXPECT_EQ(events.size(), 15'003);
  EXPECT_EQ(events.back()["args"]["name"], "rank 1 on  (no answer)");
  std::vector<int64_t> ends;
  for (const Json& event : events) {
    if (event["ph"] != "X") continue;
    const int64_t start = std::llround(1000 * event["ts"].get<double>());
    const int64_t end = start + std::llround(1000 * event["dur"].get<double>());
    std::erase_if(ends, [&](int64_t open) { return open <= start; });
    ASSERT_TRUE(start >= 0 && (ends.empty() || end <= ends.back())) << event;
    ends.push_back(end);
  }
}

}  // namespace
}  // namespace lockstep
