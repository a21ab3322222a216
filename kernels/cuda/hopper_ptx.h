// What kernels ask of sm_90a: barriers in shared memory (mbarrier), bulk copies
// (TMA), and matmuls by a warpgroup (wgmma). As with ptx.h, any compiler but
// nvcc sees only the declarations, which the tests' emulator defines.
#pragma once

#include <cuda.h>
#include <cuda_fp8.h>

#include "kernels/cuda/ptx.h"

namespace lockstep::cuda {

// In shared memory. A phase ends once `arrivals` threads have arrived and every
// byte that they announced has landed; then the next begins.
struct Barrier {
  uint64_t state;
};

// A __syncthreads must follow before other threads use it.
LOCKSTEP_PTX void InitBarrier(Barrier& barrier, int arrivals);
LOCKSTEP_PTX void Arrive(Barrier& barrier);
LOCKSTEP_PTX void ArriveExpecting(Barrier& barrier, int bytes);
// Until the latest phase of this parity has ended. On a new barrier, 1 has.
LOCKSTEP_PTX void WaitForPhase(Barrier& barrier, uint32_t parity);

// Starts to copy the box at (x, y, z) of a three-dimensional map, which must be
// a __grid_constant__ argument. What lies outside the tensor arrives as zeros.
LOCKSTEP_PTX void CopyBox(void* shared, const CUtensorMap& map, int x, int y,
                          int z, Barrier& landed);
// The same for contiguous bytes. Both addresses and the size are multiples
// of 16.
LOCKSTEP_PTX void CopyBytes(void* shared, const void* global, int bytes,
                            Barrier& landed);

// Between a thread's own writes to shared memory and the barrier that lets a
// wgmma or a bulk store read them.
LOCKSTEP_PTX void FenceSharedWrites();

// Starts to copy floats the other way or, with `add`, to add them to what is
// there. Addresses and sizes are as for CopyBytes.
LOCKSTEP_PTX void StartBulkStore(void* global, const void* shared, int bytes,
                                 bool add);
// Until this thread's bulk stores have read their sources, or have ended.
LOCKSTEP_PTX void WaitForBulkReads();
LOCKSTEP_PTX void WaitForBulkWrites();

// The four warps of a warpgroup call the rest together.

// Before a batch of matmuls, once their registers have been written.
LOCKSTEP_PTX void WgmmaFence();
// Closes the batch.
LOCKSTEP_PTX void WgmmaCommit();
// Waits for all batches but the newest kPending. Until then a matmul owns its
// registers and its operands in shared memory.
template <int kPending>
LOCKSTEP_PTX void WgmmaWait();
// Keeps the compiler from moving a use of `value` across a fence or a wait.
LOCKSTEP_PTX void PinRegister(float& value);
LOCKSTEP_PTX void PinRegister(uint32_t& value);

// Both take N of 64 or 128. Each warp has 16 rows of `d`, as N / 8 of Mma's
// results side by side. Operands in shared memory are matrix descriptors.

// d[64, N] = a[64, 16] · b[N, 16]ᵀ, plus `d` if `accumulate`. With kMnMajor,
// `b` is stored as [16, N]; with kLeftMnMajor, `a` is stored as [16, 64].
template <typename Half, int N, bool kMnMajor = false,
          bool kLeftMnMajor = false>
LOCKSTEP_PTX void WgmmaFromShared(float* d, uint64_t a, uint64_t b,
                                  bool accumulate);
// d[64, N] += a[64, 16] · b[16, N], with each warp's `a` laid out as Mma's.
template <typename Half, int N>
LOCKSTEP_PTX void WgmmaFromRegisters(float* d, const uint32_t (&a)[4],
                                     uint64_t b);

// d[64, 128] = a[64, 32] · b[128, 32]ᵀ, plus `d` if `accumulate`. `b` is in
// E4M3.
template <typename Fp8>
LOCKSTEP_PTX void WgmmaInFp8(float* d, uint64_t a, uint64_t b, bool accumulate);

// Change the registers that each thread of the warpgroup may use. Raising it
// waits until other warpgroups have given up enough.
template <int kRegisters>
LOCKSTEP_PTX void LowerRegisterLimit();
template <int kRegisters>
LOCKSTEP_PTX void RaiseRegisterLimit();

#ifdef __CUDACC__

LOCKSTEP_PTX void InitBarrier(Barrier& barrier, int arrivals) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], %1;\n"
      "fence.mbarrier_init.release.cluster;"
      :
      : "r"(SharedAddress(&barrier)), "r"(arrivals)
      : "memory");
}

