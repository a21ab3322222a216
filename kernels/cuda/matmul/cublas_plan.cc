// cuBLASLt is column-major, and a row-major matrix is its transpose there. So
// out = a·b is asked for as outᵀ = bᵀ·aᵀ: its A is our b, and its B our a.
#include "kernels/cuda/matmul/cublas_plan.h"

#include <array>
#include <span>

#include "kernels/cuda/health.h"
#include "kernels/cuda/matmul/engine.h"

namespace lockstep::cuda {
namespace {

using Epilogue = MatMul::Epilogue;

absl::Status Blas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return Error(absl::StatusCode::kInternal, "cuBLASLt failed: {}.",
               cublasLtGetStatusString(status));
}

template <typename Handle, typename... Params, typename... Args>
absl::StatusOr<BlasOwned<Handle>> CreateOwned(
    cublasStatus_t (*create)(Handle*, Params...),
    cublasStatus_t (*destroy)(Handle), Args... args) {
  Handle handle = nullptr;
  RETURN_IF_ERROR(Blas(create(&handle, args...)));
  return BlasOwned<Handle>(handle, destroy);
}

template <typename T>
absl::Status Set(cublasLtMatmulDesc_t matmul,
                 cublasLtMatmulDescAttributes_t attribute, T value) {
  return Blas(
      cublasLtMatmulDescSetAttribute(matmul, attribute, &value, sizeof(T)));
}

template <typename T>
absl::Status Set(cublasLtMatmulPreference_t preference,
                 cublasLtMatmulPreferenceAttributes_t attribute, T value) {
  return Blas(cublasLtMatmulPreferenceSetAttribute(preference, attribute,
                                                   &value, sizeof(T)));
}

cudaDataType CublasTypeOf(DType dtype) {
  if (IsFp8(dtype))
    return dtype == DType::kE4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  if (dtype == DType::kBF16) return CUDA_R_16BF;
  return dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_32F;
}

// Its A, B, C and D.
std::array<Tensor, 4> MatricesOf(const MatMul& op) {
  return {op.b, op.a, op.addend.present() ? op.addend : op.out, op.out};
}

uint32_t CublasEpilogueOf(const MatMul& op) {
  if (op.epilogue == Epilogue::kGelu)
    return op.bias.present() ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS
                             : CUBLASLT_EPILOGUE_GELU_AUX;
  if (op.epilogue == Epilogue::kGeluGradient) return CUBLASLT_EPILOGUE_DGELU;
  if (op.epilogue == Epilogue::kBiasGradient) return CUBLASLT_EPILOGUE_BGRADB;
  return op.bias.present() ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

// cuBLASLt overwrites a bias's gradient, so it goes to the end of the scratch
// memory first, and is added from there.
int64_t WorkspaceBytesOf(const MatMul& op) {
  return kScratchBytes - (op.epilogue == Epilogue::kBiasGradient
                              ? RoundUp(op.aux.bytes(), 256)
                              : 0);
}

Tensor FreshBiasGradient(const MatMul& op, const Queue& queue) {
  return Tensor::Dense(queue.scratch + WorkspaceBytesOf(op), op.out.dtype, 1,
                       op.aux.cols);
}

absl::StatusOr<BlasOwned<cublasLtMatmulPreference_t>> PreferenceFor(
    const MatMul& op) {
  ASSIGN_OR_RETURN(auto preference,
                   CreateOwned(cublasLtMatmulPreferenceCreate,
                               cublasLtMatmulPreferenceDestroy));
  RETURN_IF_ERROR(Set(preference.get(),
                      CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                      static_cast<uint64_t>(WorkspaceBytesOf(op))));
  // Otherwise a split matmul may be summed in the output's 16 bits.
  RETURN_IF_ERROR(Set(preference.get(),
                      CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                      uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}));
  const auto [a, b, c, d] = MatricesOf(op);
  for (const auto& [attribute, tensor] :
       {std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d}}) {
    RETURN_IF_ERROR(Set(preference.get(), attribute, AlignmentOf(tensor)));
  }
  return preference;
}

}  // namespace

absl::StatusOr<BlasOwned<cublasLtHandle_t>> OpenCublas() {
  return CreateOwned(cublasLtCreate, cublasLtDestroy);
}

