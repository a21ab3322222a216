#include "worker/cuda/matmul_choice.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "base/stopwatch.h"
#include "base/units.h"
#include "kernels/selftest/gated_scenarios.h"
#include "plan/workload.h"
#include "worker/cuda/grouped_choice.h"
#include "worker/cuda/job_matmuls.h"
#include "worker/cuda/kernel_trial.h"
#include "worker/cuda/known_matmuls.h"
#include "worker/self_test.h"

namespace lockstep {
namespace {

// The seconds that each takes, on random values. One that refuses to launch
// takes for ever.
absl::StatusOr<std::vector<double>> TimeCandidates(
    cuda::CudaDevice& device, const JobMatMul& matmul,
    std::span<const int> candidates) {
  cuda::TrialBench bench(device);
  bench.stream().ExpectCollectives(matmul.beside_collectives);
  MatMul op = matmul.op;
  for (Tensor* tensor : {&op.a, &op.b, &op.bias, &op.out, &op.addend, &op.aux,
                         &op.fp8.out, &op.fp8.transposed}) {
    RETURN_IF_ERROR(PlaceTensor(*tensor, [&](DType dtype, int64_t count) {
      return bench.Normal(dtype, 1, count);
    }));
  }
  if (op.a_scaling != nullptr) {
    ASSIGN_OR_RETURN(
        const Tensor scaling,
        bench.Normal(DType::kF32, 1, sizeof(Fp8Scaling) / sizeof(float)));
    op.a_scaling = op.b_scaling = scaling.As<Fp8Scaling>();
    if (op.fp8.present()) op.fp8.scaling = scaling.As<Fp8Scaling>();
  }
  std::vector<double> seconds;
  for (const int candidate : candidates) {
    seconds.push_back(bench
                          .Time([&] {
                            return device.matmul().RunCandidate(op, candidate,
                                                                bench.queue());
                          })
                          .value_or(INFINITY));
    RETURN_IF_ERROR(device.health().status());
  }
  return seconds;
}

class MatMulChooser {
 public:
  MatMulChooser(const v1::ResolvedJob& job, cuda::CudaDevice& device,
                CheckedMatMuls& checked, Preparation& preparation)
      : job_(job),
        tuning_(job.spec().tuning()),
        device_(device),
        checked_(checked),
        preparation_(preparation) {}

  absl::Status Choose() {
    const Stopwatch stopwatch;
    ASSIGN_OR_RETURN(JobMatMuls all, MatMulsOf(job_, preparation_, device_));
    std::vector<JobMatMul>& matmuls = all.dense;
    const std::span<const JobMatMul> gated = std::ranges::stable_partition(
        matmuls, [](const JobMatMul& matmul) { return !matmul.op.is_gated(); });
    const auto others = std::span<const JobMatMul>(matmuls).first(
        matmuls.size() - gated.size());
    device_.matmul().FuseByDefault(true);
    ASSIGN_OR_RETURN(const bool may_fuse, CublasMayFuse(others));
    for (const JobMatMul& matmul : others)
      RETURN_IF_ERROR(ChooseFor(matmul, may_fuse));
    RETURN_IF_ERROR(
        TryHopper(gated, /*timeout_seconds=*/10 + 20 * stopwatch.Seconds()));
    device_.matmul().FuseByDefault(false);
    LogInfo(
        "Checked {} in {}, and timed {}. For {}, the first candidate was not "
        "the fastest.",
        Plural(std::ssize(matmuls), "matmul"),
        FormatSeconds(stopwatch.Seconds()), timed_, improved_);
    return ChooseGroupedKernels(all.grouped, job_.spec(), device_,
                                preparation_);
  }

 private:
  static std::string KeyOf(const JobMatMul& matmul) {
    return std::string(kMatMulPrefix) + matmul.kind;
  }

  // Every rank would say the same.
  void Notify(const std::string& text) const {
    if (preparation_.decides) preparation_.notify(text);
  }

