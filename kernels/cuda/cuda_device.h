#pragma once

#include <algorithm>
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
  int architecture() const { return architecture_; }  // 90 for sm_90.
  const std::string& model() const { return model_; }
  Health& health() { return state_.health; }
  int64_t total_bytes() const { return total_bytes_; }
  absl::StatusOr<int64_t> FreeBytes() const;

  // How many multiprocessors a stream that expects collectives leaves them.
  int collective_multiprocessors() const {
    return state_.collective_multiprocessors;
  }
  void SetCollectiveMultiprocessors(int count) {
    state_.collective_multiprocessors =
        std::max(1, std::min(count, state_.multiprocessors - 1));
  }

  // Whether norms and attention write their FP8 outputs themselves, where they
  // can. Otherwise a pass of its own follows each.
  void FuseFp8Outputs(bool fuse) { state_.fuses_fp8_outputs = fuse; }

  // Otherwise the ops of LoRA's dropout run on their plain kernels.
  void UseTensorCoresForDropout(bool use) {
    state_.dropout_on_tensor_cores = use;
  }

  // Otherwise the delta rule runs as a plain recurrence.
  void UseTensorCoresForDeltaRule(bool use) {
    state_.delta_rule_on_tensor_cores = use;
  }
  // `check` is called once, and may use the device.
  void BeforeFirstDeltaRule(
      std::function<void(const DeltaRuleForward&)> check) {
    state_.before_first_delta_rule = std::move(check);
  }

  MatMulEngine& matmul() { return *state_.matmul; }
  GroupedEngine& grouped() { return state_.grouped; }
  const AttentionEngine& attention() const { return *state_.attention; }
  // Returns the engine that it had.
  std::unique_ptr<AttentionEngine> UseAttention(
      std::unique_ptr<AttentionEngine> engine) {
    return std::exchange(state_.attention, std::move(engine));
  }

 private:
  CudaDevice() = default;

  Memory Track(void* data, int64_t bytes, cudaError_t (*release)(void*));

  int ordinal_ = 0;
  int architecture_ = 0;
  int64_t total_bytes_ = 0;
  std::string description_;
  std::string model_;
  std::string uuid_;
  DeviceState state_;
  int captures_ = 0;
  std::unique_ptr<CudaStream> zeroing_;
};

}  // namespace lockstep::cuda
