#include <algorithm>
#include <cmath>
#include <csignal>
#include <functional>
#include <thread>
#include <vector>

#include "tests/harness/harness_fixture.h"

namespace lockstep::harness {
namespace {

class RuntimeTest : public HarnessTest {
 protected:
  static uint8_t* NewPinned(uint8_t value) {
    uint8_t* memory = nullptr;
    EXPECT_CUDA(cudaMallocHost(&memory, 1));
    *memory = value;
    return memory;
  }

  static void Copy(uint8_t* to, const uint8_t* from, cudaStream_t stream) {
    EXPECT_CUDA(cudaMemcpyAsync(to, from, 1, cudaMemcpyDefault, stream));
  }

  static void Fill(uint8_t* to, int value, cudaStream_t stream) {
    EXPECT_CUDA(cudaMemsetAsync(to, value, 1, stream));
  }

  static void Follow(cudaStream_t later, cudaStream_t earlier) {
    cudaEvent_t event = NewEvent(cudaEventDisableTiming);
    EXPECT_CUDA(cudaEventRecord(event, earlier));
    EXPECT_CUDA(cudaStreamWaitEvent(later, event));
  }

  // On how many seeds `queue(cell, seen, other_stream)` leaves something other
  // than 1 in `seen` once stream_ has finished.
  int WrongReads(
      const std::function<void(uint8_t*, uint8_t*, cudaStream_t)>& queue) {
    int wrong = 0;
    for (int seed = 0; seed < 5 * kSeeds; ++seed) {
      StartAfresh();
      SetSeed(seed);
      uint8_t* seen = NewPinned(0);
      queue(NewOnDevice<uint8_t>(1), seen, NewStream());
      EXPECT_CUDA(cudaStreamSynchronize(stream_));
      wrong += *seen != 1;
    }
    return wrong;
  }

