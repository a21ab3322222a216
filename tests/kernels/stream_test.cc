#include <latch>

#include "kernels/cpu/cpu_device.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

class CpuStream : public testing::Test {
 protected:
  std::function<absl::Status()> Note(int value) {
    return [this, value] {
      order_.push_back(value);
      return absl::OkStatus();
    };
  }

  std::vector<int> order_;
  std::unique_ptr<Device> device_ = CreateCpuDevice({.threads = 2});
  std::unique_ptr<Event> event_ = device_->CreateEvent();
  std::unique_ptr<Stream> first_ = device_->CreateStream(StreamRole::kCompute);
  std::unique_ptr<Stream> second_ =
      device_->CreateStream(StreamRole::kCommunication);
};

TEST_F(CpuStream, StreamsRunBesideEachOtherAndTheCaller) {
  std::latch all_three(3);
  for (Stream* stream : {first_.get(), second_.get()}) {
    stream->Call([&] {
      all_three.arrive_and_wait();
      return absl::OkStatus();
    });
  }
  all_three.arrive_and_wait();
  EXPECT_OK(first_->Synchronize());
  EXPECT_OK(second_->Synchronize());
}

TEST_F(CpuStream, EventsOrderMoreWorkThanAQueueHolds) {
  const auto back = device_->CreateEvent();
  std::vector<int> want;
  for (int i = 0; i < 2000; ++i) {
    first_->Wait(*back);
    first_->Call(Note(want.emplace_back(2 * i)));
    first_->Record(*event_);
    second_->Wait(*event_);
    second_->Call(Note(want.emplace_back(2 * i + 1)));
    second_->Record(*back);
  }
  EXPECT_OK(second_->Synchronize());
  EXPECT_EQ(order_, want);
}

TEST_F(CpuStream, FailureSticksAndCrossesEvents) {
  first_->Call([] { return absl::UnavailableError("peer lost"); });
  first_->Call(Note(1));
  first_->Record(*event_);
  second_->Wait(*event_);
  second_->Call(Note(2));
  EXPECT_TRUE(FailsWith(second_->Synchronize(), {"peer lost"}));
  EXPECT_TRUE(FailsWith(first_->Synchronize(), {"peer lost"}));
  EXPECT_TRUE(order_.empty());
}

TEST_F(CpuStream, MismatchedShapesFailByName) {
  std::array<float, 6> memory{};
  const Tensor matrix = Tensor::Dense(memory.data(), DType::kF32, 2, 3);
  first_->Run(MatMul{.a = matrix, .b = matrix, .out = matrix});
  EXPECT_TRUE(FailsWith(first_->Synchronize(), {"MatMul needs"}));
}

TEST_F(CpuStream, MoreMemoryThanExistsIsRefused) {
  EXPECT_TRUE(
      FailsWith(device_->Allocate(int64_t{1} << 50), {"memory is needed"}));
}

}  // namespace
}  // namespace lockstep
