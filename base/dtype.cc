#include "base/dtype.h"

#include <cstring>

#include "base/fp8.h"
#include "base/half.h"

namespace lockstep {
namespace {

template <typename T>
T Read(const void* data, int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + index * sizeof(T),
              sizeof(T));
  return value;
}

template <typename T>
void Write(void* data, int64_t index, T value) {
  std::memcpy(static_cast<char*>(data) + index * sizeof(T), &value, sizeof(T));
}

}  // namespace

std::string_view NameOf(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return "F32";
    case DType::kBF16:
      return "BF16";
    case DType::kF16:
      return "F16";
    case DType::kF64:
      return "F64";
    case DType::kU8:
      return "U8";
    case DType::kE4M3:
      return "F8_E4M3";
    case DType::kE5M2:
      return "F8_E5M2";
    case DType::kI32:
      break;
  }
  return "I32";
}

double LoadElement(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::kF32:
      return Read<float>(data, index);
    case DType::kBF16:
      return Bf16ToFloat(Read<uint16_t>(data, index));
    case DType::kF16:
      return F16ToFloat(Read<uint16_t>(data, index));
    case DType::kF64:
      return Read<double>(data, index);
    case DType::kU8:
      return Read<uint8_t>(data, index);
    case DType::kE4M3:
      return E4m3ToFloat(Read<uint8_t>(data, index));
    case DType::kE5M2:
      return E5m2ToFloat(Read<uint8_t>(data, index));
    case DType::kI32:
      break;
  }
  return Read<int32_t>(data, index);
}

void StoreElement(void* data, DType dtype, int64_t index, double value) {
  const auto single = static_cast<float>(value);
  switch (dtype) {
    case DType::kF32:
      return Write(data, index, single);
    case DType::kBF16:
      return Write(data, index, FloatToBf16(single));
    case DType::kF16:
      return Write(data, index, FloatToF16(single));
    case DType::kF64:
      return Write(data, index, value);
    case DType::kU8:
      return Write(data, index, static_cast<uint8_t>(value));
    case DType::kE4M3:
      return Write(data, index, FloatToE4m3(single));
    case DType::kE5M2:
      return Write(data, index, FloatToE5m2(single));
    case DType::kI32:
      return Write(data, index, static_cast<int32_t>(value));
  }
}

void ConvertElements(const void* from, DType from_dtype, void* to,
                     DType to_dtype, int64_t count) {
  if (from_dtype == to_dtype && count > 0) {
    std::memcpy(to, from, count * SizeOf(to_dtype));
    return;
  }
  // Whole models pass through these two.
  if (from_dtype == DType::kBF16 && to_dtype == DType::kF32) {
    for (int64_t i = 0; i < count; ++i)
      Write(to, i, Bf16ToFloat(Read<uint16_t>(from, i)));
    return;
  }
  if (from_dtype == DType::kF32 && to_dtype == DType::kBF16) {
    for (int64_t i = 0; i < count; ++i)
      Write(to, i, FloatToBf16(Read<float>(from, i)));
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    StoreElement(to, to_dtype, i, LoadElement(from, from_dtype, i));
  }
}

}  // namespace lockstep