absl::StatusOr<CublasPlan> CublasPlan::Create(cublasLtHandle_t handle,
                                              const MatMul& op,
                                              const Queue& queue, bool tf32) {
  ASSIGN_OR_RETURN(auto matmul, CreateOwned(cublasLtMatmulDescCreate,
                                            cublasLtMatmulDescDestroy,
                                            tf32 && op.a.dtype == DType::kF32
                                                ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                : CUBLAS_COMPUTE_32F,
                                            CUDA_R_32F));
  const auto operation = [](bool transposed) -> int32_t {
    return transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  };
  RETURN_IF_ERROR(Set(matmul.get(), CUBLASLT_MATMUL_DESC_TRANSA,
                      operation(op.transpose_b)));
  RETURN_IF_ERROR(Set(matmul.get(), CUBLASLT_MATMUL_DESC_TRANSB,
                      operation(op.transpose_a)));
  RETURN_IF_ERROR(
      Set(matmul.get(), CUBLASLT_MATMUL_DESC_EPILOGUE, CublasEpilogueOf(op)));
  if (op.fast_accumulation)
    RETURN_IF_ERROR(
        Set(matmul.get(), CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1}));
  // A kernel that planned on every multiprocessor would run a second wave for
  // the blocks that a collective displaced.
  if (queue.reserved_multiprocessors > 0)
    RETURN_IF_ERROR(
        Set(matmul.get(), CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET,
            int32_t{queue.multiprocessors - queue.reserved_multiprocessors}));
  std::vector<Layout> layouts;
  for (const Tensor& t : MatricesOf(op)) {
    ASSIGN_OR_RETURN(
        Layout layout,
        CreateOwned(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy,
                    CublasTypeOf(t.dtype), t.cols, t.rows, t.stride));
    layouts.push_back(std::move(layout));
  }
  CublasPlan plan(handle, std::move(matmul), std::move(layouts));
  // The heuristic judges their alignment.
  RETURN_IF_ERROR(plan.SetAddresses(op, queue));
  RETURN_IF_ERROR(plan.AskForAlgorithms(op));
  return plan;
}

absl::Status CublasPlan::Run(const MatMul& op, int algorithm,
                             const Queue& queue) const {
  RETURN_IF_ERROR(SetAddresses(op, queue));
  const float alpha = op.scale;
  const float beta = op.accumulate || op.addend.present() ? 1 : 0;
  const auto [a, b, c, d] = MatricesOf(op);
  RETURN_IF_ERROR(Blas(cublasLtMatmul(
      handle_, matmul_.get(), &alpha, a.data, layouts_[0].get(), b.data,
      layouts_[1].get(), &beta, c.data, layouts_[2].get(), d.data,
      layouts_[3].get(), &algorithms_[algorithm], queue.scratch,
      WorkspaceBytesOf(op), queue.stream)));
  if (op.epilogue != Epilogue::kBiasGradient) return absl::OkStatus();
  return StatusOf(
      cuda::Run(AddRows{FreshBiasGradient(op, queue), op.aux}, queue),
      "Adding a bias's gradient");
}

absl::Status CublasPlan::SetAddresses(const MatMul& op,
                                      const Queue& queue) const {
  cublasLtMatmulDesc_t matmul = matmul_.get();
  if (op.bias.present())
    RETURN_IF_ERROR(
        Set(matmul, CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias.data));
  if (op.epilogue == Epilogue::kBiasGradient) {
    RETURN_IF_ERROR(Set(matmul, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                        FreshBiasGradient(op, queue).data));
  } else if (op.aux.present()) {
    RETURN_IF_ERROR(
        Set(matmul, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, op.aux.data));
    RETURN_IF_ERROR(
        Set(matmul, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, op.aux.stride));
  }
  if (op.a_scaling == nullptr) return absl::OkStatus();
  RETURN_IF_ERROR(
      Set(matmul, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &op.b_scaling->scale));
  return Set(matmul, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
             &op.a_scaling->scale);
}

absl::Status CublasPlan::AskForAlgorithms(const MatMul& op) {
  ASSIGN_OR_RETURN(const auto preference, PreferenceFor(op));
  std::array<cublasLtMatmulHeuristicResult_t, 4> results{};
  int count = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle_, matmul_.get(), layouts_[0].get(), layouts_[1].get(),
      layouts_[2].get(), layouts_[3].get(), preference.get(), results.size(),
      results.data(), &count);
  // An epilogue is optional, whatever the reason for refusing it.
  if (status == CUBLAS_STATUS_NOT_SUPPORTED ||
      (status == CUBLAS_STATUS_INVALID_VALUE && op.epilogue != Epilogue::kNone))
    return absl::OkStatus();
  RETURN_IF_ERROR(Blas(status));
  for (const auto& result : std::span(results).first(count)) {
    if (result.state == CUBLAS_STATUS_SUCCESS)
      algorithms_.push_back(result.algo);
  }
  return absl::OkStatus();
}

}  // namespace lockstep::cuda