LOCKSTEP_PTX void Arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
               :
               : "r"(SharedAddress(&barrier))
               : "memory");
}

LOCKSTEP_PTX void ArriveExpecting(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(SharedAddress(&barrier)), "r"(bytes)
               : "memory");
}

LOCKSTEP_PTX void WaitForPhase(Barrier& barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra retry; }"
      :
      : "r"(SharedAddress(&barrier)), "r"(parity)
      : "memory");
}

LOCKSTEP_PTX void CopyBox(void* shared, const CUtensorMap& map, int x, int y,
                          int z, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::"
      "bytes [%0], [%1, {%2, %3, %4}], [%5];"
      :
      : "r"(SharedAddress(shared)), "l"(&map), "r"(x), "r"(y), "r"(z),
        "r"(SharedAddress(&landed))
      : "memory");
}

LOCKSTEP_PTX void CopyBytes(void* shared, const void* global, int bytes,
                            Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1], %2, [%3];"
      :
      : "r"(SharedAddress(shared)), "l"(global), "r"(bytes),
        "r"(SharedAddress(&landed))
      : "memory");
}

LOCKSTEP_PTX void FenceSharedWrites() {
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

// TMA is another proxy than the thread's own loads and stores, so these two
// fence it against the counters that order their callers.
LOCKSTEP_PTX void StartBulkStore(void* global, const void* shared, int bytes,
                                 bool add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %3, 0;\n"
      "fence.proxy.async.global;\n"
      "@add cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 "
      "[%0], [%1], %2;\n"
      "@!add cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group; }"
      :
      : "l"(global), "r"(SharedAddress(shared)), "r"(bytes), "r"(int{add})
      : "memory");
}

LOCKSTEP_PTX void WaitForBulkWrites() {
  asm volatile(
      "cp.async.bulk.wait_group 0;\n"
      "fence.proxy.async.global;"
      :
      :
      : "memory");
}

LOCKSTEP_PTX void WaitForBulkReads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" : : : "memory");
}

LOCKSTEP_PTX void WgmmaFence() {
  asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
}

LOCKSTEP_PTX void WgmmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

template <int kPending>
LOCKSTEP_PTX void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;"
               :
               : "n"(kPending)
               : "memory");
}

LOCKSTEP_PTX void PinRegister(float& value) {
  asm volatile("" : "+f"(value) : : "memory");
}

LOCKSTEP_PTX void PinRegister(uint32_t& value) {
  asm volatile("" : "+r"(value) : : "memory");
}

// Inline assembly must name every register, and its text must be a literal.
#define LOCKSTEP_SUMS_8(i)                                                    \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), \
      "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define LOCKSTEP_SUMS_32(i)                                            \
  LOCKSTEP_SUMS_8(i), LOCKSTEP_SUMS_8(i + 8), LOCKSTEP_SUMS_8(i + 16), \
      LOCKSTEP_SUMS_8(i + 24)
#define LOCKSTEP_NAMES_32                                  \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LOCKSTEP_NAMES_64                                            \
  LOCKSTEP_NAMES_32                                                  \
  ","                                                                \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
