// The linker sends these calls here first.
#include <cublasLt.h>

#include "kernels/cuda/launch.h"
#include "tests/cuda/planted_faults.h"

namespace lockstep::cuda {
namespace {

struct InputsByValue {
  StepInputs value;
  StepInputs* to;
};

__global__ void SetInputsKernel(const InputsByValue a) {
  Store(&a.to->learning_rate, a.value.learning_rate);
  Store(&a.to->trained_tokens, a.value.trained_tokens);
}

}  // namespace

extern "C" {

decltype(cudaStreamWaitEvent) __real_cudaStreamWaitEvent;
decltype(cudaMemcpyAsync) __real_cudaMemcpyAsync;
decltype(cublasLtMatrixLayoutCreate) __real_cublasLtMatrixLayoutCreate;

// The collectives' stream, which has a priority, stops waiting for backward.
cudaError_t __wrap_cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event,
                                       unsigned flags) {
  int priority = 0;
  if (planted == Fault::kMissingEventWait &&
      cudaStreamGetPriority(stream, &priority) == cudaSuccess && priority != 0)
    return cudaSuccess;
  return __real_cudaStreamWaitEvent(stream, event, flags);
}

// The learning rate goes as a kernel's argument, which is right with no graph.
cudaError_t __wrap_cudaMemcpyAsync(void* to, const void* from, size_t bytes,
                                   cudaMemcpyKind kind, cudaStream_t stream) {
  if (planted != Fault::kFrozenScalar || bytes != sizeof(StepInputs))
    return __real_cudaMemcpyAsync(to, from, bytes, kind, stream);
  return Launch(
      {.stream = stream}, SetInputsKernel, {.threads = 1},
      {*static_cast<const StepInputs*>(from), static_cast<StepInputs*>(to)});
}

// Every matrix is taken to be dense.
cublasStatus_t __wrap_cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout,
                                                 cudaDataType type,
                                                 uint64_t rows, uint64_t cols,
                                                 int64_t ld) {
  return __real_cublasLtMatrixLayoutCreate(
      layout, type, rows, cols,
      planted == Fault::kWrongLeadingDimension ? static_cast<int64_t>(rows)
                                               : ld);
}

}  // extern "C"

// In BF16, the grouped matmuls' engine runs the copy of the mma.sync kernel.
#define LOCKSTEP_WRAP_RUN_MMA(Grouped, symbol)                          \
  extern "C" cudaError_t __real_##symbol(const Grouped&, const Queue&); \
  extern "C" cudaError_t __wrap_##symbol(const Grouped& op,             \
                                         const Queue& queue) {          \
    return op.a.dtype == DType::kBF16 ? faulty::RunMma(op, queue)       \
                                      : __real_##symbol(op, queue);     \
  }
LOCKSTEP_WRAP_RUN_MMA(
    GroupedMatMul, _ZN8lockstep4cuda6RunMmaERKNS_13GroupedMatMulERKNS0_5QueueE)
LOCKSTEP_WRAP_RUN_MMA(
    GroupedWeightGradient,
    _ZN8lockstep4cuda6RunMmaERKNS_21GroupedWeightGradientERKNS0_5QueueE)

// So does the delta rule, whose copy has only narrow heads.
#define LOCKSTEP_WRAP_RUN_IN_CHUNKS(Rule, symbol)                              \
  extern "C" cudaError_t __wrap_##symbol(const Rule& op, const Queue& queue) { \
    return faulty::RunInChunks(op, queue);                                     \
  }
LOCKSTEP_WRAP_RUN_IN_CHUNKS(
    DeltaRuleForward,
    _ZN8lockstep4cuda11RunInChunksERKNS_16DeltaRuleForwardERKNS0_5QueueE)
LOCKSTEP_WRAP_RUN_IN_CHUNKS(
    DeltaRuleBackward,
    _ZN8lockstep4cuda11RunInChunksERKNS_17DeltaRuleBackwardERKNS0_5QueueE)

}  // namespace lockstep::cuda
