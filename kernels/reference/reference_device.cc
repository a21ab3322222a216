#include "kernels/reference/reference_device.h"

#include <chrono>
#include <cstring>
#include <new>

#include "kernels/op_check.h"
#include "kernels/reference/reference_ops.h"

namespace lockstep {
namespace {

struct ReferenceEvent final : Event {
  double SecondsSince(const Event& earlier) const override {
    return std::chrono::duration<double>(
               time - static_cast<const ReferenceEvent&>(earlier).time)
        .count();
  }

  std::chrono::steady_clock::time_point time;
  absl::Status status;
};

class ReferenceStream final : public Stream {
 public:
  void Run(const Op& op) override {
    status_.Update(CheckOp(op));
    if (status_.ok())
      std::visit([](const auto& typed) { reference::Run(typed); }, op);
  }

  void Copy(const void* from, void* to, int64_t bytes) override {
    if (status_.ok()) std::memcpy(to, from, bytes);
  }

  void Call(std::function<absl::Status()> function) override {
    if (status_.ok()) status_ = function();
  }

  void Record(Event& event) override {
    auto& ours = static_cast<ReferenceEvent&>(event);
    ours.time = std::chrono::steady_clock::now();
    ours.status = status_;
  }

  void Wait(const Event& event) override {
    status_.Update(static_cast<const ReferenceEvent&>(event).status);
  }

  absl::Status Synchronize() override { return status_; }

 private:
  absl::Status status_;
};

class ReferenceDevice final : public Device {
 public:
  std::string Description() const override { return "FP64 reference"; }

  absl::StatusOr<Memory> Allocate(int64_t bytes) override {
    static constexpr std::align_val_t kAlignment{256};
    auto* data = static_cast<std::byte*>(::operator new(bytes, kAlignment));
    std::memset(data, 0, bytes);
    return Memory(
        data, [](std::byte* block) { ::operator delete(block, kAlignment); });
  }

  absl::StatusOr<Memory> AllocateStaging(int64_t bytes) override {
    return Allocate(bytes);
  }

  std::unique_ptr<Stream> CreateStream(StreamRole /*role*/) override {
    return std::make_unique<ReferenceStream>();
  }

  std::unique_ptr<Event> CreateEvent() override {
    return std::make_unique<ReferenceEvent>();
  }
};

}  // namespace

std::unique_ptr<Device> CreateReferenceDevice() {
  return std::make_unique<ReferenceDevice>();
}

}  // namespace lockstep