  absl::StatusOr<bool> CublasMayFuse(std::span<const JobMatMul> matmuls) {
    if (std::ranges::none_of(matmuls, &MatMul::has_epilogue, &JobMatMul::op))
      return false;
    const absl::Status status = CheckEpiloguesOf(job_, device_);
    RETURN_IF_ERROR(device_.health().status());
    if (!status.ok())
      Notify(
          fmt::format("cuBLASLt's epilogues failed their self-test, so the job "
                      "runs without them. {}.",
                      MessageOf(status)));
    return status.ok();
  }

  // In order of preference, but for timing.
  absl::StatusOr<std::vector<int>> CandidatesFor(const JobMatMul& matmul,
                                                 bool may_fuse) {
    if (matmul.op.has_epilogue() && !may_fuse) return std::vector{0};
    ASSIGN_OR_RETURN(
        std::vector<int> candidates,
        checked_.CandidatesFor(matmul.op, matmul.beside_collectives));
    if (MustFuse(matmul))
      std::ranges::rotate(candidates, candidates.begin() + 1);
    if (!tuning_.measure_matmuls()) return candidates;
    const auto stored = preparation_.choices.find(KeyOf(matmul));
    if (stored == preparation_.choices.end()) return candidates;
    int pick = 0;
    if (!absl::SimpleAtoi(stored->second, &pick)) {
      return FailedPrecondition(
          "In {}/kernel-choices.txt, \"{:.200}\" has no number. Remove that "
          "line.",
          job_.spec().output_dir(), stored->first);
    }
    if (pick != 0 || !MustFuse(matmul)) Prefer(pick, candidates);
    return candidates;
  }

  static void Prefer(int pick, std::vector<int>& candidates) {
    std::ranges::stable_partition(candidates,
                                  [&](int one) { return one == pick; });
  }

  bool MustFuse(const JobMatMul& matmul) const {
    return matmul.op.has_epilogue() &&
           tuning_.fusion() == v1::TuningSpec::FUSION_ALWAYS;
  }

  // Whether rank 0 records its pick.
  bool IsMeasured(const JobMatMul& matmul) const {
    return preparation_.decides && tuning_.measure_matmuls() && matmul.is_usual;
  }

  bool NeedsTiming(const JobMatMul& matmul) const {
    return IsMeasured(matmul) && !preparation_.choices.contains(KeyOf(matmul));
  }

  // Moves the fastest to the front. An epilogue that runs apart does so with
  // the plain matmul's pick.
  absl::Status PreferFastest(const JobMatMul& matmul,
                             std::vector<int>& candidates) {
    const auto to_time =
        std::span(candidates)
            .first(candidates.size() - (MustFuse(matmul) ? 1 : 0));
    if (to_time.size() < 2) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<double> seconds,
                     TimeCandidates(device_, matmul, to_time));
    size_t best = 0;
    for (size_t i = 1; i < seconds.size(); ++i) {
      if (seconds[i] < cuda::TrialBench::kWinningShare * seconds[best])
        best = i;
    }
    ++timed_;
    if (best > 0) ++improved_;
    if (matmul.op.is_gated())
      LogInfo(
          "The matmul {} takes {:.3f} ms apart, and {:.3f} ms on the Hopper "
          "kernel.",
          matmul.kind, 1e3 * seconds[0], 1e3 * seconds[1]);
    Prefer(candidates[best], candidates);
    return absl::OkStatus();
  }

  absl::Status ChooseFor(const JobMatMul& matmul, bool may_fuse) {
    ASSIGN_OR_RETURN(std::vector<int> candidates,
                     CandidatesFor(matmul, may_fuse));
    if (NeedsTiming(matmul)) RETURN_IF_ERROR(PreferFastest(matmul, candidates));
    ASSIGN_OR_RETURN(const int pick,
                     checked_.UseFirstRight(
                         matmul.op, matmul.beside_collectives, candidates));
    Keep(matmul, pick);
    return absl::OkStatus();
  }

