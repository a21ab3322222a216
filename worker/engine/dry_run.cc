#include "worker/engine/dry_run.h"

#include <sys/mman.h>

namespace lockstep {
namespace {

struct InstantEvent final : Event {
  double SecondsSince(const Event& /*earlier*/) const override { return 0; }
};

absl::StatusOr<Memory> MapAddresses(int64_t bytes, int protection) {
  void* data =
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return SystemError("reserve", "addresses");
  return Memory(static_cast<std::byte*>(data),
                [bytes](std::byte* block) { munmap(block, bytes); });
}

}  // namespace

absl::StatusOr<Memory> DryRunDevice::Allocate(int64_t bytes) {
  return MapAddresses(bytes, PROT_NONE);
}

absl::StatusOr<Memory> DryRunDevice::AllocateStaging(int64_t bytes) {
  return MapAddresses(bytes, PROT_READ | PROT_WRITE);
}

std::unique_ptr<Event> DryRunDevice::CreateEvent() {
  return std::make_unique<InstantEvent>();
}

}  // namespace lockstep
