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

  // Both events must have been reached.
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
};

enum class StreamRole : uint8_t {
  kCompute,        // Has the whole device.
  kCommunication,  // Light work that must not queue behind computation.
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
};

}  // namespace lockstep
