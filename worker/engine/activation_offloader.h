#pragma once

#include <memory>

#include "worker/engine/layer_context.h"

namespace lockstep {

// Keeps blocks' inputs in pinned host memory from forward until backward. The
// device has room for two: a block works on one while the other travels, on a
// stream of this class's own. The computing stream waits for each copy before
// the next block, so a graph that captures a pass captures the copies too.
// Its methods only queue work.
// Ownership: the arena must outlive it, and it the work that it has queued.
class ActivationOffloader {
 public:
  // Null if the plan offloads nothing.
  static absl::StatusOr<std::unique_ptr<ActivationOffloader>> Create(
      const MemoryPlan& plan, Device& device);

  // For every block in its turn. In forward, its input must have been written.
  void BeforeForward(int block, LayerContext& context);
  void BeforeBackward(int block, LayerContext& context);

 private:
  enum class Direction : uint8_t { kToHost, kToDevice };

  ActivationOffloader(Memory host, Device& device);

  void AwaitCopy(Stream& compute);
  // Does nothing for a block whose input stays on the device.
  void StartCopy(int block, Direction direction, LayerContext& context);

  Memory host_;
  std::unique_ptr<Event> computed_;
  std::unique_ptr<Event> copied_;
  bool is_copying_ = false;
  std::unique_ptr<Stream> stream_;  // After all that its work uses.
};

}  // namespace lockstep
