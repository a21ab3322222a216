// Each fault is planted in the production code, and must fail the check that
// the same code passes without it.
#include "tests/cuda/planted_faults.h"

#include <algorithm>
#include <cmath>

#include "comm/nccl_communicator.h"
#include "kernels/op_check.h"
#include "kernels/reference/reference_device.h"
#include "kernels/selftest/gated_scenarios.h"
#include "kernels/selftest/grouped_scenarios.h"
#include "kernels/selftest/routing_scenarios.h"
#include "kernels/selftest/scenarios.h"
#include "kernels/selftest/suite.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "worker/engine/dry_run.h"
#include "worker/self_test.h"

namespace lockstep {
namespace {

using cuda::Fault;

class PlantedFault : public testing::Test {
 protected:
  static constexpr uint64_t kSeeds = 5;

  ~PlantedFault() override { cuda::planted = Fault::kNone; }
};

enum class Kernels : uint8_t { kFlash, kHopper };

class PlantedAttention final : public cuda::AttentionEngine {
 public:
  explicit PlantedAttention(Kernels kernels) : kernels_(kernels) {}

  absl::Status Run(const AttentionForward& op,
                   const cuda::Queue& queue) override {
    return Queue(op, queue);
  }
  absl::Status Run(const AttentionBackward& op,
                   const cuda::Queue& queue) override {
    return Queue(op, queue);
  }

 private:
  template <typename Attention>
  absl::Status Queue(const Attention& op, const cuda::Queue& queue) const {
    return cuda::StatusOf(kernels_ == Kernels::kHopper
                              ? cuda::faulty::RunHopper(op, queue)
                              : cuda::faulty::RunFlash(op, queue, nullptr),
                          "Attention");
  }

  const Kernels kernels_;
};

std::unique_ptr<cuda::CudaDevice> GpuWith(Fault fault, uint64_t seed = 1,
                                          Kernels kernels = Kernels::kFlash) {
  cuda::planted = fault;
  auto gpu = EmulatedGpu(seed);
  gpu->UseAttention(std::make_unique<PlantedAttention>(kernels));
  return gpu;
}

absl::Status CheckAttention(Fault fault, uint64_t seed) {
  return CheckScenarios({Attention(DType::kBF16, {1, 130, 1, 1, 8, 0, 0})},
                        {GpuWith(fault, seed).get()});
}

bool Follows(const absl::StatusOr<Numbers>& got, const Numbers& want) {
  return got.ok() && std::ranges::equal(*got, want, [](double a, double b) {
           return std::abs(a - b) <= 1e-4;
         });
}

TEST_F(PlantedFault, ADroppedBarrier) {
  for (uint64_t seed = 1; seed <= kSeeds; ++seed) {
    EXPECT_OK(CheckAttention(Fault::kNone, seed));
    EXPECT_TRUE(FailsWith(CheckAttention(Fault::kDroppedBarrier, seed),
                          {"AttentionForward", "should be"}));
  }
}

TEST_F(PlantedFault, AnIndexOffByOne) {
  EXPECT_TRUE(FailsWith(CheckAttention(Fault::kIndexOffByOne, 1),
                        {"AttentionForward", "overwritten"}));
}

TEST_F(PlantedFault, AMaskThatIsOneTokenOffAtATilesEdge) {
  const std::vector<ConformanceCase> suite = ConformanceSuite();
  const std::vector<Scenario> edges =
      std::ranges::find(suite, "AttentionAtTileEdges", &ConformanceCase::name)
          ->scenarios(DType::kBF16);
  for (const Kernels kernels : {Kernels::kFlash, Kernels::kHopper}) {
    EXPECT_OK(CheckScenarios(edges, {GpuWith(Fault::kNone, 1, kernels).get()}));
    for (const Fault fault : {Fault::kUnmaskedKey, Fault::kQueriesEndEarly})
      EXPECT_TRUE(
          FailsWith(CheckScenarios(edges, {GpuWith(fault, 1, kernels).get()}),
                    {"should be"}));
  }
  EXPECT_TRUE(FailsWith(
      CheckScenarios(
          edges,
          {GpuWith(Fault::kUnmaskedKeyInBackward, 1, Kernels::kHopper).get()}),
      {"should be"}));
}

TEST_F(PlantedFault, HoppersPipeline) {
  // Long enough to go round each ring.
  const Scenario scenario = Attention(DType::kBF16, {1, 400, 3, 1, 8, 0, 0});
  for (uint64_t seed = 1; seed <= 3; ++seed) {
    const auto check = [&](Fault fault) {
      return CheckScenarios({scenario},
                            {GpuWith(fault, seed, Kernels::kHopper).get()});
    };
    EXPECT_OK(check(Fault::kNone));
    for (const Fault fault : {Fault::kNoWaitForTile, Fault::kNoWaitForSlot}) {
      EXPECT_TRUE(FailsWith(check(fault), {"failed on the GPU"}));
      EXPECT_TRUE(Mentions(harness::LastErrorText(), {"Hopper"}));
    }
    EXPECT_TRUE(FailsWith(check(Fault::kSlotReleasedEarly), {"should be"}));
    EXPECT_TRUE(FailsWith(check(Fault::kWrongSwizzle), {"should be"}));
    EXPECT_TRUE(FailsWith(check(Fault::kSumsReadEarly), {"AttentionBackward"}));
  }
}

// Runs every op on the planted copy of its kernel, and a matmul on Hopper's.
class PlantedKernels final : public DryRunStream {
 public:
  explicit PlantedKernels(cuda::CudaDevice& gpu)
      : gpu_(gpu), real_(gpu.CreateStream(StreamRole::kCompute)) {}

