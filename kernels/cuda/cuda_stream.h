#pragma once

#include <nvtx3/nvToolsExt.h>

#include <list>
#include <map>
#include <memory>

#include "kernels/cuda/attention/engine.h"
#include "kernels/cuda/health.h"
#include "kernels/cuda/matmul/engine.h"
#include "kernels/cuda/matmul/grouped_engine.h"
#include "kernels/device.h"

namespace lockstep::cuda {

// What a device's streams share.
struct DeviceState {
  // Whether CUDA allocated it, on the device or pinned.
  bool Allocated(const void* address) const;

  Health health;
  int multiprocessors = 0;
  int collective_multiprocessors = 0;
  int max_shared_bytes = 0;
  std::unique_ptr<MatMulEngine> matmul;
  GroupedEngine grouped;
  std::unique_ptr<AttentionEngine> attention;
  bool fuses_fp8_outputs = true;
  bool dropout_on_tensor_cores = true;
  bool delta_rule_on_tensor_cores = true;
  std::function<void(const DeltaRuleForward&)> before_first_delta_rule;
  std::map<const std::byte*, int64_t> allocations;  // With their sizes.
  // Numbers the capture in progress from 1; 0 when there is none.
  int capture = 0;
};

class CudaEvent final : public Event {
 public:
  CudaEvent(DeviceState& state, bool timed);
  ~CudaEvent() override;

  double SecondsSince(const Event& earlier) const override;

 private:
  friend class CudaStream;

  DeviceState& state_;
  const bool timed_;
  cudaEvent_t event_ = nullptr;
  int capture_ = 0;  // The one that it was last recorded in.
};

class CudaStream final : public Stream {
 public:
  using HostCalls = std::list<std::function<void()>>;

  CudaStream(DeviceState& state, StreamRole role, Memory scratch);
  ~CudaStream() override;

  void Run(const Op& op) override;
  void Copy(const void* from, void* to, int64_t bytes) override;
  void Call(std::function<absl::Status()> function) override;
  void Record(Event& event) override;
  void Wait(const Event& event) override;
  absl::Status Synchronize() override;
  void BeginPhase(const char* name) override;
  void EndPhase() override;
  void ExpectCollectives(bool expected) override {
    queue_.reserved_multiprocessors =
        expected ? state_.collective_multiprocessors : 0;
  }

  const Queue& queue() const { return queue_; }
  cudaStream_t native() const { return queue_.stream; }

  // Those queued since the last Synchronize, for a graph to keep alive.
  HostCalls TakeHostCalls() { return std::exchange(host_calls_, {}); }

 private:
  DeviceState& state_;
  Memory scratch_;
  Queue queue_;
  HostCalls host_calls_;
  nvtxDomainHandle_t phases_;
  bool in_phase_ = false;
};

}  // namespace lockstep::cuda
