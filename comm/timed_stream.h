#pragma once

#include <memory>
#include <vector>

#include "kernels/device.h"

namespace lockstep {

// What a stream is busy with, from one mark to the next.
struct Activity {
  enum class Kind : uint8_t { kWork, kWait, kCollective };

  const char* name = nullptr;  // Null while the stream is idle.
  Kind kind = Kind::kWork;
  int bucket = -1;
  int64_t bytes = 0;  // That it sends or copies.
};

struct StreamSpan {
  StreamRole stream = StreamRole::kCompute;
  Activity activity;
  double start_seconds = 0;  // After the origin, if one was given.
  double seconds = 0;
};

// A stream that times its phases on the device, with one event between each
// two. Metrics and traces both come from these, so a trace queues no more work.
// Ownership: borrows the device. Drain the stream before destroying it.
class TimedStream final : public Stream {
 public:
  struct Mark {
    std::shared_ptr<Event> event;
    Activity begins;
  };

  TimedStream(Device& device, StreamRole role);

  // For graphs and collectives, which need the device's own kind of stream.
  Stream& native() { return *native_; }

  void Run(const Op& op) override { native_->Run(op); }
  void Copy(const void* from, void* to, int64_t bytes) override {
    native_->Copy(from, to, bytes);
  }
  void Call(std::function<absl::Status()> function) override {
    native_->Call(std::move(function));
  }
  void Record(Event& event) override { native_->Record(event); }
  void Wait(const Event& event) override { native_->Wait(event); }
  absl::Status Synchronize() override;
  void BeginPhase(const char* name) override { Begin({.name = name}); }
  void EndPhase() override { Begin({}); }
  void ExpectCollectives(bool expected) override {
    native_->ExpectCollectives(expected);
  }

  // Ends the current activity, and returns it.
  Activity Begin(const Activity& next);

  // Promises that all that was queued so far will be done by the next Collect.
  // Later work may still be running then, and is left for a later one.
  void Settle();
  void Collect(const Event* origin, std::vector<StreamSpan>& spans);

  // A capture's marks are taken out, and put back for each launch of its graph.
  // Collect all others before the capture.
  std::vector<Mark> TakeMarks();
  void Replay(const std::vector<Mark>& marks);

 private:
  Device& device_;
  const StreamRole role_;
  Activity current_;
  std::vector<Mark> marks_;
  size_t settled_ = 0;
  std::vector<std::shared_ptr<Event>> spare_events_;
  std::unique_ptr<Stream> native_;  // Last, so that it ends before the events.
};

}  // namespace lockstep
