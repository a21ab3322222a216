// Included ahead of a .cu file, lets a host compiler build it for the emulator.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "tests/harness/simt.h"

// NVIDIA's headers already define the other qualifiers for a host compiler.
#undef __launch_bounds__
#define __launch_bounds__(...)

#include "kernels/cuda/hopper_ptx.h"

// NOLINTBEGIN(readability-identifier-naming)
inline constexpr const uint3& threadIdx =
    lockstep::harness::thread_place.thread_index;
inline constexpr const uint3& blockIdx =
    lockstep::harness::thread_place.block_index;
inline constexpr const dim3& blockDim =
    lockstep::harness::thread_place.block_shape;
inline constexpr const dim3& gridDim =
    lockstep::harness::thread_place.grid_shape;
// NOLINTEND(readability-identifier-naming)

template <typename... Parameters, typename... Arguments>
cudaError_t EmulatedLaunch(const cudaLaunchConfig_t* config,
                           void (*kernel)(Parameters...),
                           Arguments&&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...),
                "A launch copies its arguments byte by byte.");
  // NOLINTNEXTLINE(bugprone-sizeof-expression)
  static_assert((sizeof(Parameters) + ... + 0) <= 32764,
                "The arguments exceed a kernel's parameter space.");
  return [&](Parameters... frozen) {
    return lockstep::harness::QueueKernel(
        config, reinterpret_cast<const void*>(kernel),
        [kernel, frozen...] { kernel(frozen...); });
  }(std::forward<Arguments>(arguments)...);
}
#define cudaLaunchKernelEx EmulatedLaunch

// cuda_runtime.h has these two overloads only under nvcc.
template <typename... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...),
                                 cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute,
                              value);
}

template <typename... Parameters>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes,
                                  void (*kernel)(Parameters...)) {
  return cudaFuncGetAttributes(attributes,
                               reinterpret_cast<const void*>(kernel));
}

inline void __syncthreads(int line = __builtin_LINE()) {
  lockstep::harness::BlockBarrier(false, line);
}

inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
  return lockstep::harness::BlockBarrier(predicate != 0, line);
}

inline void __syncwarp(unsigned mask = ~0U) {
  lockstep::harness::WarpBarrier(mask);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return lockstep::harness::WarpBallot(mask, predicate != 0);
}

inline int __any_sync(unsigned mask, int predicate) {
  return __ballot_sync(mask, predicate) != 0;
}

inline int __all_sync(unsigned mask, int predicate) {
  return __ballot_sync(mask, predicate) == mask;
}

namespace lockstep::harness {

template <ShuffleMode kMode, typename T>
T ShuffleValue(unsigned mask, T value, int operand, int width) {
  static_assert(std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8));
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  return std::bit_cast<T>(static_cast<Bits>(
      WarpShuffle(mask, std::bit_cast<Bits>(value), kMode, operand, width)));
}

// nvcc splits an access to a type that is aligned to less than its size.
template <typename T>
constexpr bool kIsOneAccess =
    std::is_trivially_copyable_v<T> &&
    sizeof(T) <= 16 && std::alignment_of_v<T> == sizeof(T);

}  // namespace lockstep::harness

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return lockstep::harness::ShuffleValue<
      lockstep::harness::ShuffleMode::kIndex>(mask, value, lane, width);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = 32) {
  return lockstep::harness::ShuffleValue<lockstep::harness::ShuffleMode::kXor>(
      mask, value, lane_mask, width);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  return lockstep::harness::ShuffleValue<lockstep::harness::ShuffleMode::kUp>(
      mask, value, delta, width);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  return lockstep::harness::ShuffleValue<lockstep::harness::ShuffleMode::kDown>(
      mask, value, delta, width);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i)
    result |= (bytes >> 8 * (picks >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) {
  return std::countl_zero(static_cast<unsigned>(bits));
}

inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }

// The device multiplies by a reciprocal, which is 0 above 2^126.
inline float __fdividef(float x, float y) {
  return fabsf(y) > 0x1p126F ? x * copysignf(0, y) : x / y;
}

#if !__GLIBC_PREREQ(2, 42)  // Which has its own.
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#endif

// As on the device, these skip a NaN, and the two types must have one size.
template <typename A, typename B>
requires(std::is_arithmetic_v<A> &&
         sizeof(A) == sizeof(B)) std::common_type_t<A, B> min(A a, B b) {
  const std::common_type_t<A, B> x = a, y = b;
  if constexpr (std::is_floating_point_v<A>) return fmin(x, y);
  return y < x ? y : x;
}

template <typename A, typename B>
requires(std::is_arithmetic_v<A> &&
         sizeof(A) == sizeof(B)) std::common_type_t<A, B> max(A a, B b) {
  const std::common_type_t<A, B> x = a, y = b;
  if constexpr (std::is_floating_point_v<A>) return fmax(x, y);
  return x < y ? y : x;
}