  void Run(const Op& op) override {
    const cuda::Queue& queue = static_cast<cuda::CudaStream&>(*real_).queue();
    const auto run = [&]<typename Typed>(const Typed& typed) {
      if constexpr (requires { cuda::faulty::RunHopper(typed, queue); }) {
        return cuda::faulty::RunHopper(typed, queue);
      } else if constexpr (requires { cuda::faulty::Run(typed, queue); }) {
        return cuda::faulty::Run(typed, queue);
      } else {
        return cudaErrorNotSupported;
      }
    };
    gpu_.health().Update(std::visit(run, op), NameOf(op));
  }
  void Copy(const void* from, void* to, int64_t bytes) override {
    real_->Copy(from, to, bytes);
  }
  absl::Status Synchronize() override { return real_->Synchronize(); }

 private:
  cuda::CudaDevice& gpu_;
  std::unique_ptr<Stream> real_;
};

// One block takes all of a matmul's tiles.
void ExpectCaught(const std::string& op, const Scenario& scenario,
                  const std::vector<Fault>& faults) {
  const auto reference = CreateReferenceDevice();
  const auto reference_stream = reference->CreateStream(StreamRole::kCompute);
  Workbench want(*reference, *reference_stream, 1);
  scenario(want);
  ASSERT_OK(want.Finish());
  const auto check = [&](Fault fault) {
    cuda::planted = fault;
    const auto gpu = EmulatedGpuOf("sms=1");
    PlantedKernels stream(*gpu);
    Workbench got(*gpu, stream, 1);
    scenario(got);
    RETURN_IF_ERROR(got.Finish());
    return got.CheckCloseTo(want);
  };
  EXPECT_OK(check(Fault::kNone));
  for (const Fault fault : faults)
    EXPECT_TRUE(FailsWith(check(fault), {op}))
        << "fault " << static_cast<int>(fault);
}

TEST_F(PlantedFault, TheHopperMatMulsBarriersAndEdges) {
  // The block goes round its ring within each tile. Every side ends inside one.
  for (const Scenario& scenario :
       {GatedMatMuls(DType::kBF16, Activation::kSwiGlu, {136, 456, 40}),
        GatedMatMulsInFp8({144, 912, 16})}) {
    ExpectCaught(
        "MatMul", scenario,
        {Fault::kNoWaitForTile, Fault::kNoWaitForSlot, Fault::kNoWaitForTurn,
         Fault::kSlotReleasedEarly, Fault::kSumsReadEarly, Fault::kWrongSwizzle,
         Fault::kIndexOffByOne, Fault::kColumnPastTheEdge,
         Fault::kLastStepDropped});
  }
}

TEST_F(PlantedFault, TheHopperMatMulsGroups) {
  ExpectCaught("MatMul", GroupedProducts(DType::kBF16, {{9, 0, 5}, 24, 8}),
               {Fault::kIndexOffByOne, Fault::kEmptyGroupMissed,
                Fault::kGapBetweenExpertsRead});
}

TEST_F(PlantedFault, AGroupsEdgeAndAnEmptyGroupOutsideTheMatMuls) {
  ExpectCaught("SortPicks", Sorting({70, 8, 2}, 5),
               {Fault::kGroupEndsLate, Fault::kEmptyGroupMissed,
                Fault::kDroppedBarrier});
  ExpectCaught("GroupedAddRows", SumsOfGroups(DType::kBF16, {9, 0, 5}, 8),
               {Fault::kGroupEndsEarly, Fault::kEmptyGroupMissed});
  ExpectCaught("DequantizeStack",
               StackExpansions(DType::kBF16, {9, 0, 5}, 2, 64),
               {Fault::kEmptyGroupMissed});
}

TEST_F(PlantedFault, AWrongLeadingDimension) {
  const Scenario product = Product(DType::kBF16, {24, 40, 16});
  EXPECT_OK(CheckScenarios({product}, {GpuWith(Fault::kNone).get()}));
  EXPECT_TRUE(FailsWith(
      CheckScenarios({product}, {GpuWith(Fault::kWrongLeadingDimension).get()}),
      {"MatMul", "should be"}));
}

TEST_F(PlantedFault, StopsAJobByNameBeforeItTrains) {
  const v1::ResolvedJob job =
      TinyGpuJob("llama", "training {precision: PRECISION_BF16}");
  EXPECT_OK(CheckKernelsOf(job, *GpuWith(Fault::kNone)));
  EXPECT_TRUE(
      FailsWith(CheckKernelsOf(job, *GpuWith(Fault::kIndexOffByOne)),
                {"self-test", "AttentionForward", "nothing was trained"}));
}

TEST_F(PlantedFault, AMissingEventWaitBeforeAnAllReduce) {
  const v1::ResolvedJob job =
      TinyGpuJob("gpt2", "resources {workers: 2} tuning {cuda_graph: false}");
  const Numbers want = RunOnReference("gpt2");
  EXPECT_TRUE(Follows(RunOnGpus(job)[0], want));
  cuda::planted = Fault::kMissingEventWait;
  for (uint64_t seed = 1; seed <= 2; ++seed)
    EXPECT_FALSE(Follows(ValueOf(RunOnGpus(job, seed)[0]), want));
}

TEST_F(PlantedFault, AHostScalarFrozenIntoAGraph) {
  const Numbers want = RunOnReference("gpt2");
  EXPECT_TRUE(Follows(RunOnGpus(TinyGpuJob("gpt2", ""))[0], want));
  cuda::planted = Fault::kFrozenScalar;
  EXPECT_TRUE(Follows(
      RunOnGpus(TinyGpuJob("gpt2", "tuning {cuda_graph: false}"))[0], want));
  EXPECT_FALSE(Follows(ValueOf(RunOnGpus(TinyGpuJob("gpt2", ""))[0]), want));
}

// Sends its first bucket after its second.
class SwappingCommunicator final : public Communicator {
 public:
  explicit SwappingCommunicator(Communicator& real) : real_(real) {}

