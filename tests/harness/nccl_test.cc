#include <nccl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <functional>
#include <future>
#include <map>
#include <string>
#include <vector>

#include "base/half.h"
#include "tests/harness/harness_fixture.h"

namespace lockstep::harness {
namespace {

struct TestRank {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
};

ncclResult_t AsyncError(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  EXPECT_CUDA(ncclCommGetAsyncError(comm, &state));
  return state;
}

ncclResult_t Settle(ncclComm_t comm, ncclResult_t result) {
  while (result == ncclInProgress) result = AsyncError(comm);
  return result;
}

ncclResult_t StartRank(TestRank& self, int count, ncclUniqueId id, int rank) {
  self.stream = NewStream();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return ncclCommInitRankConfig(&self.comm, count, id, rank, &config);
}

ncclResult_t Sum(const TestRank& self, void* data, size_t count,
                 ncclDataType_t type = ncclFloat32) {
  return Settle(self.comm, ncclAllReduce(data, data, count, type, ncclSum,
                                         self.comm, self.stream));
}

// One thread drives all the ranks, which non-blocking calls allow.
class NcclTest : public HarnessTest {
 protected:
  // Returns the last rank's result.
  ncclResult_t Join(int count, bool one_gpu = false) {
    StartWith("LOCKSTEP_HARNESS_MACHINE", "gpus=4,host=" + host_);
    EXPECT_CUDA(ncclGetUniqueId(&id_));
    ranks_.assign(count, {});
    OnEachRank([&](TestRank& self, int rank) {
      if (one_gpu) cudaSetDevice(0);
      EXPECT_EQ(StartRank(self, count, id_, rank), ncclInProgress);
    });
    ncclResult_t result = ncclSuccess;
    for (const TestRank& self : ranks_)
      result = Settle(self.comm, ncclInProgress);
    return result;
  }

  void OnEachRank(const std::function<void(TestRank&, int)>& action) {
    for (int rank = std::ssize(ranks_) - 1; rank >= 0; --rank) {
      ASSERT_CUDA(cudaSetDevice(rank));
      action(ranks_[rank], rank);
    }
  }

  // Each rank's sum, in BF16, of one value from each.
  std::vector<float> Bf16Sums(const std::vector<float>& values) {
    EXPECT_CUDA(Join(values.size()));
    std::vector<uint16_t*> data(values.size());
    OnEachRank([&](TestRank& self, int rank) {
      data[rank] = Upload<uint16_t>({FloatToBf16(values[rank])}, self.stream);
      EXPECT_CUDA(Sum(self, data[rank], 1, ncclBfloat16));
    });
    std::vector<float> sums;
    OnEachRank([&](TestRank& self, int rank) {
      sums.push_back(Bf16ToFloat(Download(data[rank], 1, self.stream)[0]));
    });
    return sums;
  }

