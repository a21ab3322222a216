#include "tests/harness/tensor_map.h"

#include <cuda.h>

#include <cstring>
#include <string_view>

#include "tests/harness/process_state.h"

namespace lockstep::harness {
namespace {

static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

// The rule of cuda.h that the map breaks, or null.
const char* BrokenRule(const TensorMap& map) {
  if (reinterpret_cast<uintptr_t>(map.data) % 16 != 0)
    return "the address must be a multiple of 16";
  for (int i = 0; i < 3; ++i) {
    if (map.sizes[i] < 1 || map.sizes[i] > int64_t{1} << 32)
      return "a size must be from 1 to 2^32";
    if (map.box[i] < 1 || map.box[i] > 256)
      return "a side of the box must be from 1 to 256";
    if (i == 0) continue;
    if (map.stride_bytes[i] % 16 != 0 || map.stride_bytes[i] >= int64_t{1}
                                                                    << 40)
      return "a stride must be a multiple of 16, below 2^40";
    if (map.stride_bytes[i] < map.stride_bytes[i - 1] * map.sizes[i - 1])
      return "a stride must span the dimension before it";
  }
  const uint32_t row_bytes = map.box[0] * TensorMap::kElementBytes;
  if (row_bytes % 16 != 0)
    return "a row of the box must be a multiple of 16 bytes";
  if (map.swizzle_bytes != 0 && row_bytes != map.swizzle_bytes)
    return "a row of the box must be as wide as the swizzle";
  return nullptr;
}

CUresult EncodeTiled(CUtensorMap* out, CUtensorMapDataType type,
                     cuuint32_t rank, void* data, const cuuint64_t* sizes,
                     const cuuint64_t* stride_bytes, const cuuint32_t* box,
                     const cuuint32_t* steps, CUtensorMapInterleave interleave,
                     CUtensorMapSwizzle swizzle,
                     CUtensorMapL2promotion /*promotion*/,
                     CUtensorMapFloatOOBfill fill) {
  const std::lock_guard lock(StateMutex());
  this_thread.call = "cuTensorMapEncodeTiled";
  if (State().machine.major < 9)
    return Refuse(CUDA_ERROR_NOT_SUPPORTED, "it needs sm_90");
  if (reinterpret_cast<uintptr_t>(out) % 64 != 0)
    return Refuse(CUDA_ERROR_INVALID_VALUE,
                  "the map must be aligned to 64 bytes");
  if (type != CU_TENSOR_MAP_DATA_TYPE_UINT16 || rank != 3 ||
      interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      swizzle > CU_TENSOR_MAP_SWIZZLE_128B ||
      fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE ||
      steps[0] * steps[1] * steps[2] != 1)
    return Refuse(CUDA_ERROR_NOT_SUPPORTED, "such a map is not emulated");
  TensorMap map{.data = static_cast<const std::byte*>(data),
                .swizzle_bytes =
                    swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16U << swizzle};
  for (int i = 0; i < 3; ++i) {
    map.sizes[i] = sizes[i];
    map.stride_bytes[i] =
        i == 0 ? TensorMap::kElementBytes : stride_bytes[i - 1];
    map.box[i] = box[i];
  }
  if (const char* rule = BrokenRule(map))
    return Refuse(CUDA_ERROR_INVALID_VALUE, rule);
  std::memcpy(out, &map, sizeof(map));
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" cudaError_t cudaGetDriverEntryPointByVersion(
    const char* symbol, void** funcPtr, unsigned cudaVersion,
    unsigned long long /*flags*/,
    cudaDriverEntryPointQueryResult* /*driverStatus*/) {
  return RuntimeCall([&] {
    decltype(&cuTensorMapEncodeTiled) encode = EncodeTiled;
    const bool known = std::string_view(symbol) == "cuTensorMapEncodeTiled" &&
                       cudaVersion >= 12000;
    // A symbol that is not found is no error.
    *funcPtr = known ? reinterpret_cast<void*>(encode) : nullptr;
    return cudaSuccess;
  });
}
// NOLINTEND(readability-identifier-naming)

}  // namespace lockstep::harness
