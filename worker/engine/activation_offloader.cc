#include "worker/engine/activation_offloader.h"

#include <utility>

namespace lockstep {

absl::StatusOr<std::unique_ptr<ActivationOffloader>>
ActivationOffloader::Create(const MemoryPlan& plan, Device& device) {
  if (plan.offloaded_bytes == 0) return nullptr;
  ASSIGN_OR_RETURN(Memory host, device.AllocateStaging(plan.offloaded_bytes));
  return std::unique_ptr<ActivationOffloader>(
      new ActivationOffloader(std::move(host), device));
}

ActivationOffloader::ActivationOffloader(Memory host, Device& device)
    : host_(std::move(host)),
      computed_(device.CreateEvent()),
      copied_(device.CreateEvent()),
      stream_(device.CreateStream(StreamRole::kTransfer)) {}

// The block's output will replace the input of the block before.
void ActivationOffloader::BeforeForward(int block, LayerContext& context) {
  AwaitCopy(context.stream());
  StartCopy(block, Direction::kToHost, context);
}

void ActivationOffloader::BeforeBackward(int block, LayerContext& context) {
  AwaitCopy(context.stream());
  if (block > 0) StartCopy(block - 1, Direction::kToDevice, context);
}

void ActivationOffloader::AwaitCopy(Stream& compute) {
  if (std::exchange(is_copying_, false)) compute.Wait(*copied_);
}

void ActivationOffloader::StartCopy(int block, Direction direction,
                                    LayerContext& context) {
  const Buffer& place = context.arena().plan().offloaded_inputs[block];
  if (!place.present()) return;
  const Tensor input = context[context.model().blocks[block].front().residual];
  std::byte* on_host = host_.get() + place.offset;
  // Computation may still be writing this input, or reading the last to lie
  // there.
  context.stream().Record(*computed_);
  stream_->Wait(*computed_);
  if (direction == Direction::kToHost) {
    stream_->Copy(input.data, on_host, input.bytes());
  } else {
    stream_->Copy(on_host, input.data, input.bytes());
  }
  stream_->Record(*copied_);
  is_copying_ = true;
}

}  // namespace lockstep
