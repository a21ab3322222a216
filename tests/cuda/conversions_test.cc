// Which passes a step spends on converting its operands to FP8 and from NF4.
#include <set>

#include "kernels/op_check.h"
#include "kernels/selftest/fp8_scenarios.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "worker/cuda/fp8_outputs.h"
#include "worker/engine/dry_run.h"

namespace lockstep {
namespace {

class OpCollector final : public DryRunStream {
 public:
  explicit OpCollector(std::vector<Op>& ops) : ops_(ops) {}

  void Run(const Op& op) override {
    EXPECT_OK(CheckOp(op));
    ops_.push_back(op);
  }

 private:
  std::vector<Op>& ops_;
};

// Those of a warmed up step of one pass.
template <typename Typed>
std::vector<Typed> OpsOfAStep(const v1::ResolvedJob& job) {
  std::vector<Op> ops;
  DryRunDevice device([&] { return std::make_unique<OpCollector>(ops); });
  AbsentPeers peers(0, 1);
  EXPECT_OK(Trainer::Create(job, device, peers, [] { return false; }).status());
  std::vector<Typed> found;
  for (const Op& op : ops) {
    if (std::holds_alternative<PlanUpdate>(op)) break;
    if (const auto* typed = std::get_if<Typed>(&op)) found.push_back(*typed);
  }
  return found;
}

v1::ResolvedJob TinyFp8Job(const std::string& family,
                           const std::string& changes = "") {
  v1::ResolvedJob job = TinyGpuJob(
      family,
      "data {sequence_length: 16} training {precision: PRECISION_BF16} " +
          changes);
  job.mutable_shape()->set_mlp_width(48);
  job.mutable_spec()->mutable_training()->set_precision(
      v1::TrainingSpec::PRECISION_FP8);
  return job;
}

TEST(Nf4Expansions, AreNotRepeatedToRecomputeAnAdaptersInput) {
  const auto expansions = [](const std::string& recompute) {
    return OpsOfAStep<DequantizeNf4>(
               TinyGpuJob("mistral",
                          "model {lora {rank: 4} quantize: QUANTIZE_NF4} "
                          "tuning {recompute: RECOMPUTE_" +
                              recompute + "}"))
        .size();
  };
  EXPECT_GT(expansions("NONE"), 0);
  EXPECT_EQ(expansions("ACTIVATIONS"), expansions("NONE"));
}

// Gemma's gradients come from the norms after its layers.
TEST(Fp8Conversions, AreLeftToNormsAndAttentionAndNeverRepeated) {
  for (const char* family : {"llama", "gemma3"}) {
    const v1::ResolvedJob job = TinyFp8Job(family);
    std::set<const Fp8Scaling*> fused;
    for (const NormForward& op : OpsOfAStep<NormForward>(job)) {
      EXPECT_EQ(op.only_fp8, op.fp8.present());
      fused.insert(op.fp8.scaling);
    }
    for (const NormBackward& op : OpsOfAStep<NormBackward>(job))
      fused.insert(op.fp8.scaling);
    for (const AttentionForward& op : OpsOfAStep<AttentionForward>(job))
      fused.insert(op.fp8.scaling);
    fused.erase(nullptr);
    EXPECT_EQ(fused.size(), 5 * job.shape().layers()) << family;
    for (const QuantizeFp8& op : OpsOfAStep<QuantizeFp8>(job))
      EXPECT_FALSE(fused.contains(op.scaling)) << family;
  }
}

// The norms' gains are frozen, since their sums have another order.
TEST(Fp8Conversions, ChangeNoBitByBeingFused) {
  for (const auto& [family, changes] :
       {std::pair{"llama", R"(model {freeze: "*norm*"})"},
        {"gemma3",
         R"(model {freeze: "*norm*"} tuning {recompute: RECOMPUTE_MLP})"},
        {"gpt2", "model {lora {rank: 2}}"}}) {
    const auto run = [job = TinyFp8Job(family, changes)](bool fused) {
      return ValueOf(OnGpuRanks(
          1, 1,
          [&](cuda::CudaDevice& gpu, int /*rank*/, Rendezvous& /*meeting*/) {
            gpu.UseAttention(ValueOf(cuda::HopperAttention().create(gpu, {})));
            gpu.FuseFp8Outputs(fused);
            AbsentPeers alone(0, 1);
            return RunShortJob(job, gpu, alone);
          })[0]);
    };
    EXPECT_EQ(run(true), run(false)) << family;
  }
}

// It says that it writes FP8, and writes none.
struct ForgetfulAttention final : cuda::AttentionEngine {
  absl::Status Run(const AttentionForward& op,
                   const cuda::Queue& queue) override {
    return cuda::CreateBuiltinAttention()->Run(op, queue);
  }
  absl::Status Run(const AttentionBackward& op,
                   const cuda::Queue& queue) override {
    return cuda::CreateBuiltinAttention()->Run(op, queue);
  }
  bool WritesFp8() const override { return true; }
};

TEST(Fp8Conversions, GetPassesOfTheirOwnIfTheFusedOnesFailTheirSelfTest) {
  const v1::ResolvedJob job = TinyFp8Job("llama");
  const auto gpu = EmulatedHopper();
  std::vector<std::string> notices;
  Preparation preparation{
      .notify = [&](const std::string& text) { notices.push_back(text); }};
  const int reserved = gpu->collective_multiprocessors();
  ASSERT_OK(AllowSoundFp8Outputs(job, *gpu, preparation));
  EXPECT_THAT(notices, testing::IsEmpty());
  EXPECT_EQ(gpu->collective_multiprocessors(), reserved);

  gpu->UseAttention(std::make_unique<ForgetfulAttention>());
  ASSERT_OK(AllowSoundFp8Outputs(job, *gpu, preparation));
  ASSERT_EQ(notices.size(), 1);
  EXPECT_TRUE(Mentions(notices[0], {"self-test", "AttentionForward"}));
  EXPECT_OK(CheckScenarios({AttentionInFp8(32, 2, 16)}, {gpu.get()}));
}

}  // namespace
}  // namespace lockstep
