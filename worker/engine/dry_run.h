// Stand-ins on which a Trainer queues its steps and nothing runs, for learning
// what a step holds.
#pragma once

#include <functional>
#include <memory>

#include "comm/communicator.h"

namespace lockstep {

// A rank of a gang that it never hears from.
class AbsentPeers final : public Communicator {
 public:
  AbsentPeers(int rank, int size) : rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void AllReduce(const Tensor& /*data*/, Stream& /*stream*/) override {}
  void ReduceScatter(const Tensor& /*data*/, Stream& /*stream*/) override {}
  void AllGather(const Tensor& /*data*/, Stream& /*stream*/) override {}
  void AllToAll(const PeerTransfers& /*transfers*/,
                Stream& /*stream*/) override {}

 private:
  const int rank_;
  const int size_;
};

// Override the calls that are of interest.
class DryRunStream : public Stream {
 public:
  void Copy(const void* /*from*/, void* /*to*/, int64_t /*bytes*/) override {}
  void Call(std::function<absl::Status()> /*function*/) override {}
  void Record(Event& /*event*/) override {}
  void Wait(const Event& /*event*/) override {}
  absl::Status Synchronize() override { return absl::OkStatus(); }
};

// Its memory is only addresses, which nothing may touch.
class DryRunDevice final : public Device {
 public:
  explicit DryRunDevice(std::function<std::unique_ptr<Stream>()> create_stream)
      : create_stream_(std::move(create_stream)) {}

  // For a block of any size.
  static Memory Addresses();

  std::string Description() const override { return "a dry run"; }
  absl::StatusOr<Memory> Allocate(int64_t /*bytes*/) override {
    return Addresses();
  }
  absl::StatusOr<Memory> AllocateStaging(int64_t bytes) override;
  std::unique_ptr<Stream> CreateStream(StreamRole /*role*/) override {
    return create_stream_();
  }
  std::unique_ptr<Event> CreateEvent() override;

 private:
  std::function<std::unique_ptr<Stream>()> create_stream_;
};

}  // namespace lockstep
