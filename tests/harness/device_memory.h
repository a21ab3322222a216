// Device and pinned memory. Device addresses lie in a range that can be neither
// read nor written, so only a checked translation reaches their contents.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace lockstep::harness {

enum class MemoryKind { kDevice, kPinned, kPageable };

// Both return poisoned memory, aligned to 256 bytes, or null.
void* AllocateDevice(int device, size_t bytes);
void* AllocatePinned(size_t bytes);

// Both return false unless `address` starts a live allocation of their kind.
bool FreeDevice(void* address);
bool FreePinned(void* address);
void FreeAllMemory();

size_t AllocatedBytes(int device);

// kDevice covers the whole range, freed and never allocated parts too.
MemoryKind KindOf(const void* address);

constexpr int kAnyDevice = -1;

// The contents of [address, address + bytes), or null unless that lies within
// one pinned allocation or one of `device`'s.
std::byte* Translate(const void* address, size_t bytes, int device);

// Says why Translate() returned null.
std::string DescribeBadRange(const void* address, size_t bytes);

inline bool Overlap(const void* a, size_t a_bytes, const void* b,
                    size_t b_bytes) {
  const auto a_begin = reinterpret_cast<uintptr_t>(a);
  const auto b_begin = reinterpret_cast<uintptr_t>(b);
  return a_begin < b_begin + b_bytes && b_begin < a_begin + a_bytes;
}

}  // namespace lockstep::harness
