// The stand-in for cuTensorMapEncodeTiled, and what it leaves in a CUtensorMap.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep::harness {

// Only three dimensions of 16-bit elements are emulated.
struct TensorMap {
  static constexpr uint64_t kMagic = 0x70616d726f736e65;
  static constexpr int kElementBytes = 2;

  uint64_t magic = kMagic;
  const std::byte* data = nullptr;
  int64_t sizes[3] = {};
  int64_t stride_bytes[3] = {};
  int box[3] = {};
  uint32_t swizzle_bytes = 0;
};

}  // namespace lockstep::harness
