// The runtime's allocations, copies and fills.

#include <cstring>
#include <vector>

#include "tests/harness/device_memory.h"
#include "tests/harness/process_state.h"
#include "tests/harness/streams.h"

namespace lockstep::harness {
namespace {

cudaError_t AllocateMemory(void** result, size_t bytes, MemoryKind kind) {
  if (result == nullptr) return Refuse(cudaErrorInvalidValue, "a null result");
  HARNESS_TRY(CheckUnsafeCall());
  *result = nullptr;
  if (bytes == 0) return cudaSuccess;
  *result = kind == MemoryKind::kDevice
                ? AllocateDevice(this_thread.device, bytes)
                : AllocatePinned(bytes);
  if (*result == nullptr) return cudaErrorMemoryAllocation;
  ++State().calls.allocations;
  return cudaSuccess;
}

cudaError_t FreeMemory(void* address, bool (*release)(void*)) {
  if (address == nullptr) return cudaSuccess;
  HARNESS_TRY(CheckUnsafeCall());
  HARNESS_TRY(SynchronizeEverything());
  if (release(address)) return cudaSuccess;
  return Refuse(cudaErrorInvalidValue,
                "the address does not start a live allocation of this kind");
}

cudaError_t CheckRange(const void* address, size_t bytes) {
  if (Translate(address, bytes, kAnyDevice) != nullptr) return cudaSuccess;
  return Refuse(cudaErrorInvalidValue, DescribeBadRange(address, bytes));
}

// Translates again as the work runs, since a graph can outlive its memory.
std::byte* TranslateOrFault(const void* address, size_t bytes) {
  std::byte* contents = Translate(address, bytes, kAnyDevice);
  if (contents == nullptr) {
    Fault(cudaErrorIllegalAddress,
          "copy or fill: " + DescribeBadRange(address, bytes));
  }
  return contents;
}

cudaError_t CheckDirection(cudaMemcpyKind direction, MemoryKind to,
                           MemoryKind from) {
  constexpr cudaMemcpyKind kByDeviceSide[2][2] = {
      {cudaMemcpyHostToHost, cudaMemcpyHostToDevice},
      {cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice}};
  if (direction == cudaMemcpyDefault ||
      direction == kByDeviceSide[from == MemoryKind::kDevice]
                                [to == MemoryKind::kDevice]) {
    return cudaSuccess;
  }
  return Refuse(cudaErrorInvalidMemcpyDirection,
                "the direction does not match the pointers");
}

// A pageable source is staged during the call. A pageable destination is ready
// only once the stream is, since the call merely *may* block.
Work CopyWork(void* to, const void* from, size_t bytes) {
  std::vector<std::byte> staged;
  if (KindOf(from) == MemoryKind::kPageable) {
    const auto* source = static_cast<const std::byte*>(from);
    staged.assign(source, source + bytes);
  }
  const bool to_pageable = KindOf(to) == MemoryKind::kPageable;
  return SimpleWork([to, from, bytes, to_pageable, staged = std::move(staged)] {
    void* target = to_pageable ? to : TranslateOrFault(to, bytes);
    const void* source =
        staged.empty() ? TranslateOrFault(from, bytes) : staged.data();
    if (target != nullptr && source != nullptr) {
      std::memcpy(target, source, bytes);
    }
  });
}

cudaError_t QueueCopy(void* to, const void* from, size_t bytes,
                      cudaMemcpyKind direction, cudaStream_t stream) {
  StreamFacts facts;
  HARNESS_TRY(InspectStream(stream, facts));
  if (bytes == 0) return cudaSuccess;
  if (to == nullptr || from == nullptr) {
    return Refuse(cudaErrorInvalidValue, "a null pointer");
  }
  const MemoryKind to_kind = KindOf(to);
  const MemoryKind from_kind = KindOf(from);
  HARNESS_TRY(CheckDirection(direction, to_kind, from_kind));
  if (to_kind != MemoryKind::kPageable) HARNESS_TRY(CheckRange(to, bytes));
  if (from_kind != MemoryKind::kPageable) HARNESS_TRY(CheckRange(from, bytes));
  if (Overlap(to, bytes, from, bytes)) {
    return Refuse(cudaErrorInvalidValue, "the two ranges overlap");
  }
  const bool pageable =
      to_kind == MemoryKind::kPageable || from_kind == MemoryKind::kPageable;
  if (pageable && facts.capturing) {
    return RefuseInCapture(stream, "pageable memory cannot be captured");
  }
  if (to_kind != MemoryKind::kDevice && from_kind != MemoryKind::kDevice &&
      !facts.capturing) {
    // Copies from host to host are documented as fully synchronous.
    HARNESS_TRY(SynchronizeStream(stream));
    std::memcpy(to, from, bytes);
    return cudaSuccess;
  }
  if (pageable) ++State().calls.host_synchronizations;
  return Submit(stream, CopyWork(to, from, bytes));
}

cudaError_t QueueFill(void* address, size_t pitch, int value, size_t width,
                      size_t height, cudaStream_t stream) {
  StreamFacts facts;
  HARNESS_TRY(InspectStream(stream, facts));
  if (width == 0 || height == 0) return cudaSuccess;
  if (height > 1 && width > pitch) {
    return Refuse(cudaErrorInvalidValue, "the width exceeds the pitch");
  }
  const size_t bytes = (height - 1) * pitch + width;
  HARNESS_TRY(CheckRange(address, bytes));
  return Submit(stream, SimpleWork([=] {
                  std::byte* rows = TranslateOrFault(address, bytes);
                  for (size_t i = 0; rows != nullptr && i < height; ++i) {
                    std::memset(rows + i * pitch, value, width);
                  }
                }));
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return RuntimeCall(
      [&] { return AllocateMemory(devPtr, size, MemoryKind::kDevice); });
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned flags) {
  return RuntimeCall([&] {
    constexpr unsigned kKnown = cudaHostAllocPortable | cudaHostAllocMapped |
                                cudaHostAllocWriteCombined;
    if ((flags & ~kKnown) != 0) {
      return Refuse(cudaErrorInvalidValue, "unknown flags");
    }
    return AllocateMemory(pHost, size, MemoryKind::kPinned);
  });
}

cudaError_t cudaMallocHost(void** ptr, size_t size) {
  return cudaHostAlloc(ptr, size, cudaHostAllocDefault);
}

cudaError_t cudaFree(void* devPtr) {
  return RuntimeCall([&] { return FreeMemory(devPtr, FreeDevice); });
}

cudaError_t cudaFreeHost(void* ptr) {
  return RuntimeCall([&] { return FreeMemory(ptr, FreePinned); });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return RuntimeCall([&] {
    *total = State().machine.memory_bytes;
    *free = *total - AllocatedBytes(this_thread.device);
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count,
                            cudaMemcpyKind kind, cudaStream_t stream) {
  return RuntimeCall([&] { return QueueCopy(dst, src, count, kind, stream); });
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count,
                            cudaStream_t stream) {
  return RuntimeCall(
      [&] { return QueueFill(devPtr, count, value, count, 1, stream); });
}

cudaError_t cudaMemset2DAsync(void* devPtr, size_t pitch, int value,
                              size_t width, size_t height,
                              cudaStream_t stream) {
  return RuntimeCall(
      [&] { return QueueFill(devPtr, pitch, value, width, height, stream); });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace lockstep::harness
