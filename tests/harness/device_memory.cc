#include "tests/harness/device_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>

#include "tests/harness/process_state.h"

namespace lockstep::harness {
namespace {

// The contents of a device address lie this far above it.
constexpr size_t kRangeBytes = size_t{256} << 30;
// Allocations share no granule, so one table look-up finds an address's own.
constexpr size_t kGranuleBytes = size_t{2} << 20;
constexpr size_t kGranules = kRangeBytes / kGranuleBytes;
constexpr size_t kAllocationAlignment = 256;
constexpr size_t kLargestAlwaysPoisoned = size_t{64} << 20;

// Offsets into the range; `end` is 0 in a free granule.
struct Extent {
  size_t begin;
  size_t end;
  int device;
};

struct MemoryTables {
  std::map<void*, Extent> device;
  std::map<const std::byte*, size_t> pinned;
};

std::byte* device_range = nullptr;
Extent granule_owners[kGranules];
size_t next_granule = 0;

MemoryTables& Allocations() {
  static auto* tables = new MemoryTables;
  return *tables;
}

size_t OffsetInRange(const void* address) {
  if (device_range == nullptr) return kRangeBytes;
  return reinterpret_cast<uintptr_t>(address) -
         reinterpret_cast<uintptr_t>(device_range);
}

// Includes a spare one, so that overruns do not land in a neighbour.
size_t GranulesFor(size_t bytes) {
  return (kAllocationAlignment + bytes) / kGranuleBytes + 2;
}

// Searches onward from the last allocation, so freed addresses stay invalid for
// as long as possible. Returns kGranules if there is no room.
size_t FindFreeGranules(size_t count) {
  size_t run = 0;
  for (size_t step = 0; step < 2 * kGranules; ++step) {
    const size_t granule = (next_granule + step) % kGranules;
    if (granule == 0) run = 0;
    run = granule_owners[granule].end == 0 ? run + 1 : 0;
    if (run == count) {
      next_granule = granule + 1;
      return next_granule - count;
    }
  }
  return kGranules;
}

void* MapPages(void* address, size_t bytes, int protection) {
  const int placement = address == nullptr ? 0 : MAP_FIXED;
  void* pages =
      mmap(address, bytes, protection,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | placement, -1, 0);
  return pages == MAP_FAILED ? nullptr : pages;
}

bool MapContents(size_t first, size_t count, int protection) {
  return MapPages(device_range + kRangeBytes + first * kGranuleBytes,
                  count * kGranuleBytes, protection) != nullptr;
}

void PoisonAllocation(std::byte* contents, size_t bytes) {
  if (State().edge_blocks == 0 || bytes <= kLargestAlwaysPoisoned) {
    std::memset(contents, kPoison, bytes);
  }
}

// The pinned bytes from `address` to the end of its allocation, or 0.
size_t PinnedBytesFrom(const void* address) {
  const auto& pinned = Allocations().pinned;
  auto found = pinned.upper_bound(static_cast<const std::byte*>(address));
  if (found == pinned.begin()) return 0;
  --found;
  const size_t offset = static_cast<const std::byte*>(address) - found->first;
  return offset < found->second ? found->second - offset : 0;
}

}  // namespace

void* AllocateDevice(int device, size_t bytes) {
  if (bytes > State().machine.memory_bytes - AllocatedBytes(device)) {
    return nullptr;
  }
  if (device_range == nullptr) {
    device_range =
        static_cast<std::byte*>(MapPages(nullptr, 2 * kRangeBytes, PROT_NONE));
    if (device_range == nullptr) return nullptr;
  }
  const size_t count = GranulesFor(bytes);
  const size_t first = FindFreeGranules(count);
  if (first == kGranules ||
      !MapContents(first, count, PROT_READ | PROT_WRITE)) {
    return nullptr;
  }
  const size_t begin = first * kGranuleBytes + kAllocationAlignment;
  const Extent extent{begin, begin + bytes, device};
  std::fill_n(granule_owners + first, count, extent);
  Allocations().device[device_range + begin] = extent;
  PoisonAllocation(device_range + kRangeBytes + begin, bytes);
  return device_range + begin;
}

void* AllocatePinned(size_t bytes) {
  void* address = nullptr;
  if (posix_memalign(&address, kAllocationAlignment, bytes) != 0) {
    return nullptr;
  }
  Allocations().pinned[static_cast<std::byte*>(address)] = bytes;
  PoisonAllocation(static_cast<std::byte*>(address), bytes);
  return address;
}

bool FreeDevice(void* address) {
  const auto entry = Allocations().device.extract(address);
  if (entry.empty()) return false;
  const size_t first = entry.mapped().begin / kGranuleBytes;
  const size_t count = GranulesFor(entry.mapped().end - entry.mapped().begin);
  std::fill_n(granule_owners + first, count, Extent{});
  return MapContents(first, count, PROT_NONE);
}

bool FreePinned(void* address) {
  if (Allocations().pinned.erase(static_cast<std::byte*>(address)) == 0) {
    return false;
  }
  std::free(address);
  return true;
}

void FreeAllMemory() {
  MemoryTables& tables = Allocations();
  while (!tables.device.empty()) FreeDevice(tables.device.begin()->first);
  while (!tables.pinned.empty()) {
    FreePinned(const_cast<std::byte*>(tables.pinned.begin()->first));
  }
}

size_t AllocatedBytes(int device) {
  size_t total = 0;
  for (const auto& [address, extent] : Allocations().device) {
    if (extent.device == device) total += extent.end - extent.begin;
  }
  return total;
}

MemoryKind KindOf(const void* address) {
  if (OffsetInRange(address) < kRangeBytes) return MemoryKind::kDevice;
  return PinnedBytesFrom(address) > 0 ? MemoryKind::kPinned
                                      : MemoryKind::kPageable;
}

std::byte* Translate(const void* address, size_t bytes, int device) {
  const size_t offset = OffsetInRange(address);
  if (offset >= kRangeBytes) [[unlikely]] {
    if (PinnedBytesFrom(address) < std::max<size_t>(bytes, 1)) return nullptr;
    return static_cast<std::byte*>(const_cast<void*>(address));
  }
  const Extent& owner = granule_owners[offset / kGranuleBytes];
  if (offset < owner.begin || offset >= owner.end ||
      bytes > owner.end - offset ||
      (device != owner.device && device != kAnyDevice)) {
    return nullptr;
  }
  return device_range + kRangeBytes + offset;
}

std::string DescribeBadRange(const void* address, size_t bytes) {
  const std::string range = Printed("%zu bytes at %p ", bytes, address);
  if (KindOf(address) == MemoryKind::kPinned) {
    return range + "overrun a pinned allocation";
  }
  if (KindOf(address) == MemoryKind::kPageable) {
    return range + "are neither device nor pinned memory";
  }
  const size_t offset = OffsetInRange(address);
  const Extent& owner = granule_owners[offset / kGranuleBytes];
  if (owner.end == 0) return range + "are freed or were never allocated";
  if (Translate(address, bytes, kAnyDevice) != nullptr) {
    return range + Printed("belong to another device, number %d", owner.device);
  }
  return range +
         Printed("are out of bounds: offset %td in an allocation of %zu",
                 static_cast<ptrdiff_t>(offset - owner.begin),
                 owner.end - owner.begin);
}

}  // namespace lockstep::harness
