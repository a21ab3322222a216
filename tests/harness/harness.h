// Controls and counters of the GPU harness: a SIMT emulator and strict
// stand-ins for the CUDA runtime, cuBLASLt, NCCL and NVML.
//
// Queued work runs only inside a call that waits for it or polls it, in a
// seeded order, so a rank that stops polling also stalls its peers. Every
// refusal and fault is explained on standard error. Timed events see each
// kernel, copy, collective and mma.sync take a microsecond.
//
// Environment, read at the first call and by Reset():
//   LOCKSTEP_HARNESS_SEED              a number; 1 if unset
//   LOCKSTEP_HARNESS_NO_BIAS_EPILOGUE  if set, as SupportBiasEpilogue(false)
//   LOCKSTEP_HARNESS_FASTEST_ALGORITHM 0, 1 or 2: cuBLASLt has three
//                                      algorithms, and the others are slower
//   LOCKSTEP_HARNESS_SHORT_ALGORITHM   0, 1 or 2: that algorithm drops K's last
//                                      tile of 16, where that is partial
//   LOCKSTEP_HARNESS_CUBLAS_VERSION    what cublasLtGetVersion returns
//   LOCKSTEP_HARNESS_NCCL_FAULT        "shm:RANK" or "registration:RANK": what
//                                      that rank's machine refuses NCCL
//   LOCKSTEP_HARNESS_NOT_READY         a path; a process that starts CUDA while
//                                      it exists gets cudaErrorSystemNotReady
//   LOCKSTEP_HARNESS_WGMMA             "wrong", "faults", "hangs" or "slow":
//                                      what a kernel that uses the instruction
//                                      does
//   LOCKSTEP_HARNESS_MACHINE           comma-separated key=value, such as
//                                      "gpus=4,capability=8.6,lost=2":
//     gpus        2
//     model       NVIDIA H100 80GB HBM3
//     capability  9.0
//     memory_mib  81920
//     sms         4
//     driver      580.65.06; "none" for no driver; below 580 lacks CUDA 13
//     lost        unset; the NVML index of a GPU that has fallen off the bus
//     mig         unset; the NVML index of a GPU in MIG mode, with no instances
//     host        unset; machines with different hosts have different UUIDs
// NVML numbers GPUs in PCI order. CUDA reverses that, unless CUDA_DEVICE_ORDER
// is PCI_BUS_ID, omits lost and MIG GPUs, and applies CUDA_VISIBLE_DEVICES.
//
// Threading: any thread may call anything; one lock serialises the calls.
#pragma once

#include <cstdint>
#include <string>

namespace lockstep::harness {

// Starts afresh, as a new process would. Earlier handles and memory are void.
void Reset();

// Reseeds the order of streams, blocks, warps and lanes.
void SetSeed(uint64_t seed);

// What the latest refusal or fault printed, or "".
std::string LastErrorText();

// Forgets the sticky error, this thread's last error and its text. The work
// that was queued behind a fault stays dropped.
void ClearError();

// Later launches run only the first and last `count` blocks of their grid, and
// allocations above 64 MiB are not poisoned, so they take no memory until they
// are touched. 0 restores whole grids.
void RunOnlyEdgeBlocks(int count);

// With false, cuBLASLt's heuristic has nothing for an epilogue with a bias. The
// seed picks how it says so: NOT_SUPPORTED, a count of 0, or a bad `state`.
void SupportBiasEpilogue(bool supported);

// Global memory accesses in one direction. A request is one Load, Store or
// CopyAsync as the lanes of a warp execute it together.
struct Accesses {
  int64_t requests = 0;
  int64_t bytes = 0;           // Summed over lanes.
  int64_t distinct_bytes = 0;  // Lanes that share an address count once.
  int64_t sectors = 0;         // Distinct 32-byte sectors of each request.
  int64_t vector_bytes = 0;    // The part of `bytes` moved 16 at a time.
};

struct Traffic {
  int64_t launches = 0;
  Accesses loads;
  Accesses stores;
  int64_t mmas = 0;            // Counted once a warp, as are the next two.
  int64_t matrix_loads = 0;    // ldmatrix instructions.
  int64_t bank_conflicts = 0;  // Passes beyond one for each 8x8 matrix.
  int64_t bulk_copied_bytes =
      0;  // By TMA. A wgmma counts as the mmas that it equals.
};

// Counting slows kernels down, so it is on only between these two. It covers
// the kernels that *run* meanwhile: synchronise before each.
void StartCountingTraffic();
Traffic StopCountingTraffic();

// Calls by the host. A graph's launch does not count the nodes in it.
struct CallCounts {
  // The Synchronize calls, frees, and copies of pageable memory.
  int64_t host_synchronizations = 0;
  // Queries that succeeded by finishing work: one for each wait by polling.
  int64_t polled_waits = 0;
  int64_t allocations = 0;  // Device and pinned.
  int64_t kernel_launches = 0;
  int64_t graph_launches = 0;
  int64_t heuristic_queries = 0;
  int64_t matmuls = 0;
  int64_t matmuls_by_algorithm[3] = {};
  int64_t matmuls_on_fewer_sms = 0;
  int64_t collectives = 0;
  int64_t collectives_in_clusters = 0;  // Of thread blocks.
};

CallCounts Calls();
void ResetCalls();

}  // namespace lockstep::harness
