// cuBLASLt's handle, heuristic and matmul. Each algorithm demands all that its
// preference promised, although a real one often needs less.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "tests/harness/device_memory.h"
#include "tests/harness/lt_problem.h"
#include "tests/harness/lt_product.h"
#include "tests/harness/process_state.h"
#include "tests/harness/streams.h"

struct cublasLtContext {  // NOLINT(readability-identifier-naming)
  int device;
};

namespace lockstep::harness {
namespace {

enum Operand { kA, kB, kC, kD, kBias, kAux, kOperandCount };
constexpr const char* kOperandNames[] = {"A", "B", "C", "D", "bias", "aux"};

struct LtAlgorithm {
  static constexpr uint32_t kMagic = 0x416C676F;
  uint32_t magic = kMagic;
  uint32_t alignments[kOperandCount] = {};
  uint64_t family = 0;
  uint64_t workspace_bytes = 0;
  bool split_in_output_type = false;
  int index = 0;
};

// Everything that a queued matmul holds, frozen at the call.
struct LtCall {
  LtProblem problem;
  LtAlgorithm algorithm;
  int device = 0;
  std::array<const void*, kOperandCount> pointers{};  // Null where unused.
  std::array<LtLayout, kOperandCount> layouts;
  std::array<float, 2> scalars{};  // alpha and beta
  std::array<const void*, 2> device_scalars{};
  void* workspace = nullptr;
};

template <typename Body>
cublasStatus_t LtCallOn(cublasLtHandle_t handle, Body body,
                        const char* name = __builtin_FUNCTION()) {
  const std::lock_guard lock(StateMutex());
  this_thread.call = name;
  if (handle == nullptr) {
    return Refuse(CUBLAS_STATUS_NOT_INITIALIZED, "a null handle");
  }
  if (handle->device != this_thread.device) {
    return Refuse(CUBLAS_STATUS_EXECUTION_FAILED,
                  "the handle is not for this thread's current device");
  }
  return body();
}

// Up to 16 bytes, the widest access that a kernel has.
uint32_t VectorAlignment(uintptr_t bytes) {
  return 1U << std::countr_zero(bytes | 16);
}

// An algorithm suits other sizes, but not other types, orders or epilogues, nor
// leading dimensions that are aligned differently.
uint64_t FamilyOf(const LtProblem& p) {
  uint64_t family = p.operation.epilogue;
  for (const int32_t setting :
       {p.operation.compute_type, p.operation.transpose_a,
        p.operation.transpose_b, p.operation.sm_count_target,
        int32_t{p.operation.fast_accumulation}}) {
    family = DeriveSeed(family, setting);
  }
  for (const LtLayout* layout : {&p.a, &p.b, &p.c, &p.d}) {
    family = DeriveSeed(DeriveSeed(family, layout->type), layout->order);
    family =
        DeriveSeed(family, VectorAlignment(layout->ld * ElementBytes(*layout)));
  }
  return family;
}

LtAlgorithm BestAlgorithm(const LtProblem& p, const LtPreference& preference) {
  constexpr uint32_t kLossySchemes =
      CUBLASLT_REDUCTION_SCHEME_INPLACE | CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE;
  LtAlgorithm algorithm{
      .family = FamilyOf(p),
      .workspace_bytes = preference.workspace_bytes,
      .split_in_output_type =
          p.k > 1 && (preference.reduction_schemes & kLossySchemes) != 0};
  std::copy_n(preference.alignments, 4, algorithm.alignments);
  algorithm.alignments[kBias] =
      VectorAlignment(reinterpret_cast<uintptr_t>(p.operation.bias));
  algorithm.alignments[kAux] =
      VectorAlignment(reinterpret_cast<uintptr_t>(p.operation.aux));
  return algorithm;
}

cublasStatus_t ReturnNoAlgorithm(cublasLtMatmulHeuristicResult_t& first,
                                 int& count) {
  first.state = CUBLAS_STATUS_NOT_SUPPORTED;
  const int64_t manner = State().random.Between(0, 2);
  count = manner == 2 ? 1 : 0;
  return manner == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t CheckOperands(const LtCall& call) {
  const LtOperation& operation = call.problem.operation;
  for (const void* scale : {operation.a_scale, operation.b_scale}) {
    if (scale != nullptr &&
        (Translate(scale, sizeof(float), call.device) == nullptr ||
         reinterpret_cast<uintptr_t>(scale) % 16 != 0))
      return Refuse(CUBLAS_STATUS_INVALID_VALUE,
                    "a scale must be on the device, and aligned to 16 bytes");
  }
  for (int i = 0; i < kOperandCount; ++i) {
    const void* pointer = call.pointers[i];
    if (pointer == nullptr) continue;
    const size_t bytes = ExtentBytes(call.layouts[i]);
    if (Translate(pointer, bytes, call.device) == nullptr) {
      return Refuse(
          CUBLAS_STATUS_INVALID_VALUE,
          kOperandNames[i] + (": " + DescribeBadRange(pointer, bytes)));
    }
    const size_t alignment = std::max<size_t>(
        call.algorithm.alignments[i],
        call.problem.IsFp8() ? 16 : ElementBytes(call.layouts[i]));
    if (reinterpret_cast<uintptr_t>(pointer) % alignment != 0) {
      return Refuse(CUBLAS_STATUS_NOT_SUPPORTED,
                    Printed("%s at %p lacks the promised alignment of %zu",
                            kOperandNames[i], pointer, alignment));
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

bool IsDense(const LtLayout& layout) {
  return ExtentBytes(layout) ==
         layout.rows * layout.columns * layout.batches * ElementBytes(layout);
}

cublasStatus_t CheckAliasing(const LtCall& call) {
  const void* d = call.pointers[kD];
  for (const Operand i : {kA, kB, kC, kBias, kAux}) {
    const void* other = call.pointers[i];
    const LtLayout& layout = call.layouts[i];
    if (other == nullptr) continue;
    if (i == kC && other == d && layout == call.layouts[kD]) continue;
    // Matrices with gaps may interleave without sharing an element.
    if (other == d || ((IsDense(layout) || IsDense(call.layouts[kD])) &&
                       Overlap(other, ExtentBytes(layout), d,
                               ExtentBytes(call.layouts[kD])))) {
      return Refuse(CUBLAS_STATUS_INVALID_VALUE,
                    Printed("D overlaps %s; only C may, with the same pointer "
                            "and layout",
                            kOperandNames[i]));
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t CheckWorkspace(const LtCall& call, size_t bytes) {
  if (bytes < call.algorithm.workspace_bytes) {
    return Refuse(
        CUBLAS_STATUS_INVALID_VALUE,
        Printed("the workspace has %zu bytes; the algorithm needs %lu", bytes,
                call.algorithm.workspace_bytes));
  }
  if (bytes == 0) return CUBLAS_STATUS_SUCCESS;
  if (reinterpret_cast<uintptr_t>(call.workspace) % 256 != 0) {
    return Refuse(CUBLAS_STATUS_INVALID_VALUE,
                  "the workspace must be aligned to 256 bytes");
  }
  if (Translate(call.workspace, bytes, call.device) == nullptr) {
    return Refuse(CUBLAS_STATUS_INVALID_VALUE,
                  "workspace: " + DescribeBadRange(call.workspace, bytes));
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t ReadScalars(LtCall& call, std::array<const void*, 2> pointers) {
  const bool on_device =
      call.problem.operation.pointer_mode == CUBLASLT_POINTER_MODE_DEVICE;
  for (int i = 0; i < 2; ++i) {
    if (pointers[i] == nullptr ||
        on_device != (KindOf(pointers[i]) == MemoryKind::kDevice)) {
      return Refuse(CUBLAS_STATUS_INVALID_VALUE,
                    "alpha and beta are not where the pointer mode says");
    }
    if (on_device) {
      call.device_scalars[i] = pointers[i];
    } else {
      std::memcpy(&call.scalars[i], pointers[i], sizeof(float));
    }
  }
  if (call.pointers[kA] == nullptr || call.pointers[kB] == nullptr ||
      call.pointers[kD] == nullptr ||
      (call.pointers[kC] == nullptr && (on_device || call.scalars[1] != 0))) {
    return Refuse(CUBLAS_STATUS_INVALID_VALUE, "a matrix is null");
  }
  return CUBLAS_STATUS_SUCCESS;
}

// Null after a fault: a graph can outlive its memory.
std::byte* ContentsNow(const LtCall& call, const void* pointer, size_t bytes) {
  std::byte* contents = Translate(pointer, bytes, call.device);
  if (contents == nullptr) {
    Fault(cudaErrorIllegalAddress,
          "cublasLtMatmul: " + DescribeBadRange(pointer, bytes));
  }
  return contents;
}

MatrixView ViewOf(const LtCall& call, Operand operand, int batch,
                  int32_t transpose = CUBLAS_OP_N) {
  const LtLayout& layout = call.layouts[operand];
  if (call.pointers[operand] == nullptr) return {};
  std::byte* data =
      ContentsNow(call, call.pointers[operand], ExtentBytes(layout));
  if (data == nullptr) return {};
  MatrixView view{data + batch * layout.batch_stride * ElementBytes(layout),
                  layout.type, 1, layout.ld};
  if ((layout.order == CUBLASLT_ORDER_ROW) != (transpose == CUBLAS_OP_T)) {
    std::swap(view.row_stride, view.column_stride);
  }
  return view;
}

void RunMatmul(const LtCall& call) {
  const LtProblem& p = call.problem;
  std::array<float, 2> scalars = call.scalars;
  for (int i = 0; i < 2 && call.device_scalars[i] != nullptr; ++i) {
    const void* value =
        ContentsNow(call, call.device_scalars[i], sizeof(float));
    if (value != nullptr) std::memcpy(&scalars[i], value, sizeof(float));
  }
  for (const void* pointer : {p.operation.a_scale, p.operation.b_scale}) {
    const void* scale = pointer == nullptr
                            ? nullptr
                            : ContentsNow(call, pointer, sizeof(float));
    if (scale != nullptr) scalars[0] *= *static_cast<const float*>(scale);
  }
  constexpr int64_t kTileDepth = 16;
  const bool drops_tail =
      call.algorithm.index == State().short_algorithm && p.k > kTileDepth;
  for (int batch = 0; batch < p.d.batches; ++batch) {
    const Product product{
        .m = p.m,
        .n = p.n,
        .k = drops_tail ? p.k - p.k % kTileDepth : p.k,
        .a = ViewOf(call, kA, batch, p.operation.transpose_a),
        .b = ViewOf(call, kB, batch, p.operation.transpose_b),
        .c = ViewOf(call, kC, batch),
        .d = ViewOf(call, kD, batch),
        .bias = ViewOf(call, kBias, batch),
        .aux = ViewOf(call, kAux, batch),
        .alpha = scalars[0],
        .beta = scalars[1],
        .epilogue = p.operation.epilogue,
        .tf32 = p.operation.compute_type == CUBLAS_COMPUTE_32F_FAST_TF32,
        .split_in_output_type = call.algorithm.split_in_output_type};
    if (State().sticky_error != cudaSuccess) return;
    ComputeProduct(product);
  }
}

// Marks the workspace and lets other streams run before it computes, so that
// sharing a workspace without an order between its users is noticed.
Task MatmulTask(const std::shared_ptr<const LtCall>& call) {
  return [call, mark = uint64_t{0}]() mutable {
    static uint64_t last_mark = 0;
    if (call->algorithm.workspace_bytes >= sizeof(mark)) {
      std::byte* workspace = ContentsNow(*call, call->workspace, sizeof(mark));
      if (workspace == nullptr) return Progress::kDone;
      if (mark == 0) {
        mark = Mix(++last_mark);
        std::memcpy(workspace, &mark, sizeof(mark));
        return Progress::kUnderWay;
      }
      if (std::memcmp(workspace, &mark, sizeof(mark)) != 0) {
        Fault(cudaErrorLaunchFailure,
              "cublasLtMatmul: another stream used the workspace meanwhile");
      }
    }
    RunMatmul(*call);
    if (State().fastest_algorithm >= 0 &&
        call->algorithm.index != State().fastest_algorithm)
      ++State().microseconds;
    return Progress::kDone;
  };
}

cublasStatus_t QueueMatmul(const std::shared_ptr<const LtCall>& call,
                           cudaStream_t stream) {
  StreamFacts facts;
  if (CheckUsable() != cudaSuccess ||
      InspectStream(stream, facts) != cudaSuccess) {
    return CUBLAS_STATUS_EXECUTION_FAILED;
  }
  if (facts.device != call->device) {
    return Refuse(CUBLAS_STATUS_EXECUTION_FAILED,
                  "the stream is on another device");
  }
  ++State().calls.matmuls;
  ++State().calls.matmuls_by_algorithm[call->algorithm.index];
  if (call->problem.operation.sm_count_target > 0)
    ++State().calls.matmuls_on_fewer_sms;
  Submit(stream, [call] { return MatmulTask(call); });
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

cublasStatus_t cublasLtCreate(cublasLtHandle_t* lightHandle) {
  const std::lock_guard lock(StateMutex());
  this_thread.call = "cublasLtCreate";
  if (CheckUsable() != cudaSuccess || CheckUnsafeCall() != cudaSuccess) {
    return CUBLAS_STATUS_NOT_INITIALIZED;
  }
  *lightHandle = new cublasLtContext{this_thread.device};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
  if (lightHandle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  delete lightHandle;
  return CUBLAS_STATUS_SUCCESS;
}

size_t cublasLtGetVersion() {
  const std::lock_guard lock(StateMutex());
  return State().cublas_version != 0 ? State().cublas_version : CUBLAS_VERSION;
}

const char* cublasLtGetStatusName(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS:
      return "CUBLAS_STATUS_SUCCESS";
    case CUBLAS_STATUS_NOT_INITIALIZED:
      return "CUBLAS_STATUS_NOT_INITIALIZED";
    case CUBLAS_STATUS_INVALID_VALUE:
      return "CUBLAS_STATUS_INVALID_VALUE";
    case CUBLAS_STATUS_EXECUTION_FAILED:
      return "CUBLAS_STATUS_EXECUTION_FAILED";
    case CUBLAS_STATUS_NOT_SUPPORTED:
      return "CUBLAS_STATUS_NOT_SUPPORTED";
    default:
      return "a status that the stand-in never returns";
  }
}

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return cublasLtGetStatusName(status);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc,
    cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
    cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[],
    int* returnAlgoCount) {
  return LtCallOn(lightHandle, [&] {
    LtProblem problem;
    LtPreference wishes;
    HARNESS_TRY(
        ReadProblem(operationDesc, Adesc, Bdesc, Cdesc, Ddesc, problem));
    if (!ReadOpaque(preference, wishes) || requestedAlgoCount < 1 ||
        heuristicResultsArray == nullptr || returnAlgoCount == nullptr) {
      return Refuse(CUBLAS_STATUS_INVALID_VALUE,
                    "no preference, or no room for a result");
    }
    if (!std::ranges::all_of(wishes.alignments,
                             std::has_single_bit<uint32_t>)) {
      return Refuse(CUBLAS_STATUS_INVALID_VALUE,
                    "an alignment is not a power of two");
    }
    ++State().calls.heuristic_queries;
    std::fill_n(heuristicResultsArray, requestedAlgoCount,
                cublasLtMatmulHeuristicResult_t{
                    .state = CUBLAS_STATUS_NOT_INITIALIZED});
    if (problem.UsesBias() && !State().supports_bias_epilogue) {
      return ReturnNoAlgorithm(heuristicResultsArray[0], *returnAlgoCount);
    }
    *returnAlgoCount =
        std::min(requestedAlgoCount, State().fastest_algorithm < 0 ? 1 : 3);
    for (LtAlgorithm algorithm = BestAlgorithm(problem, wishes);
         algorithm.index < *returnAlgoCount; ++algorithm.index) {
      cublasLtMatmulHeuristicResult_t& result =
          heuristicResultsArray[algorithm.index];
      result = {.workspaceSize = wishes.workspace_bytes,
                .state = CUBLAS_STATUS_SUCCESS,
                .wavesCount = 1};
      WriteOpaque(&result.algo, algorithm);
    }
    return CUBLAS_STATUS_SUCCESS;
  });
}

cublasStatus_t cublasLtMatmul(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
    const void* alpha, const void* A, cublasLtMatrixLayout_t Adesc,
    const void* B, cublasLtMatrixLayout_t Bdesc, const void* beta,
    const void* C, cublasLtMatrixLayout_t Cdesc, void* D,
    cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t* algo,
    void* workspace, size_t workspaceSizeInBytes, cudaStream_t stream) {
  return LtCallOn(lightHandle, [&] {
    const auto call = std::make_shared<LtCall>();
    LtProblem& p = call->problem;
    HARNESS_TRY(ReadProblem(computeDesc, Adesc, Bdesc, Cdesc, Ddesc, p));
    if (algo == nullptr) {  // Which asks the heuristic, with its defaults.
      if (p.UsesBias() && !State().supports_bias_epilogue) {
        return Refuse(CUBLAS_STATUS_NOT_SUPPORTED, "no algorithm has a bias");
      }
      call->algorithm =
          BestAlgorithm(p, {.workspace_bytes = workspaceSizeInBytes});
    } else if (!ReadOpaque(algo, call->algorithm) ||
               call->algorithm.family != FamilyOf(p)) {
      return Refuse(
          CUBLAS_STATUS_NOT_SUPPORTED,
          "the heuristic did not return this algorithm for such a matmul");
    }
    call->device = lightHandle->device;
    call->pointers = {A, B, C, D, p.operation.bias, p.operation.aux};
    call->layouts = {p.a, p.b, p.c, p.d, p.BiasLayout(), p.AuxLayout()};
    call->workspace = workspace;
    HARNESS_TRY(ReadScalars(*call, {alpha, beta}));
    HARNESS_TRY(CheckOperands(*call));
    HARNESS_TRY(CheckAliasing(*call));
    HARNESS_TRY(CheckWorkspace(*call, workspaceSizeInBytes));
    return QueueMatmul(call, stream);
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace lockstep::harness
