// The emulator's entry points, which simt_prelude.h gives CUDA's names. All but
// QueueKernel() are for a running kernel, and do not return if it faults.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>

#include "base/dtype.h"

namespace lockstep::harness {

constexpr int kWarpLanes = 32;
constexpr int kMaxBlockThreads = 1024;

// `kernel` identifies it; `thread_body` calls it with its frozen arguments.
cudaError_t QueueKernel(const cudaLaunchConfig_t* config, const void* kernel,
                        std::function<void()> thread_body);

struct ThreadPlace {
  uint3 thread_index;
  uint3 block_index;
  dim3 block_shape;
  dim3 grid_shape;
};

// Of the thread that is running.
extern ThreadPlace thread_place;

// Whether any thread's `predicate` holds. All must come from the same `line`.
bool BlockBarrier(bool predicate, int line);

enum class ShuffleMode { kIndex, kXor, kUp, kDown };

void WarpBarrier(uint32_t mask);
uint32_t WarpBallot(uint32_t mask, bool predicate);
uint64_t WarpShuffle(uint32_t mask, uint64_t bits, ShuffleMode mode,
                     int operand, int width);
void WarpLoadMatrices(uint32_t* registers, const void* shared_row,
                      bool transposed);
void WarpMma(float* d, const uint32_t* a, uint32_t b0, uint32_t b1, bool bf16);

// Both check and count an access, and return where its bytes are.
const void* BytesToLoad(const void* global, size_t bytes);
void* BytesToStore(void* global, size_t bytes);

std::byte* BlockSharedMemory();
void StartAsyncCopy(void* shared, const void* global, bool valid);
void CommitAsyncCopies();
void FinishAsyncCopies(int groups_left_pending);

// As on hardware, a block's dynamic shared memory starts here.
constexpr uint32_t kFirstSharedAddress = 1024;

void InitMbarrier(void* barrier, int arrivals);
void ArriveAtMbarrier(void* barrier, int expected_bytes);
void WaitAtMbarrier(void* barrier, uint32_t parity);
void StartBoxCopy(void* shared, const void* tensor_map, int x, int y, int z,
                  void* barrier);
void StartBulkCopy(void* shared, const void* global, int bytes, void* barrier);

// One thread's part in a wgmma of 64 x `columns`, over 32 bytes of K.
struct WarpgroupMatmul {
  float* d;
  int columns;
  DType type;  // Of `a`. With FP8, `b` is in E4M3.
  bool accumulate;
  const uint32_t* a_registers;  // Null if `a` is in shared memory.
  uint64_t a;
  uint64_t b;
  bool b_is_mn_major;
  bool a_is_mn_major;
};

void FenceMatmuls();
void StartMatmul(const WarpgroupMatmul& matmul);
void CommitMatmuls();
void FinishMatmuls(int groups_left_pending);

}  // namespace lockstep::harness
