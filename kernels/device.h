// What the engine needs from hardware: memory, streams, events and ops.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "base/status.h"
#include "kernels/ops.h"

namespace lockstep {

// Zeroed memory that starts on a 256-byte boundary. It must outlive the work
// that is queued on it.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// A point in a stream's work. One that was never recorded counts as reached.
// Ownership: it must outlive the work that records it or waits for it.
class Event {
 public:
  virtual ~Event() = default;

  // Both must be timed events, and have been reached.
  virtual double SecondsSince(const Event& earlier) const = 0;
};

// A queue of work that runs in order, beside the caller and other streams.
// Every call but Synchronize returns once its work is queued.
// Threading: one thread queues the work of all of a device's streams.
// Errors: the first failure sticks. Later work is skipped, events are still
// reached, and a stream that waits for one of them fails too. Synchronize
// reports it.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual void Run(const Op& op) = 0;

  // Between host and device memory in any direction. Both sides belong to the
  // copy until it has run.
  virtual void Copy(const void* from, void* to, int64_t bytes) = 0;

  // Runs `function` on the host, on any thread. It must not use the device.
  virtual void Call(std::function<absl::Status()> function) = 0;

  virtual void Record(Event& event) = 0;

  // Holds later work until the event's most recent Record, as of this call.
  virtual void Wait(const Event& event) = 0;

  virtual absl::Status Synchronize() = 0;

  // Names the work that is queued from here on, for a device's profiler. A
  // phase also ends at the next one, and at Synchronize.
  virtual void BeginPhase(const char* /*name*/) {}
  virtual void EndPhase() {}

  // Says whether collectives may run beside the ops that are queued from here
  // on, so that a GPU leaves them some multiprocessors. That can change an op's
  // rounding, so it must not depend on timing.
  virtual void ExpectCollectives(bool /*expected*/) {}
};

// Work that was captured once, to be queued many times at little cost.
// Ownership: the streams that it was captured on must outlive it.
class Graph {
 public:
  virtual ~Graph() = default;

  // Queues all of it on the capture's main stream.
  virtual void Launch() = 0;
};

enum class StreamRole : uint8_t {
  kCompute,        // Has the whole device.
  kCommunication,  // Light work that must not queue behind computation.
  kTransfer,       // Copies only.
};

// Ownership: outlives its memory, streams and events.
class Device {
 public:
  virtual ~Device() = default;

  // For people: "CPU, AVX2, 4 threads".
  virtual std::string Description() const = 0;

  // Only streams may touch it.
  virtual absl::StatusOr<Memory> Allocate(int64_t bytes) = 0;

  // Host memory that Copy can use without blocking the caller.
  virtual absl::StatusOr<Memory> AllocateStaging(int64_t bytes) = 0;

  virtual std::unique_ptr<Stream> CreateStream(StreamRole role) = 0;
  virtual std::unique_ptr<Event> CreateEvent() = 0;
  // For SecondsSince rather than Wait. On a GPU it costs more.
  virtual std::unique_ptr<Event> CreateTimedEvent() { return CreateEvent(); }

  // Captures what `queue_work` queues on the two streams, and runs none of it.
  // Arguments are frozen, so whatever changes must be in device or staging
  // memory. The graph's ends order it only on `main`: it cannot wait for events
  // recorded outside it, nor they for its. Null, with `queue_work` not called,
  // where queueing is cheap anyway.
  virtual std::unique_ptr<Graph> Capture(
      Stream& /*main*/, Stream& /*side*/,
      const std::function<void()>& /*queue_work*/) {
    return nullptr;
  }
};

}  // namespace lockstep