  std::string host_ = "a";
  ncclUniqueId id_{};
  std::vector<TestRank> ranks_;
};

TEST_F(NcclTest, ScattersAndGathersInPlace) {
  for (const int count : {1, 3}) {
    ASSERT_CUDA(Join(count));
    std::vector<int*> data(count);
    OnEachRank([&](TestRank& self, int rank) {
      data[rank] =
          Upload<int>({rank + 1, 10, 100, 1000, 2, -rank}, self.stream);
      const int share = 6 / count;
      int* own = data[rank] + rank * share;
      EXPECT_CUDA(Settle(self.comm,
                         ncclReduceScatter(data[rank], own, share, ncclInt32,
                                           ncclSum, self.comm, self.stream)));
      EXPECT_CUDA(
          Settle(self.comm, ncclAllGather(own, data[rank], share, ncclInt32,
                                          self.comm, self.stream)));
    });
    const auto want = count == 1 ? std::vector{1, 10, 100, 1000, 2, 0}
                                 : std::vector{6, 30, 300, 3000, 6, -3};
    OnEachRank([&](TestRank& self, int /*rank*/) {
      EXPECT_CUDA(Settle(self.comm, ncclCommFinalize(self.comm)));
    });
    OnEachRank([&](TestRank& self, int rank) {
      EXPECT_CUDA(ncclCommDestroy(self.comm));
      EXPECT_EQ(Download(data[rank], 6, self.stream), want);
    });
  }
}

// Ranks 0 and 1 swap `count` values, in the opposite order of calls.
ncclResult_t Swap(const TestRank& self, int rank, int* data, size_t count) {
  ncclGroupStart();
  for (const bool sends : {rank == 0, rank != 0}) {
    sends ? ncclSend(data, count, ncclInt32, 1 - rank, self.comm, self.stream)
          : ncclRecv(data + 2, count, ncclInt32, 1 - rank, self.comm,
                     self.stream);
  }
  return Settle(self.comm, ncclGroupEnd());
}

TEST_F(NcclTest, SomeRanksSwapValuesBeforeACollectiveOfAll) {
  ASSERT_CUDA(Join(3));
  std::vector<int*> data(3);
  OnEachRank([&](TestRank& self, int rank) {
    data[rank] = Upload<int>({rank + 1, 10 * rank, 0, 0}, self.stream);
    if (rank < 2) {
      EXPECT_CUDA(Swap(self, rank, data[rank], 2));
    }
    EXPECT_CUDA(Sum(self, data[rank], 1, ncclInt32));
  });
  const std::vector<std::vector<int>> want = {
      {6, 0, 2, 10}, {6, 10, 1, 0}, {6, 20, 0, 0}};
  OnEachRank([&](TestRank& self, int rank) {
    EXPECT_EQ(Download(data[rank], 4, self.stream), want[rank]);
  });
}

TEST_F(NcclTest, TransfersThatOverlapOrDisagreeFail) {
  ASSERT_CUDA(Join(2));
  OnEachRank([&](TestRank& self, int rank) {
    int* data = Upload<int>({1, 2, 3, 4, 5}, self.stream);
    EXPECT_EQ(Swap(self, rank, data, 3), ncclInvalidArgument);
    EXPECT_CUDA(Swap(self, rank, data, 1 + rank));
  });
  EXPECT_EQ(cudaStreamSynchronize(ranks_[0].stream), cudaErrorLaunchFailure);
}

TEST_F(NcclTest, RoundsBf16AtEachAdditionInAnOrderThatFollowsTheGpus) {
  // The exact sum is 260, and above 256 BF16 holds only even numbers.
  const std::vector<float> values = {2, 256, 1, 1};
  std::map<std::string, std::vector<float>> sums;
  for (const char* algorithm : {"allreduce:ring", "allreduce:tree"}) {
    StartWith("NCCL_ALGO", algorithm);
    for (const char* host :
         {"a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"}) {
      host_ = host;
      const std::vector<float> ranks = Bf16Sums(values);
      EXPECT_THAT(ranks, testing::Each(ranks[0]));
      sums[algorithm].push_back(ranks[0]);
    }
  }
  EXPECT_THAT(sums["allreduce:ring"], testing::IsSupersetOf({258, 260}));
  EXPECT_NE(sums["allreduce:ring"], sums["allreduce:tree"]);
}

TEST_F(NcclTest, ParsesTheAlgorithmVariable) {
  for (const char* setting :
       {"rings", "allreduces:tree", "allreduce:tree;ring"}) {
    StartWith("NCCL_ALGO", setting);
    EXPECT_REFUSED(Join(2), ncclInvalidUsage, "NCCL_ALGO");
  }
  for (const auto& [setting, result] :
       {std::pair("Tree", ncclInvalidUsage),
        {"^ring", ncclInvalidUsage},
        {"tree;allgather:NVLS,ring", ncclSuccess},
        {"allreduce:tree", ncclSuccess}}) {
    StartWith("NCCL_ALGO", setting);
    ASSERT_CUDA(Join(2));
    const TestRank& self = ranks_[0];
    float* data = NewOnDevice<float>(2);
    EXPECT_EQ(Settle(self.comm, ncclAllGather(data, data, 1, ncclFloat32,
                                              self.comm, self.stream)),
              result)
        << setting;
  }
}

TEST_F(NcclTest, RefusesBadInitialization) {
  EXPECT_REFUSED(Join(2, /*one_gpu=*/true), ncclInvalidUsage, "one GPU");
  ncclComm_t comm = nullptr;
  EXPECT_REFUSED(ncclCommInitRank(&comm, 1, id_, 0), ncclSystemError,
                 "used before");
  EXPECT_REFUSED(ncclCommInitRank(&comm, 1, {}, 0), ncclInvalidArgument,
                 "bad id");
  EXPECT_REFUSED(ncclCommInitRank(&comm, 1, id_, 1), ncclInvalidArgument,
                 "bad rank");
  ncclConfig_t config{};
  EXPECT_REFUSED(ncclCommInitRankConfig(&comm, 1, id_, 0, &config),
                 ncclInvalidArgument, "INITIALIZER");
  StartWith("LOCKSTEP_HARNESS_MACHINE", "driver=none");
  EXPECT_CUDA(ncclGetUniqueId(&id_));
  EXPECT_EQ(ncclCommInitRank(&comm, 1, id_, 0), ncclUnhandledCudaError);
}

TEST_F(NcclTest, InitializationWaitsForAllRanksAndCanBeAborted) {
  TestRank self;
  ASSERT_CUDA(ncclGetUniqueId(&id_));
  ASSERT_EQ(StartRank(self, 2, id_, 0), ncclInProgress);
  EXPECT_EQ(AsyncError(self.comm), ncclInProgress);
  EXPECT_REFUSED(ncclCommDestroy(self.comm), ncclInvalidArgument,
                 "in progress");
  EXPECT_CUDA(ncclCommAbort(self.comm));
  EXPECT_REFUSED(ncclCommAbort(self.comm), ncclInvalidArgument, "destroyed");
}

TEST_F(NcclTest, FinalizeIsLocalButDestroyAndAbortWaitForTheNode) {
  for (const auto leave : {ncclCommDestroy, ncclCommAbort}) {
    ASSERT_CUDA(Join(2));
    EXPECT_CUDA(Settle(ranks_[0].comm, ncclCommFinalize(ranks_[0].comm)));
    auto left = std::async(std::launch::async, leave, ranks_[0].comm);
    EXPECT_EQ(left.wait_for(std::chrono::milliseconds(100)),
              std::future_status::timeout);
    EXPECT_CUDA(ncclCommAbort(ranks_[1].comm));
    EXPECT_CUDA(left.get());
  }
}

TEST_F(NcclTest, TheEnvironmentOverridesNonBlocking) {
  StartWith("NCCL_COMM_BLOCKING", "1");
  TestRank self;
  ASSERT_CUDA(ncclGetUniqueId(&id_));
  EXPECT_EQ(StartRank(self, 1, id_, 0), ncclSuccess);
}

TEST_F(NcclTest, ACallInProgressIsNotYetOnItsStream) {
  ASSERT_CUDA(Join(2));
  const auto [comm, stream] = ranks_[0];
  float* data = NewOnDevice<float>(1);
  const auto sum = [&, self = ranks_[0]] {
    return ncclAllReduce(data, data, 1, ncclFloat32, ncclSum, self.comm,
                         self.stream);
  };
  ASSERT_EQ(sum(), ncclInProgress);
  EXPECT_CUDA(cudaStreamQuery(stream));
  EXPECT_REFUSED(sum(), ncclInvalidArgument, "in progress");
  ASSERT_CUDA(Settle(comm, ncclInProgress));
  for (int i = 0; i < 5; ++i)
    EXPECT_EQ(cudaStreamQuery(stream), cudaErrorNotReady);
}

TEST_F(NcclTest, RefusesBadBuffersAndStaysUsable) {
  ASSERT_CUDA(Join(2));
  const TestRank& self = ranks_[0];
  float* data = NewOnDevice<float>(4);
  float on_host = 0;
  EXPECT_REFUSED(Sum(self, data, 5), ncclInvalidArgument, "out of bounds");
  EXPECT_REFUSED(Sum(self, &on_host, 1), ncclInvalidArgument, "neither device");
  EXPECT_REFUSED(Sum(ranks_[1], data, 1), ncclInvalidArgument,
                 "another device");
  EXPECT_REFUSED(ncclAllReduce(data, data + 1, 2, ncclFloat32, ncclSum,
                               self.comm, self.stream),
                 ncclInvalidArgument, "not in place");
  EXPECT_REFUSED(ncclReduceScatter(data, data + 2, 2, ncclFloat32, ncclSum,
                                   self.comm, self.stream),
                 ncclInvalidArgument, "not in place");
  EXPECT_REFUSED(
      ncclAllGather(data + 2, data, 2, ncclFloat32, self.comm, self.stream),
      ncclInvalidArgument, "not in place");
  EXPECT_CUDA(Sum(self, data, 4));
}

TEST_F(NcclTest, RanksThatDisagreeFailLoudly) {
  for (const bool in_type : {false, true}) {
    ASSERT_CUDA(Join(2));
    OnEachRank([&](TestRank& self, int rank) {
      float* data = NewOnDevice<float>(2);
      if (in_type) {
        EXPECT_CUDA(Sum(self, data, 2, rank == 0 ? ncclFloat32 : ncclInt32));
      } else {
        for (const int count : {1 + rank, 2 - rank})
          EXPECT_CUDA(Sum(self, data, count));
      }
    });
    EXPECT_REFUSED(cudaDeviceSynchronize(), cudaErrorLaunchFailure,
                   "ranks disagree");
  }
}

TEST_F(NcclTest, AMissingWaitBeforeACollectiveGivesAWrongSum) {
  ASSERT_CUDA(Join(2));
  int wrong[2] = {};
  for (int round = 0; round < 2 * kSeeds; ++round) {
    const bool planted = round % 2;
    int* data = nullptr;
    OnEachRank([&](TestRank& self, int) {
      data = NewOnDevice<int>(1);
      cudaStream_t compute = NewStream();
      cudaEvent_t ready = NewEvent();
      EXPECT_CUDA(cudaMemsetAsync(data, 1, 4, compute));
      EXPECT_CUDA(cudaEventRecord(ready, compute));
      EXPECT_CUDA(planted ? cudaSuccess
                          : cudaStreamWaitEvent(self.stream, ready));
      EXPECT_CUDA(Sum(self, data, 1, ncclInt32));
    });
    wrong[planted] += Download(data, 1, ranks_[0].stream)[0] != 0x02020202;
    ASSERT_CUDA(cudaDeviceSynchronize());
  }
  EXPECT_EQ(wrong[false], 0);
  EXPECT_GT(wrong[true], kSeeds / 2);
}

TEST_F(NcclTest, GraphsReplayCollectivesAndMustBeDestroyedFirst) {
  ASSERT_CUDA(Join(2));
  float* data[2];
  cudaGraphExec_t graphs[2];
  OnEachRank([&](TestRank& self, int rank) {
    data[rank] = Upload<float>({1.0F + rank}, self.stream);
    graphs[rank] = CaptureGraph(self.stream,
                                [&] { EXPECT_CUDA(Sum(self, data[rank], 1)); });
    for (int i = 0; i < 3; ++i)
      EXPECT_CUDA(cudaGraphLaunch(graphs[rank], self.stream));
  });
  OnEachRank([&](TestRank& self, int rank) {
    EXPECT_EQ(Download(data[rank], 1, self.stream)[0], 12);
  });
  EXPECT_REFUSED(ncclCommFinalize(ranks_[0].comm), ncclInvalidUsage, "graph");
  EXPECT_REFUSED(ncclCommDestroy(ranks_[0].comm), ncclInvalidUsage, "graph");
  EXPECT_REFUSED(ncclCommAbort(ranks_[1].comm), ncclInvalidUsage, "graph");
  ASSERT_CUDA(cudaGraphExecDestroy(graphs[0]));
  EXPECT_CUDA(ncclCommDestroy(ranks_[0].comm));
}

TEST_F(NcclTest, AllRanksCaptureACollectiveOrNoneDoes) {
  ASSERT_CUDA(Join(2));
  OnEachRank([&](TestRank& self, int rank) {
    float* data = NewOnDevice<float>(1);
    const auto sum = [&] { EXPECT_CUDA(Sum(self, data, 1)); };
    if (rank == 0) return sum();
    EXPECT_CUDA(cudaGraphLaunch(CaptureGraph(self.stream, sum), self.stream));
  });
  EXPECT_REFUSED(cudaDeviceSynchronize(), cudaErrorLaunchFailure,
                 "not captured");
}

TEST_F(NcclTest, AKernelMayNotLoadBehindACollective) {
  const auto launch = [&](void (*kernel)()) {
    const cudaLaunchConfig_t config{1, 1, 0, ranks_[0].stream};
    return cudaLaunchKernelEx(&config, kernel);
  };
  void (*loaded)() = [] { __syncwarp(1); };
  void (*fresh)() = [] { __syncthreads(); };
  ASSERT_CUDA(Join(2));
  cudaFuncAttributes attributes;
  ASSERT_CUDA(cudaFuncGetAttributes(&attributes, loaded));
  ASSERT_CUDA(Sum(ranks_[0], NewOnDevice<float>(1), 1));
  EXPECT_CUDA(launch(loaded));
  EXPECT_REFUSED(launch(fresh), cudaErrorNotPermitted, "can deadlock");
  StartWith("CUDA_MODULE_LOADING", "EAGER");
  ASSERT_CUDA(Join(2));
  ASSERT_CUDA(Sum(ranks_[0], NewOnDevice<float>(1), 1));
  EXPECT_CUDA(launch(fresh));
}

constexpr int kLargeCount = 1 << 20;  // Far more than a socket holds.

// Set in the copy of this program that plays rank 1.
constexpr char kPeerVariable[] = "LOCKSTEP_TEST_IS_PEER";

void SumOnceAndDie() {
  ncclUniqueId id;
  ASSERT_EQ(read(STDIN_FILENO, &id, sizeof(id)), sizeof(id));
  ASSERT_CUDA(cudaSetDevice(1));
  TestRank self;
  const ncclResult_t started = StartRank(self, 2, id, 1);
  ASSERT_CUDA(Settle(self.comm, started));
  ASSERT_CUDA(Sum(self, Upload(std::vector(kLargeCount, 2.0F), self.stream),
                  kLargeCount));
  ASSERT_CUDA(cudaStreamSynchronize(self.stream));
  raise(SIGKILL);
}

pid_t SpawnPeer(const ncclUniqueId& id) {
  int ends[2];
  EXPECT_EQ(pipe(ends), 0);
  EXPECT_EQ(write(ends[1], &id, sizeof(id)), sizeof(id));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
  std::string words[] = {"/proc/self/exe",
                         "--gtest_filter=*SumsAcrossProcesses*"};
  char* arguments[] = {words[0].data(), words[1].data(), nullptr};
  pid_t peer = 0;
  EXPECT_EQ(
      posix_spawn(&peer, arguments[0], &actions, nullptr, arguments, environ),
      0);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[0]);
  close(ends[1]);
  return peer;
}

TEST_F(NcclTest, SumsAcrossProcessesThenSticksWhenThePeerDies) {
  if (std::getenv(kPeerVariable) != nullptr) return SumOnceAndDie();
  StartWith(kPeerVariable, "1");
  ASSERT_CUDA(ncclGetUniqueId(&id_));
  const pid_t peer = SpawnPeer(id_);
  TestRank self;
  const ncclResult_t started = StartRank(self, 2, id_, 0);
  ASSERT_CUDA(Settle(self.comm, started));
  float* data = Upload(std::vector(kLargeCount, 1.0F), self.stream);
  ASSERT_CUDA(Sum(self, data, kLargeCount));
  EXPECT_TRUE(Download(data, kLargeCount, self.stream) ==
              std::vector(kLargeCount, 3.0F));
  ASSERT_EQ(waitpid(peer, nullptr, 0), peer);

  ASSERT_CUDA(Sum(self, data, 1));
  while (AsyncError(self.comm) == ncclSuccess) {
    ASSERT_EQ(cudaStreamQuery(self.stream), cudaErrorNotReady);
  }
  EXPECT_EQ(cudaStreamQuery(self.stream), cudaErrorNotReady);
  EXPECT_REFUSED(Sum(self, data, 1), ncclRemoteError, "rank 1 is gone");
  ASSERT_CUDA(ncclCommAbort(self.comm));
  EXPECT_TRUE(std::isnan(Download(data, 1, self.stream)[0]));
}

}  // namespace
}  // namespace lockstep::harness
