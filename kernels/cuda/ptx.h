// All that kernels ask of the hardware beyond CUDA C++. Any compiler but nvcc
// sees only the declarations, which the tests' emulator defines.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define LOCKSTEP_PTX __device__ __forceinline__
#else
#define LOCKSTEP_PTX
#endif

namespace lockstep::cuda {

// Kernels reach global memory only through these two and CopyAsync. Each is one
// access of 1, 2, 4, 8 or 16 bytes, aligned to its size.
template <typename T>
LOCKSTEP_PTX T Load(const T* global);
template <typename T>
LOCKSTEP_PTX void Store(T* global, T value);

// The block's dynamic shared memory, aligned to 1,024 bytes.
LOCKSTEP_PTX std::byte* SharedMemory();
// A pointer into it, as instructions name it.
LOCKSTEP_PTX uint32_t SharedAddress(const void* shared);

// Starts to copy 16 bytes; if not `valid`, it reads nothing and writes zeros.
LOCKSTEP_PTX void CopyAsync(void* shared, const void* global, bool valid);
// Closes the group of copies that this thread has started.
LOCKSTEP_PTX void CommitCopies();
// Waits for all of this thread's groups but the newest kPending.
template <int kPending>
LOCKSTEP_PTX void WaitCopies();

// A warp loads four 8 x 8 matrices of 16-bit elements: lane 8i + j names row j
// of matrix i, and r[i] gets elements 2(lane % 4) and the next of row lane / 4,
// or of that column if transposed.
LOCKSTEP_PTX void LoadMatrices(uint32_t (&r)[4], const void* shared_row);
LOCKSTEP_PTX void LoadMatricesTransposed(uint32_t (&r)[4],
                                         const void* shared_row);

// d[16, 8] += a[16, 16] · b[16, 8] on Tensor Cores, over a warp, in the PTX
// manual's fragments for m16n8k16.
template <typename Half>
LOCKSTEP_PTX void Mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                      uint32_t b1);

// Within 2 units in the last place, with subnormal results flushed to zero.
LOCKSTEP_PTX float Exp2(float x);

#ifdef __CUDACC__

template <typename T>
LOCKSTEP_PTX T Load(const T* global) {
  return *global;
}

// nvcc often splits a plain assignment of a struct into a store for each word.
template <typename T>
LOCKSTEP_PTX void Store(T* global, T value) {
  if constexpr (sizeof(T) >= 8) {
    uint32_t w[sizeof(T) / 4];
    memcpy(w, &value, sizeof(T));
    if constexpr (sizeof(T) == 16) {
      asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};"
                   :
                   : "l"(global), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
                   : "memory");
    } else {
      asm volatile("st.global.v2.b32 [%0], {%1,%2};"
                   :
                   : "l"(global), "r"(w[0]), "r"(w[1])
                   : "memory");
    }
  } else {
    *global = value;
  }
}

LOCKSTEP_PTX std::byte* SharedMemory() {
  extern __shared__ __align__(1024) std::byte shared_bytes[];
  return shared_bytes;
}

LOCKSTEP_PTX uint32_t SharedAddress(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

LOCKSTEP_PTX void CopyAsync(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(SharedAddress(shared)), "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

LOCKSTEP_PTX void CommitCopies() {
  asm volatile("cp.async.commit_group;" : : : "memory");
}

template <int kPending>
LOCKSTEP_PTX void WaitCopies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

LOCKSTEP_PTX void LoadMatrices(uint32_t (&r)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(SharedAddress(shared_row))
               : "memory");
}

LOCKSTEP_PTX void LoadMatricesTransposed(uint32_t (&r)[4],
                                         const void* shared_row) {
  asm volatile(
      "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
      : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
      : "r"(SharedAddress(shared_row))
      : "memory");
}

template <typename Half>
LOCKSTEP_PTX void Mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                      uint32_t b1) {
  if constexpr (std::is_same_v<Half, __nv_bfloat16>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

LOCKSTEP_PTX float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

#endif  // __CUDACC__

}  // namespace lockstep::cuda