// `rest` follows the sums in the instruction, and `...` are its inputs.
#define LOCKSTEP_WGMMA_64(types, add, rest, ...)           \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " add   \
               ", 0;\n"                                    \
               "wgmma.mma_async.sync.aligned.m64n64" types \
               " {" LOCKSTEP_NAMES_32 "}, " rest "; }"     \
               : LOCKSTEP_SUMS_32(0)                       \
               : __VA_ARGS__)
#define LOCKSTEP_WGMMA_128(types, add, rest, ...)           \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " add    \
               ", 0;\n"                                     \
               "wgmma.mma_async.sync.aligned.m64n128" types \
               " {" LOCKSTEP_NAMES_64 "}, " rest "; }"      \
               : LOCKSTEP_SUMS_32(0), LOCKSTEP_SUMS_32(32)  \
               : __VA_ARGS__)
#define LOCKSTEP_IN_EITHER_TYPE(wgmma, ...)     \
  if constexpr (std::is_same_v<Half, __half>) { \
    wgmma("k16.f32.f16.f16", __VA_ARGS__);      \
  } else {                                      \
    wgmma("k16.f32.bf16.bf16", __VA_ARGS__);    \
  }

// The last four operands are the signs of a and b, and whether each is stored
// transposed. An `a` in registers has no such flag, nor has FP8.
template <typename Half, int N, bool kMnMajor, bool kLeftMnMajor>
LOCKSTEP_PTX void WgmmaFromShared(float* d, uint64_t a, uint64_t b,
                                  bool accumulate) {
  static_assert(N == 64 || N == 128);
  if constexpr (N == 64) {
    LOCKSTEP_IN_EITHER_TYPE(LOCKSTEP_WGMMA_64, "%34",
                            "%32, %33, add, 1, 1, %36, %35", "l"(a), "l"(b),
                            "r"(int{accumulate}), "n"(int{kMnMajor}),
                            "n"(int{kLeftMnMajor}))
  } else {
    LOCKSTEP_IN_EITHER_TYPE(LOCKSTEP_WGMMA_128, "%66",
                            "%64, %65, add, 1, 1, %68, %67", "l"(a), "l"(b),
                            "r"(int{accumulate}), "n"(int{kMnMajor}),
                            "n"(int{kLeftMnMajor}))
  }
}

template <typename Fp8>
LOCKSTEP_PTX void WgmmaInFp8(float* d, uint64_t a, uint64_t b,
                             bool accumulate) {
  if constexpr (std::is_same_v<Fp8, __nv_fp8_e5m2>) {
    LOCKSTEP_WGMMA_128("k32.f32.e5m2.e4m3", "%66", "%64, %65, add, 1, 1",
                       "l"(a), "l"(b), "r"(int{accumulate}));
  } else {
    LOCKSTEP_WGMMA_128("k32.f32.e4m3.e4m3", "%66", "%64, %65, add, 1, 1",
                       "l"(a), "l"(b), "r"(int{accumulate}));
  }
}

template <typename Half, int N>
LOCKSTEP_PTX void WgmmaFromRegisters(float* d, const uint32_t (&a)[4],
                                     uint64_t b) {
  static_assert(N == 64 || N == 128);
  if constexpr (N == 64) {
    LOCKSTEP_IN_EITHER_TYPE(LOCKSTEP_WGMMA_64, "1",
                            "{%32,%33,%34,%35}, %36, add, 1, 1, 1", "r"(a[0]),
                            "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  } else {
    LOCKSTEP_IN_EITHER_TYPE(LOCKSTEP_WGMMA_128, "1",
                            "{%64,%65,%66,%67}, %68, add, 1, 1, 1", "r"(a[0]),
                            "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  }
}

template <int kRegisters>
LOCKSTEP_PTX void LowerRegisterLimit() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

template <int kRegisters>
LOCKSTEP_PTX void RaiseRegisterLimit() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

#endif  // __CUDACC__

}  // namespace lockstep::cuda
