// What the harness's own tests share: a fresh process state and one stream.
#pragma once

#include <cuda_runtime.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#include "tests/harness/harness.h"

#define ASSERT_CUDA(call) ASSERT_EQ(call, 0) << LastErrorText()
#define EXPECT_CUDA(call) EXPECT_EQ(call, 0) << LastErrorText()

// The call must fail with `status`, for the reason that `words` are part of.
#define EXPECT_REFUSED(call, status, words) \
  ExpectRefusal(call, status, words, __FILE__, __LINE__)

namespace lockstep::harness {

inline void ExpectRefusal(int got, int want, const char* words,
                          const char* file, int line) {
  const testing::ScopedTrace trace(file, line, "");
  EXPECT_EQ(got, want);
  EXPECT_THAT(LastErrorText(), testing::HasSubstr(words));
  ClearError();
}

inline cudaStream_t NewStream() {
  cudaStream_t stream = nullptr;
  EXPECT_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

inline cudaEvent_t NewEvent(unsigned flags = cudaEventDefault) {
  cudaEvent_t event = nullptr;
  EXPECT_CUDA(cudaEventCreateWithFlags(&event, flags));
  return event;
}

// Memory lasts until the next Reset().
template <typename T>
T* NewOnDevice(size_t count) {
  T* memory = nullptr;
  EXPECT_CUDA(cudaMalloc(&memory, count * sizeof(T)));
  return memory;
}

template <typename T>
T* Upload(const std::vector<T>& values, cudaStream_t stream) {
  T* memory = NewOnDevice<T>(values.size());
  EXPECT_CUDA(cudaMemcpyAsync(memory, values.data(), values.size() * sizeof(T),
                              cudaMemcpyHostToDevice, stream));
  EXPECT_CUDA(cudaStreamSynchronize(stream));
  return memory;
}

template <typename T>
std::vector<T> Download(const T* memory, size_t count, cudaStream_t stream) {
  std::vector<T> values(count);
  EXPECT_CUDA(cudaMemcpyAsync(values.data(), memory, count * sizeof(T),
                              cudaMemcpyDeviceToHost, stream));
  EXPECT_CUDA(cudaStreamSynchronize(stream));
  return values;
}

inline cudaGraphExec_t CaptureGraph(cudaStream_t stream,
                                    const std::function<void()>& queue) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  EXPECT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  queue();
  EXPECT_CUDA(cudaStreamEndCapture(stream, &graph));
  EXPECT_CUDA(cudaGraphInstantiate(&executable, graph));
  EXPECT_CUDA(cudaGraphDestroy(graph));
  return executable;
}

class HarnessTest : public testing::Test {
 protected:
  static constexpr int kSeeds = 20;

  HarnessTest() { StartAfresh(); }
  ~HarnessTest() override {
    for (const std::string& name : variables_) unsetenv(name.c_str());
  }

  void StartAfresh() {
    Reset();
    int count = 0;
    stream_ = cudaGetDeviceCount(&count) == cudaSuccess ? NewStream() : nullptr;
  }

  // Sets an environment variable until the test ends, and starts afresh.
  void StartWith(const std::string& name, const std::string& value) {
    variables_.push_back(name);
    setenv(name.c_str(), value.c_str(), 1);
    StartAfresh();
  }

  cudaStream_t stream_ = nullptr;

 private:
  std::vector<std::string> variables_;
};

}  // namespace lockstep::harness
