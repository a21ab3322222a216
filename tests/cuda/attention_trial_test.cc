// What a job's start-up shows an attention engine before it trusts it.
#include <set>

#include "kernels/cuda/attention/cudnn_plan.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "worker/cuda/attention_choice.h"
#include "worker/engine/dry_run.h"

namespace lockstep {
namespace {

struct SeenByEngine {
  // Each operand's rows, columns and stride.
  std::set<std::vector<int64_t>> layouts;
  bool trial_ended = false;
};

// The built-in kernels. If `breaks_on_few_blocks`, they are wrong wherever a
// persistent block would have to take several pieces.
struct WatchedEngine final : cuda::AttentionEngine {
  WatchedEngine(SeenByEngine& its_seen, bool breaks)
      : seen(its_seen), breaks_on_few_blocks(breaks) {}

  absl::Status Run(const AttentionForward& op,
                   const cuda::Queue& queue) override {
    AttentionForward ours = op;
    if (breaks_on_few_blocks && queue.multiprocessors <= 3) ours.window = 3;
    return Watch(ours, queue);
  }
  absl::Status Run(const AttentionBackward& op,
                   const cuda::Queue& queue) override {
    return Watch(op, queue);
  }
  void EndTrial() override { seen.trial_ended = true; }

  template <typename Attention>
  absl::Status Watch(const Attention& op, const cuda::Queue& queue) {
    std::vector<int64_t> layout;
    for (const Tensor& t : cuda::OperandsOf(op))
      layout.insert(layout.end(), {t.rows, t.cols, t.stride});
    seen.layouts.insert(layout);
    return cuda::CreateBuiltinAttention()->Run(op, queue);
  }

  SeenByEngine& seen;
  const bool breaks_on_few_blocks;
};

class AttentionStartUp : public testing::Test {
 protected:
  // With the watched engine as the job's earlier choice.
  absl::Status Choose(const v1::ResolvedJob& job, cuda::CudaDevice& gpu,
                      bool breaks_on_few_blocks = false) {
    seen_ = {};
    preparation_.choices = {{"attention", "hopper"}};
    preparation_.notify = [&](const std::string& text) { notices_ += text; };
    return ChooseAttention(job, gpu,
                           {{.name = "hopper",
                             .takes_every_op = breaks_on_few_blocks,
                             .create =
                                 [&](cuda::CudaDevice& /*device*/,
                                     const cuda::AttentionNeeds& /*needs*/) {
                                   return std::make_unique<WatchedEngine>(
                                       seen_, breaks_on_few_blocks);
                                 }}},
                           preparation_);
  }

  static v1::ResolvedJob JobOf(const std::string& family,
                               const std::string& changes = "") {
    return TinyGpuJob(family,
                      "training {precision: PRECISION_BF16} " + changes);
  }

  SeenByEngine seen_;
  Preparation preparation_;
  std::string notices_;
};

TEST_F(AttentionStartUp, TheTrialHasEveryShapeAndStrideOfEachRanksStep) {
  // Adapters add columns, head norms move Q and K to another buffer, and the
  // ranks' micro-batches have 2 sequences and 1.
  const v1::ResolvedJob job =
      JobOf("olmo2",
            "model {lora {rank: 8}} resources {workers: 2} tuning {cuda_graph: "
            "false}");
  const auto gpu = EmulatedGpu();
  ASSERT_OK(Choose(job, *gpu));
  EXPECT_TRUE(seen_.trial_ended);
  const auto tried = std::exchange(seen_.layouts, {});
  for (const int rank : {0, 1}) {
    AbsentPeers peers(rank, 2);
    ASSERT_OK(Trainer::Create(job, *gpu, peers, [] { return false; }));
  }
  EXPECT_GE(seen_.layouts.size(), 4);
  EXPECT_THAT(tried, testing::IsSupersetOf(seen_.layouts));
}

TEST_F(AttentionStartUp, AnEngineThatIsWrongOnlyOnFewBlocksIsLeftOut) {
  const auto gpu = EmulatedGpuOf("sms=132");
  ASSERT_OK(Choose(JobOf("llama"), *gpu, /*breaks_on_few_blocks=*/true));
  EXPECT_EQ(preparation_.choices["attention"], "builtin");
  EXPECT_TRUE(Mentions(notices_, {"failed its self-test"}));
}

TEST_F(AttentionStartUp, BothHopperEnginesPassForEachKindOfLayer) {
  const auto gpu = EmulatedGpu();
  ASSERT_OK(ChooseAttention(JobOf("gpt_oss"), *gpu, cuda::AttentionCandidates(),
                            preparation_));
  for (const char* key :
       {"milliseconds hopper for heads of 8",
        "milliseconds hopper_fused for heads of 8",
        "milliseconds hopper_fused for heads of 8 with a window"})
    EXPECT_TRUE(preparation_.choices.contains(key)) << key;
  EXPECT_TRUE(gpu->attention().WritesFp8());
}

TEST_F(AttentionStartUp, ATrialThatHasNoRoomCostsOnlyANotice) {
  const auto gpu = EmulatedGpuOf("memory_mib=128");
  // The trial's stream fits, and its operands do not.
  const Memory ballast = ValueOf(
      gpu->Allocate(ValueOf(gpu->FreeBytes()) - cuda::kScratchBytes - 4096));
  ASSERT_OK(Choose(JobOf("llama"), *gpu));
  EXPECT_EQ(preparation_.choices["attention"], "builtin");
  EXPECT_TRUE(Mentions(notices_, {"built-in engine", "no room"}));
  EXPECT_OK(gpu->health().status());
}

}  // namespace
}  // namespace lockstep
