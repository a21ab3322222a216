#include "worker/cuda/matmul_choice.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "base/stopwatch.h"
#include "base/units.h"
#include "kernels/cuda/trial_bench.h"
#include "kernels/unfused.h"
#include "worker/engine/dry_run.h"
#include "worker/engine/trainer.h"
#include "worker/self_test.h"

namespace lockstep {
namespace {

// Output folders store it, before each kind of matmul.
constexpr std::string_view kMatMulPrefix = "matmul ";

struct StepMatMul {
  MatMul op;  // Its memory is gone.
  bool beside_collectives;
};

class MatMulRecorder final : public DryRunStream {
 public:
  explicit MatMulRecorder(std::vector<StepMatMul>& matmuls)
      : matmuls_(matmuls) {}

  void Run(const Op& op) override {
    const auto* matmul = std::get_if<MatMul>(&op);
    if (matmul == nullptr) return;
    // An epilogue competes with the best of the plain matmul's offers.
    RunUnfused(*matmul, [&]<typename Plain>(const Plain& plain) {
      if constexpr (std::is_same_v<Plain, MatMul>)
        matmuls_.push_back({plain, beside_collectives_});
    });
    if (matmul->aux.present())
      matmuls_.push_back({*matmul, beside_collectives_});
  }
  void ExpectCollectives(bool expected) override {
    beside_collectives_ = expected;
  }

 private:
  std::vector<StepMatMul>& matmuls_;
  bool beside_collectives_ = false;
};

// Those of rank 0's rehearsal, which has every kind that a whole step has.
absl::StatusOr<std::vector<StepMatMul>> MatMulsOf(const v1::ResolvedJob& job) {
  std::vector<StepMatMul> matmuls;
  DryRunDevice device(
      [&] { return std::make_unique<MatMulRecorder>(matmuls); });
  const Workload work = WorkloadOf(job.spec());
  AbsentPeers peers(0, work.workers);
  AbsentPeers group(0, work.shard_group);
  AbsentPeers replicas(0, work.replicas());
  RETURN_IF_ERROR(Trainer::Create(
                      job, device, peers, [] { return false; },
                      work.has_shard_groups() ? ShardGroups{&group, &replicas}
                                              : ShardGroups{})
                      .status());
  return matmuls;
}

// Points `tensor` at random values, with its stride and alignment as they were.
absl::Status Realize(cuda::TrialBench& bench, Tensor& tensor) {
  if (!tensor.present()) return absl::OkStatus();
  const int64_t skipped_bytes = cuda::AlignmentOf(tensor) % 256;
  ASSIGN_OR_RETURN(const Tensor memory,
                   bench.Normal(tensor.dtype, 1,
                                tensor.rows * tensor.stride + skipped_bytes));
  tensor.data = memory.data + skipped_bytes;
  return absl::OkStatus();
}

absl::StatusOr<int> FastestOffer(cuda::CudaDevice& device, StepMatMul matmul,
                                 const std::string& kind) {
  // A later offer must win by more than the timer's noise.
  constexpr double kMargin = 0.98;
  cuda::MatMulEngine& engine = device.matmul();
  cuda::TrialBench bench(device);
  bench.stream().ExpectCollectives(matmul.beside_collectives);
  MatMul& op = matmul.op;
  for (Tensor* tensor : {&op.a, &op.b, &op.bias, &op.out, &op.addend, &op.aux})
    RETURN_IF_ERROR(Realize(bench, *tensor));
  if (op.a_scaling != nullptr) {
    ASSIGN_OR_RETURN(const Tensor scaling,
                     bench.Normal(DType::kF32, 1, kFloatsInAnFp8Scaling));
    op.a_scaling = op.b_scaling = scaling.As<Fp8Scaling>();
  }
  ASSIGN_OR_RETURN(const int offers, engine.CountOffers(op, bench.queue()));
  int best = 0;
  double best_seconds = INFINITY;
  for (int offer = 0; offer < offers && offers > 1; ++offer) {
    engine.ChooseOffer(kind, offer);
    // One that refuses to launch is passed over.
    const double seconds =
        bench.Time([&] { return engine.Run(op, bench.queue()); })
            .value_or(INFINITY);
    RETURN_IF_ERROR(device.health().status());
    if (seconds >= kMargin * best_seconds) continue;
    best = offer;
    best_seconds = seconds;
  }
  return best;
}

absl::Status MeasureNewMatMuls(const std::vector<StepMatMul>& matmuls,
                               cuda::CudaDevice& device,
                               KernelChoices& choices) {
  const Stopwatch stopwatch;
  cuda::TrialBench idle(device);
  int measured = 0;
  int improved = 0;
  for (const StepMatMul& matmul : matmuls) {
    idle.stream().ExpectCollectives(matmul.beside_collectives);
    const std::string kind = device.matmul().KindOf(matmul.op, idle.queue());
    const std::string key = std::string(kMatMulPrefix) + kind;
    if (choices.contains(key)) continue;
    ASSIGN_OR_RETURN(const int offer, FastestOffer(device, matmul, kind));
    device.matmul().ChooseOffer(kind, offer);
    choices[key] = std::to_string(offer);
    ++measured;
    if (offer > 0) ++improved;
  }
  if (measured > 0) {
    LogInfo(
        "Timed cuBLASLt's offers for {} in {}. For {}, the first was not the "
        "fastest.",
        Plural(measured, "matmul"), FormatSeconds(stopwatch.Seconds()),
        improved);
  }
  return absl::OkStatus();
}

absl::Status AllowSoundEpilogues(const v1::ResolvedJob& job,
                                 cuda::CudaDevice& device,
                                 Preparation& preparation) {
  using Fusion = cuda::MatMulEngine::Fusion;
  cuda::MatMulEngine& engine = device.matmul();
  engine.FuseEpilogues(Fusion::kAlways);
  const absl::Status status = CheckEpiloguesOf(job, device);
  RETURN_IF_ERROR(device.health().status());
  if (!status.ok()) {
    preparation.notify(
        fmt::format("cuBLASLt's epilogues failed their self-test, so the job "
                    "runs without them. {}.",
                    MessageOf(status)));
    engine.FuseEpilogues(Fusion::kNever);
  } else if (job.spec().tuning().fusion() != v1::TuningSpec::FUSION_ALWAYS) {
    engine.FuseEpilogues(Fusion::kIfChosen);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ChooseMatMuls(const v1::ResolvedJob& job, cuda::CudaDevice& device,
                           Preparation& preparation) {
  ASSIGN_OR_RETURN(const std::vector<StepMatMul> matmuls, MatMulsOf(job));
  if (std::ranges::any_of(matmuls, [](const StepMatMul& matmul) {
        return matmul.op.aux.present();
      }))
    RETURN_IF_ERROR(AllowSoundEpilogues(job, device, preparation));
  if (!job.spec().tuning().measure_matmuls()) return absl::OkStatus();
  if (preparation.decides)
    RETURN_IF_ERROR(MeasureNewMatMuls(matmuls, device, preparation.choices));
  for (const auto& [key, value] : preparation.choices) {
    if (!key.starts_with(kMatMulPrefix)) continue;
    int offer = 0;
    if (!absl::SimpleAtoi(value, &offer)) {
      return FailedPrecondition(
          "In {}/kernel-choices.txt, \"{:.200}\" has no number. Remove that "
          "line.",
          job.spec().output_dir(), key);
    }
    device.matmul().ChooseOffer(key.substr(kMatMulPrefix.size()), offer);
  }
  return absl::OkStatus();
}

}  // namespace lockstep