  void Keep(const JobMatMul& matmul, int pick) {
    if (IsMeasured(matmul))
      preparation_.choices[KeyOf(matmul)] = std::to_string(pick);
  }

  // Those for which the job would time or use it.
  absl::StatusOr<std::vector<const JobMatMul*>> WantingHopper(
      std::span<const JobMatMul> gated) {
    std::vector<const JobMatMul*> wanting;
    for (const JobMatMul& matmul : gated) {
      ASSIGN_OR_RETURN(const std::vector<int> candidates,
                       CandidatesFor(matmul, /*may_fuse=*/true));
      if (candidates.size() > 1 &&
          (candidates.front() != 0 || NeedsTiming(matmul)))
        wanting.push_back(&matmul);
    }
    return wanting;
  }

  // It is used for no matmul unless it is right for all.
  absl::Status TryHopper(std::span<const JobMatMul> gated,
                         double timeout_seconds) {
    KernelTrial trial(device_, preparation_,
                      {.name = "hopper matmul", .title = "The Hopper matmul"});
    ASSIGN_OR_RETURN(const std::vector<const JobMatMul*> wanting,
                     WantingHopper(gated));
    if (wanting.empty() || trial.WasLeftOut()) return absl::OkStatus();
    if (preparation_.decides &&
        std::ranges::any_of(wanting, [&](const JobMatMul* matmul) {
          return NeedsTiming(*matmul) || MustFuse(*matmul);
        }))
      RETURN_IF_ERROR(trial.LeaveOutUntilProven());
    std::vector<int> picks;
    const absl::Status status = trial.Run(timeout_seconds, [&] {
      RETURN_IF_ERROR(SelfTestHopper(wanting.front()->op.activation));
      for (const JobMatMul* matmul : wanting) {
        ASSIGN_OR_RETURN(const int pick, PickForGated(*matmul));
        picks.push_back(pick);
      }
      return absl::OkStatus();
    });
    RETURN_IF_ERROR(device_.health().status());
    if (!status.ok()) {
      Notify(
          fmt::format("The Hopper matmul is left out: {}.", MessageOf(status)));
      return absl::OkStatus();
    }
    for (size_t i = 0; i < wanting.size(); ++i) {
      device_.matmul().Choose(wanting[i]->kind, picks[i]);
      Keep(*wanting[i], picks[i]);
    }
    return absl::OkStatus();
  }

  absl::Status SelfTestHopper(Activation activation) {
    // Two tiles each way, with edges within a tile.
    constexpr GatedShape kShape{.tokens = 144, .width = 80, .mlp_width = 144};
    const Workload work = WorkloadOf(job_.spec());
    std::vector<Scenario> scenarios = {
        GatedMatMuls(work.compute, activation, kShape)};
    if (work.fp8) scenarios.push_back(GatedMatMulsInFp8(kShape));
    return WithContext("it failed its self-test",
                       CheckScenarios(scenarios, {&device_}));
  }

  absl::StatusOr<int> PickForGated(const JobMatMul& matmul) {
    ASSIGN_OR_RETURN(std::vector<int> candidates,
                     CandidatesFor(matmul, /*may_fuse=*/true));
    if (NeedsTiming(matmul)) RETURN_IF_ERROR(PreferFastest(matmul, candidates));
    const int pick = candidates.front();
    RETURN_IF_ERROR(WithContext(
        fmt::format("it is wrong for {}", matmul.kind),
        checked_.Check(matmul.op, matmul.beside_collectives, pick)));
    return pick;
  }

  const v1::ResolvedJob& job_;
  const v1::TuningSpec& tuning_;
  cuda::CudaDevice& device_;
  CheckedMatMuls& checked_;
  Preparation& preparation_;
  int timed_ = 0;
  int improved_ = 0;
};

}  // namespace

absl::Status ChooseMatMuls(const v1::ResolvedJob& job, cuda::CudaDevice& device,
                           CheckedMatMuls& checked, Preparation& preparation) {
  return MatMulChooser(job, device, checked, preparation).Choose();
}

}  // namespace lockstep
