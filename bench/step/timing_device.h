#pragma once

#include <map>
#include <string>
#include <vector>

#include "bench/step/op_cost.h"
#include "kernels/device.h"

namespace lockstep {

// Another device, with a pair of timed events round every op. It has no graphs,
// and a communicator that needs the other's own streams cannot use it.
class TimingDevice final : public Device {
 public:
  explicit TimingDevice(Device& device) : device_(device) {}

  std::string Description() const override { return device_.Description(); }
  absl::StatusOr<Memory> Allocate(int64_t bytes) override {
    return device_.Allocate(bytes);
  }
  absl::StatusOr<Memory> AllocateStaging(int64_t bytes) override {
    return device_.AllocateStaging(bytes);
  }
  std::unique_ptr<Stream> CreateStream(StreamRole role) override;
  std::unique_ptr<Event> CreateEvent() override {
    return device_.CreateEvent();
  }
  std::unique_ptr<Event> CreateTimedEvent() override {
    return device_.CreateTimedEvent();
  }

  // By op, and for matmuls by shape, since the last call. Synchronize first.
  std::map<std::string, OpCost> TakeCosts();

 private:
  class TimingStream;
  struct Sample {
    Op op;
    std::unique_ptr<Event> before;
    std::unique_ptr<Event> after;
  };

  Device& device_;
  std::vector<Sample> samples_;
};

}  // namespace lockstep
