#pragma once

#include <memory>
#include <string>

#include "kernels/cuda/cuda_stream.h"

namespace lockstep::cuda {

// One GPU. A failure on any of its streams fails them all.
// Threading: only the thread that opened it may use it.
class CudaDevice final : public Device {
 public:
  // `ordinal` counts within CUDA_VISIBLE_DEVICES.
  static absl::StatusOr<std::unique_ptr<CudaDevice>> Open(int ordinal);
  ~CudaDevice() override;

  std::string Description() const override { return description_; }
  absl::StatusOr<Memory> Allocate(int64_t bytes) override;
  absl::StatusOr<Memory> AllocateStaging(int64_t bytes) override;
  std::unique_ptr<Stream> CreateStream(StreamRole role) override;
  std::unique_ptr<Event> CreateEvent() override;
  std::unique_ptr<Event> CreateTimedEvent() override;
  std::unique_ptr<Graph> Capture(
      Stream& main, Stream& side,
      const std::function<void()>& queue_work) override;

  int ordinal() const { return ordinal_; }
  // As NVML spells it.
  const std::string& uuid() const { return uuid_; }
  Health& health() { return state_.health; }

  void AllowTf32(bool allowed) { state_.matmul->AllowTf32(allowed); }
  void UseAttention(std::unique_ptr<AttentionEngine> engine) {
    state_.attention = std::move(engine);
  }

 private:
  CudaDevice() = default;

  Memory Track(void* data, int64_t bytes, cudaError_t (*release)(void*));

  int ordinal_ = 0;
  std::string description_;
  std::string uuid_;
  DeviceState state_;
  int captures_ = 0;
  std::unique_ptr<CudaStream> zeroing_;
};

}  // namespace lockstep::cuda