  int rank() const override { return real_.rank(); }
  int size() const override { return real_.size(); }
  void AllReduce(const Tensor& data, Stream& stream) override {
    if (++calls_ == 1) {
      first_ = data;
      return;
    }
    real_.AllReduce(data, stream);
    if (calls_ == 2) real_.AllReduce(first_, stream);
  }
  void ReduceScatter(const Tensor& data, Stream& stream) override {
    real_.ReduceScatter(data, stream);
  }
  void AllGather(const Tensor& data, Stream& stream) override {
    real_.AllGather(data, stream);
  }
  void AllToAll(const PeerTransfers& transfers, Stream& stream) override {
    real_.AllToAll(transfers, stream);
  }

 private:
  Communicator& real_;
  int calls_ = 0;
  Tensor first_;
};

TEST_F(PlantedFault, CollectivesInADifferentOrderOnTwoRanks) {
  const v1::ResolvedJob job = TinyGpuJob("gpt2", "resources {workers: 2}");
  const auto ranks = OnGpuRanks(
      2, 1, [&](cuda::CudaDevice& gpu, int rank, Rendezvous& rendezvous) {
        const auto nccl =
            ValueOf(ConnectNccl(gpu, {.rank = rank, .size = 2}, rendezvous));
        SwappingCommunicator swapping(*nccl);
        return RunShortJob(job, gpu, rank == 0 ? *nccl : swapping);
      });
  for (const auto& rank : ranks) EXPECT_TRUE(FailsWith(rank, {"failed"}));
}

}  // namespace
}  // namespace lockstep