namespace lockstep::cuda {

// Accesses are inlined, because their call sites tell the requests apart.
template <typename T>
__forceinline__ T Load(const T* global) {
  static_assert(harness::kIsOneAccess<T>);
  T value;
  std::memcpy(static_cast<void*>(&value),
              harness::BytesToLoad(global, sizeof(T)), sizeof(T));
  return value;
}

template <typename T>
__forceinline__ void Store(T* global, T value) {
  static_assert(harness::kIsOneAccess<T>);
  std::memcpy(harness::BytesToStore(global, sizeof(T)), &value, sizeof(T));
}

inline std::byte* SharedMemory() { return harness::BlockSharedMemory(); }

__forceinline__ void CopyAsync(void* shared, const void* global, bool valid) {
  harness::StartAsyncCopy(shared, global, valid);
}

inline void CommitCopies() { harness::CommitAsyncCopies(); }

template <int kPending>
inline void WaitCopies() {
  harness::FinishAsyncCopies(kPending);
}

inline void LoadMatrices(uint32_t (&r)[4], const void* shared_row) {
  harness::WarpLoadMatrices(r, shared_row, /*transposed=*/false);
}

inline void LoadMatricesTransposed(uint32_t (&r)[4], const void* shared_row) {
  harness::WarpLoadMatrices(r, shared_row, /*transposed=*/true);
}

template <typename Half>
inline void Mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                uint32_t b1) {
  constexpr bool kBf16 = std::is_same_v<Half, __nv_bfloat16>;
  static_assert(kBf16 || std::is_same_v<Half, __half>);
  harness::WarpMma(d, a, b0, b1, kBf16);
}

inline float Exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline uint32_t SharedAddress(const void* shared) {
  return harness::kFirstSharedAddress +
         (static_cast<const std::byte*>(shared) - SharedMemory());
}

inline void InitBarrier(Barrier& barrier, int arrivals) {
  harness::InitMbarrier(&barrier, arrivals);
}
inline void Arrive(Barrier& barrier) { harness::ArriveAtMbarrier(&barrier, 0); }
inline void ArriveExpecting(Barrier& barrier, int bytes) {
  harness::ArriveAtMbarrier(&barrier, bytes);
}
inline void WaitForPhase(Barrier& barrier, uint32_t parity) {
  harness::WaitAtMbarrier(&barrier, parity);
}

inline void CopyBox(void* shared, const CUtensorMap& map, int x, int y, int z,
                    Barrier& landed) {
  harness::StartBoxCopy(shared, &map, x, y, z, &landed);
}

inline void CopyBytes(void* shared, const void* global, int bytes,
                      Barrier& landed) {
  harness::StartBulkCopy(shared, global, bytes, &landed);
}

inline void FenceSharedWrites() {}

inline void WgmmaFence() { harness::FenceMatmuls(); }
inline void WgmmaCommit() { harness::CommitMatmuls(); }
inline void PinRegister(float& /*value*/) {}
inline void PinRegister(uint32_t& /*value*/) {}

template <int kPending>
inline void WgmmaWait() {
  harness::FinishMatmuls(kPending);
}

template <typename Half>
constexpr DType kTypeOfHalf =
    std::is_same_v<Half, __nv_bfloat16> ? DType::kBF16 : DType::kF16;

template <typename Half, int N, bool kMnMajor, bool kLeftMnMajor>
inline void WgmmaFromShared(float* d, uint64_t a, uint64_t b, bool accumulate) {
  harness::StartMatmul({.d = d,
                        .columns = N,
                        .type = kTypeOfHalf<Half>,
                        .accumulate = accumulate,
                        .a = a,
                        .b = b,
                        .b_is_mn_major = kMnMajor,
                        .a_is_mn_major = kLeftMnMajor});
}

template <typename Half, int N>
inline void WgmmaFromRegisters(float* d, const uint32_t (&a)[4], uint64_t b) {
  harness::StartMatmul({.d = d,
                        .columns = N,
                        .type = kTypeOfHalf<Half>,
                        .accumulate = true,
                        .a_registers = a,
                        .b = b,
                        .b_is_mn_major = true});
}

template <typename Fp8>
inline void WgmmaInFp8(float* d, uint64_t a, uint64_t b, bool accumulate) {
  harness::StartMatmul(
      {.d = d,
       .columns = 128,
       .type = std::is_same_v<Fp8, __nv_fp8_e5m2> ? DType::kE5M2 : DType::kE4M3,
       .accumulate = accumulate,
       .a = a,
       .b = b});
}

template <int kRegisters>
inline void LowerRegisterLimit() {}
template <int kRegisters>
inline void RaiseRegisterLimit() {}

}  // namespace lockstep::cuda