  // `call` must be refused inside a capture, and must invalidate it.
  void ExpectToBreakCapture(const std::function<cudaError_t()>& call,
                            cudaError_t error) {
    ASSERT_CUDA(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    EXPECT_EQ(call(), error);
    cudaStreamCaptureStatus status;
    ASSERT_CUDA(cudaStreamIsCapturing(stream_, &status));
    EXPECT_EQ(status, cudaStreamCaptureStatusInvalidated);
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaStreamEndCapture(stream_, &graph),
              cudaErrorStreamCaptureInvalidated);
    EXPECT_EQ(graph, nullptr);
  }
};

TEST_F(RuntimeTest, WithoutAUsableDriverTheCountIsLeftUnwritten) {
  for (const auto& [machine, version] :
       {std::pair("driver=none", 0), {"driver=470.1", 11040}}) {
    StartWith("LOCKSTEP_HARNESS_MACHINE", machine);
    int value = -7;
    EXPECT_EQ(cudaGetDeviceCount(&value), cudaErrorInsufficientDriver);
    EXPECT_EQ(value, -7);
    ASSERT_CUDA(cudaDriverGetVersion(&value));
    EXPECT_EQ(value, version);
  }
  StartWith("LOCKSTEP_HARNESS_MACHINE", "gpus=0");
  EXPECT_EQ(cudaSetDevice(0), cudaErrorNoDevice);
}

TEST_F(RuntimeTest, AnOrdinaryErrorLastsUntilItIsRead) {
  EXPECT_EQ(cudaSetDevice(2), cudaErrorInvalidDevice);
  int sms = 0;
  EXPECT_CUDA(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 1));
  EXPECT_EQ(sms, 4);
  EXPECT_EQ(cudaPeekAtLastError(), cudaErrorInvalidDevice);
  EXPECT_STREQ(cudaGetErrorName(cudaGetLastError()), "cudaErrorInvalidDevice");
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

TEST_F(RuntimeTest, TheHostCannotTouchDeviceMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  volatile int* memory = NewOnDevice<int>(1);
  EXPECT_DEATH(*memory = 1, "");
}

TEST_F(RuntimeTest, AForkedChildCannotUseCuda) {
  GTEST_FLAG_SET(death_test_style, "fast");
  EXPECT_EXIT(_exit(cudaSetDevice(0)),
              testing::ExitedWithCode(cudaErrorInitializationError), "forked");
}

TEST_F(RuntimeTest, MemoryIsPoisonedLimitedAndFreedOnce) {
  StartWith("LOCKSTEP_HARNESS_MACHINE", "memory_mib=1");
  float* device = NewOnDevice<float>(256);
  float* pinned = nullptr;
  ASSERT_CUDA(cudaMallocHost(&pinned, 4));
  EXPECT_TRUE(std::isnan(*pinned));
  EXPECT_TRUE(std::isnan(Download(device + 255, 1, stream_)[0]));
  size_t free_bytes = 0, total_bytes = 0;
  ASSERT_CUDA(cudaMemGetInfo(&free_bytes, &total_bytes));
  EXPECT_EQ(total_bytes - free_bytes, 1024);
  void* more = nullptr;
  EXPECT_EQ(cudaMalloc(&more, free_bytes + 1), cudaErrorMemoryAllocation);
  EXPECT_REFUSED(cudaFree(pinned), cudaErrorInvalidValue, "live allocation");
  EXPECT_CUDA(cudaFreeHost(pinned));
  EXPECT_CUDA(cudaFree(device));
  EXPECT_REFUSED(cudaFree(device), cudaErrorInvalidValue, "live allocation");
}

TEST_F(RuntimeTest, RefusesBadCopiesFillsAndStreams) {
  uint8_t* device = NewOnDevice<uint8_t>(8);
  uint8_t* pinned = NewPinned(0);
  EXPECT_REFUSED(cudaMemcpyAsync(device, pinned, 2, cudaMemcpyDefault, stream_),
                 cudaErrorInvalidValue, "overrun a pinned");
  EXPECT_REFUSED(
      cudaMemcpyAsync(device, pinned, 1, cudaMemcpyDeviceToHost, stream_),
      cudaErrorInvalidMemcpyDirection, "direction");
  EXPECT_REFUSED(
      cudaMemcpyAsync(device, device + 1, 2, cudaMemcpyDefault, stream_),
      cudaErrorInvalidValue, "overlap");
  EXPECT_REFUSED(cudaMemsetAsync(device, 0, 9, stream_), cudaErrorInvalidValue,
                 "out of bounds");
  EXPECT_REFUSED(cudaMemset2DAsync(device, 2, 0, 3, 2, stream_),
                 cudaErrorInvalidValue, "pitch");
  EXPECT_REFUSED(cudaMemsetAsync(device, 0, 1, nullptr),
                 cudaErrorInvalidResourceHandle, "default stream");
  ASSERT_CUDA(cudaStreamDestroy(stream_));
  EXPECT_REFUSED(cudaStreamQuery(stream_), cudaErrorInvalidResourceHandle,
                 "destroyed");
}

TEST_F(RuntimeTest, FillsRowsAndSkipsTheGaps) {
  uint8_t* device = NewOnDevice<uint8_t>(5);
  ASSERT_CUDA(cudaMemset2DAsync(device, 3, 1, 2, 2, stream_));
  EXPECT_THAT(Download(device, 5, stream_),
              testing::ElementsAre(1, 1, 0xFF, 1, 1));
}

TEST_F(RuntimeTest, ClampsPriorities) {
  int least = 1, greatest = 1, priority = 1;
  ASSERT_CUDA(cudaDeviceGetStreamPriorityRange(&least, &greatest));
  ASSERT_CUDA(
      cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, -100));
  ASSERT_CUDA(cudaStreamGetPriority(stream_, &priority));
  EXPECT_LT(greatest, least);
  EXPECT_EQ(priority, greatest);
}

TEST_F(RuntimeTest, ReadsPinnedMemoryLateAndPageableMemoryAtOnce) {
  uint8_t* device = NewOnDevice<uint8_t>(2);
  uint8_t* pinned = NewPinned(1);
  uint8_t pageable = 1;
  Copy(device, pinned, stream_);
  Copy(device + 1, &pageable, stream_);
  *pinned = pageable = 2;
  EXPECT_THAT(Download(device, 2, stream_), testing::ElementsAre(2, 1));
}

TEST_F(RuntimeTest, PollingMakesProgressAndIsNoError) {
  uint8_t* device = NewOnDevice<uint8_t>(1);
  uint8_t* seen = NewPinned(0);
  Fill(device, 1, stream_);
  Copy(seen, device, stream_);
  EXPECT_EQ(cudaStreamQuery(stream_), cudaErrorNotReady);
  EXPECT_EQ(*seen, 0);
  EXPECT_CUDA(cudaGetLastError());
  EXPECT_CUDA(cudaStreamQuery(stream_));
  EXPECT_EQ(*seen, 1);
  EXPECT_EQ(Calls().polled_waits, 1);
  EXPECT_EQ(Calls().host_synchronizations, 0);
  EXPECT_EQ(Calls().allocations, 2);
}

TEST_F(RuntimeTest, AMissingWaitBeforeAReadShows) {
  const auto wrong = [&](bool planted) {
    return WrongReads([&](uint8_t* cell, uint8_t* seen, cudaStream_t other) {
      Fill(cell, 1, other);
      if (!planted) Follow(stream_, other);
      Copy(seen, cell, stream_);
    });
  };
  EXPECT_EQ(wrong(false), 0);
  EXPECT_GT(wrong(true), 70);
}

TEST_F(RuntimeTest, AMissingWaitBeforeAnOverwriteShows) {
  const auto wrong = [&](bool planted) {
    return WrongReads([&](uint8_t* cell, uint8_t* seen, cudaStream_t other) {
      Fill(cell, 1, other);
      Follow(stream_, other);
      Copy(seen, cell, stream_);
      if (!planted) Follow(other, stream_);
      Fill(cell, 2, other);
    });
  };
  EXPECT_EQ(wrong(false), 0);
  EXPECT_GT(wrong(true), 5);
}

TEST_F(RuntimeTest, AWaitBindsToTheRecordBeforeIt) {
  EXPECT_GT(WrongReads([&](uint8_t* cell, uint8_t* seen, cudaStream_t other) {
              cudaEvent_t event = NewEvent();
              EXPECT_CUDA(cudaStreamWaitEvent(stream_, event));
              Fill(cell, 1, other);
              EXPECT_CUDA(cudaEventRecord(event, other));
              Copy(seen, cell, stream_);
            }),
            70);
}

TEST_F(RuntimeTest, GraphBranchesRaceUnlessOrdered) {
  const auto wrong = [&](bool planted) {
    return WrongReads([&](uint8_t* cell, uint8_t* seen, cudaStream_t other) {
      cudaGraphExec_t graph = CaptureGraph(stream_, [&] {
        Follow(other, stream_);
        Fill(cell, 1, other);
        if (!planted) Follow(stream_, other);
        Copy(seen, cell, stream_);
        Follow(stream_, other);
      });
      EXPECT_CUDA(cudaGraphUpload(graph, stream_));
      EXPECT_CUDA(cudaGraphLaunch(graph, stream_));
    });
  };
  EXPECT_EQ(wrong(false), 0);
  EXPECT_GT(wrong(true), 30);
}

TEST_F(RuntimeTest, AGraphFreezesValuesButRereadsPinnedMemory) {
  uint8_t* device = NewOnDevice<uint8_t>(2);
  uint8_t* value = NewPinned(1);
  cudaGraphExec_t graph = CaptureGraph(stream_, [&] {
    Fill(device, *value, stream_);
    Copy(device + 1, value, stream_);
  });
  EXPECT_THAT(Download(device, 2, stream_), testing::Each(0xFF));
  *value = 2;
  ASSERT_CUDA(cudaGraphLaunch(graph, stream_));
  EXPECT_THAT(Download(device, 2, stream_), testing::ElementsAre(1, 2));
  EXPECT_EQ(Calls().graph_launches, 1);
  ASSERT_CUDA(cudaFree(device));
  ASSERT_CUDA(cudaGraphLaunch(graph, stream_));
  EXPECT_REFUSED(cudaStreamSynchronize(stream_), cudaErrorIllegalAddress,
                 "freed");
}

TEST_F(RuntimeTest, IllegalCallsInvalidateACapture) {
  uint8_t* device = NewOnDevice<uint8_t>(1);
  cudaStream_t other = NewStream();
  cudaEvent_t outside = NewEvent();
  ASSERT_CUDA(cudaEventRecord(outside, other));
  void* memory = nullptr;
  uint8_t pageable = 0;
  for (const auto& call : std::vector<std::function<cudaError_t()>>{
           [&] { return cudaMalloc(&memory, 1); },
           [&] { return cudaFree(device); },
           [&] { return cudaStreamQuery(stream_); },
           [&] { return cudaStreamSynchronize(other); },
           [&] { return cudaEventQuery(outside); },
           [&] { return cudaDeviceSynchronize(); },
           [&] {
             return cudaMemcpyAsync(device, &pageable, 1, cudaMemcpyDefault,
                                    stream_);
           }}) {
    ExpectToBreakCapture(call, cudaErrorStreamCaptureUnsupported);
  }
  ExpectToBreakCapture([&] { return cudaStreamWaitEvent(stream_, outside); },
                       cudaErrorStreamCaptureIsolation);
  ExpectToBreakCapture(
      [&] {
        cudaEventRecord(outside, stream_);
        return cudaEventQuery(outside);
      },
      cudaErrorCapturedEvent);
  cudaGraph_t graph = nullptr;
  ExpectToBreakCapture(
      [&] {
        Follow(other, stream_);
        return cudaStreamEndCapture(other, &graph);
      },
      cudaErrorStreamCaptureUnmatched);
  ExpectToBreakCapture(
      [&] {
        cudaError_t error = cudaSuccess;
        std::thread([&] {
          error = cudaStreamEndCapture(stream_, &graph);
        }).join();
        return error;
      },
      cudaErrorStreamCaptureWrongThread);
  ExpectToBreakCapture(
      [&] {
        cudaStreamBeginCapture(other, cudaStreamCaptureModeGlobal);
        cudaEventRecord(outside, other);
        return cudaStreamWaitEvent(stream_, outside);
      },
      cudaErrorStreamCaptureMerge);
}

TEST_F(RuntimeTest, AForkMustBeJoinedAfterItsLastWork) {
  uint8_t* device = NewOnDevice<uint8_t>(1);
  cudaStream_t other = NewStream();
  ASSERT_CUDA(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
  Follow(other, stream_);
  Follow(stream_, other);
  Fill(device, 1, other);
  cudaGraph_t graph = nullptr;
  EXPECT_REFUSED(cudaStreamEndCapture(stream_, &graph),
                 cudaErrorStreamCaptureUnjoined, "not joined");
}

TEST_F(RuntimeTest, TheCaptureModeSaysWhichThreadsMayAllocate) {
  for (const cudaStreamCaptureMode mode :
       {cudaStreamCaptureModeGlobal, cudaStreamCaptureModeThreadLocal,
        cudaStreamCaptureModeRelaxed}) {
    StartAfresh();
    ASSERT_CUDA(cudaStreamBeginCapture(stream_, mode));
    void* memory = nullptr;
    std::thread([&] {
      EXPECT_EQ(cudaMalloc(&memory, 1) == cudaSuccess,
                mode != cudaStreamCaptureModeGlobal);
    }).join();
    EXPECT_EQ(cudaMalloc(&memory, 1) == cudaSuccess,
              mode == cudaStreamCaptureModeRelaxed);
  }
}

TEST_F(RuntimeTest, TimingNeedsTwoFinishedTimedEvents) {
  cudaEvent_t start = NewEvent();
  cudaEvent_t end = NewEvent();
  cudaEvent_t untimed = NewEvent(cudaEventDisableTiming);
  float ms = -1;
  EXPECT_REFUSED(cudaEventElapsedTime(&ms, start, end),
                 cudaErrorInvalidResourceHandle, "recorded");
  for (cudaEvent_t event : {start, untimed, end})
    ASSERT_CUDA(cudaEventRecord(event, stream_));
  EXPECT_EQ(cudaEventElapsedTime(&ms, start, end), cudaErrorNotReady);
  ASSERT_CUDA(cudaEventSynchronize(end));
  ASSERT_CUDA(cudaEventElapsedTime(&ms, start, end));
  EXPECT_GE(ms, 0);
  EXPECT_REFUSED(cudaEventElapsedTime(&ms, start, untimed),
                 cudaErrorInvalidResourceHandle, "timed");
}

TEST_F(RuntimeTest, OnlyExternalRecordsInAGraphCanBeTimed) {
  cudaEvent_t external = NewEvent();
  cudaEvent_t ordinary = NewEvent();
  const auto record = [&] {
    return cudaEventRecordWithFlags(external, stream_, cudaEventRecordExternal);
  };
  EXPECT_REFUSED(record(), cudaErrorIllegalState, "capturing stream");
  cudaGraphExec_t graph = CaptureGraph(stream_, [&] {
    EXPECT_CUDA(record());
    EXPECT_CUDA(cudaEventRecord(ordinary, stream_));
  });
  ASSERT_CUDA(cudaGraphLaunch(graph, stream_));
  EXPECT_EQ(cudaEventQuery(external), cudaErrorNotReady);
  ASSERT_CUDA(cudaStreamSynchronize(stream_));
  float ms = -1;
  EXPECT_CUDA(cudaEventElapsedTime(&ms, external, external));
  EXPECT_REFUSED(cudaEventElapsedTime(&ms, external, ordinary),
                 cudaErrorInvalidValue, "cudaEventRecordExternal");
  EXPECT_REFUSED(cudaStreamWaitEvent(stream_, ordinary), cudaErrorInvalidValue,
                 "cudaEventRecordExternal");
  ASSERT_CUDA(cudaEventDestroy(external));
  EXPECT_REFUSED(cudaGraphLaunch(graph, stream_), cudaErrorInvalidValue,
                 "destroyed event");
}

TEST_F(RuntimeTest, AHostFunctionRunsInOrderAndMayNotCallCuda) {
  cudaError_t inside = cudaSuccess;
  const auto call_cuda = [](void* result) {
    *static_cast<cudaError_t*>(result) = cudaSetDevice(0);
  };
  ASSERT_CUDA(cudaLaunchHostFunc(stream_, call_cuda, &inside));
  EXPECT_EQ(inside, cudaSuccess);
  ASSERT_CUDA(cudaStreamSynchronize(stream_));
  EXPECT_EQ(inside, cudaErrorNotPermitted);
}

}  // namespace
}  // namespace lockstep::harness
