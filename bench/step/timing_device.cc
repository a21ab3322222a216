#include "bench/step/timing_device.h"

#include <utility>

namespace lockstep {

class TimingDevice::TimingStream final : public Stream {
 public:
  TimingStream(TimingDevice& owner, StreamRole role)
      : owner_(owner), stream_(owner.device_.CreateStream(role)) {}

  void Run(const Op& op) override {
    const Sample& sample = owner_.samples_.emplace_back(
        Sample{op, owner_.device_.CreateTimedEvent(),
               owner_.device_.CreateTimedEvent()});
    stream_->Record(*sample.before);
    stream_->Run(op);
    stream_->Record(*sample.after);
  }
  void Copy(const void* from, void* to, int64_t bytes) override {
    stream_->Copy(from, to, bytes);
  }
  void Call(std::function<absl::Status()> function) override {
    stream_->Call(std::move(function));
  }
  void Record(Event& event) override { stream_->Record(event); }
  void Wait(const Event& event) override { stream_->Wait(event); }
  void ExpectCollectives(bool expected) override {
    stream_->ExpectCollectives(expected);
  }
  absl::Status Synchronize() override { return stream_->Synchronize(); }

 private:
  TimingDevice& owner_;
  std::unique_ptr<Stream> stream_;
};

std::unique_ptr<Stream> TimingDevice::CreateStream(StreamRole role) {
  return std::make_unique<TimingStream>(*this, role);
}

std::map<std::string, OpCost> TimingDevice::TakeCosts() {
  std::map<std::string, OpCost> costs;
  for (const Sample& sample : std::exchange(samples_, {})) {
    const OpCost least = LeastWorkOf(sample.op);
    OpCost& cost = costs[LabelOf(sample.op)];
    ++cost.calls;
    cost.seconds += sample.after->SecondsSince(*sample.before);
    cost.bytes += least.bytes;
    cost.flops += least.flops;
    cost.in_fp8 = least.in_fp8;
  }
  return costs;
}

}  // namespace lockstep
