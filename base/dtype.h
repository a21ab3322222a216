// Element types, and conversion between them on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace lockstep {

enum class DType : uint8_t { kF32, kBF16, kF16, kF64, kI32, kU8, kE4M3, kE5M2 };

constexpr bool IsFp8(DType dtype) {
  return dtype == DType::kE4M3 || dtype == DType::kE5M2;
}

constexpr int64_t SizeOf(DType dtype) {
  if (dtype == DType::kF64) return 8;
  if (dtype == DType::kU8 || IsFp8(dtype)) return 1;
  return dtype == DType::kBF16 || dtype == DType::kF16 ? 2 : 4;
}

// As safetensors spells it: "F32", "BF16" and so on.
std::string_view NameOf(DType dtype);

// Element `index` of an array, which need not be aligned.
double LoadElement(const void* data, DType dtype, int64_t index);

// Rounds to nearest, ties to even.
void StoreElement(void* data, DType dtype, int64_t index, double value);

void ConvertElements(const void* from, DType from_dtype, void* to,
                     DType to_dtype, int64_t count);

}  // namespace lockstep
