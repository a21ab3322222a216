#include "worker/arena.h"

namespace lockstep {

absl::StatusOr<Arena> Arena::Allocate(Device& device,
                                      const std::vector<PlannedBuffer>& plan) {
  int64_t bytes = 0;
  for (const PlannedBuffer& buffer : plan) bytes += buffer.bytes();
  Arena arena;
  ASSIGN_OR_RETURN(arena.memory_, device.Allocate(bytes));
  std::byte* next = arena.memory_.get();
  for (const PlannedBuffer& buffer : plan) {
    arena.buffers_[buffer.name] =
        Tensor::Dense(next, buffer.dtype, buffer.rows, buffer.cols);
    next += buffer.bytes();
  }
  return arena;
}

Tensor Arena::operator[](const std::string& name) const {
  const auto found = buffers_.find(name);
  return found == buffers_.end() ? Tensor() : found->second;
}

}  // namespace lockstep
