// cuBLASLt is column-major, and a row-major matrix is its transpose there. So
// out = a·b is asked for as outᵀ = bᵀ·aᵀ: its A is our b, and its B our a.
#include "kernels/cuda/matmul.h"

#include <cublasLt.h>

#include <array>
#include <map>
#include <span>
#include <vector>

#include "kernels/cuda/health.h"

namespace lockstep::cuda {
namespace {

absl::Status Blas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return Error(absl::StatusCode::kInternal, "cuBLASLt failed: {}.",
               cublasLtGetStatusString(status));
}

template <typename Handle>
using BlasOwned =
    std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <typename Handle, typename... Params, typename... Args>
absl::StatusOr<BlasOwned<Handle>> CreateOwned(
    cublasStatus_t (*create)(Handle*, Params...),
    cublasStatus_t (*destroy)(Handle), Args... args) {
  Handle handle = nullptr;
  RETURN_IF_ERROR(Blas(create(&handle, args...)));
  return BlasOwned<Handle>(handle, destroy);
}

template <typename T>
absl::Status Set(cublasLtMatmulDesc_t product,
                 cublasLtMatmulDescAttributes_t attribute, T value) {
  return Blas(
      cublasLtMatmulDescSetAttribute(product, attribute, &value, sizeof(T)));
}

template <typename T>
absl::Status Set(cublasLtMatmulPreference_t preference,
                 cublasLtMatmulPreferenceAttributes_t attribute, T value) {
  return Blas(cublasLtMatmulPreferenceSetAttribute(preference, attribute,
                                                   &value, sizeof(T)));
}

absl::StatusOr<BlasOwned<cublasLtMatrixLayout_t>> LayoutOf(const Tensor& t) {
  const cudaDataType type = t.dtype == DType::kBF16  ? CUDA_R_16BF
                            : t.dtype == DType::kF16 ? CUDA_R_16F
                                                     : CUDA_R_32F;
  return CreateOwned(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy,
                     type, t.cols, t.rows, t.stride);
}

absl::StatusOr<BlasOwned<cublasLtMatmulPreference_t>> PreferenceFor(
    const MatMul& op) {
  ASSIGN_OR_RETURN(auto preference,
                   CreateOwned(cublasLtMatmulPreferenceCreate,
                               cublasLtMatmulPreferenceDestroy));
  RETURN_IF_ERROR(Set(preference.get(),
                      CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                      uint64_t{kScratchBytes}));
  // Otherwise a split product may be summed in the output's 16 bits.
  RETURN_IF_ERROR(Set(preference.get(),
                      CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                      uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}));
  for (const auto& [attribute, tensor] :
       {std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, op.b},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, op.a},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, op.out},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, op.out}}) {
    RETURN_IF_ERROR(Set(preference.get(), attribute, AlignmentOf(tensor)));
  }
  return preference;
}

struct MatMulPlan {
  BlasOwned<cublasLtMatmulDesc_t> product;
  BlasOwned<cublasLtMatrixLayout_t> a, b, out;
  // Empty if cuBLASLt has no kernel for it.
  std::vector<cublasLtMatmulAlgo_t> offers;
  const size_t* chosen = nullptr;  // In the engine's table.
};

class CublasEngine final : public MatMulEngine {
 public:
  explicit CublasEngine(BlasOwned<cublasLtHandle_t> handle)
      : handle_(std::move(handle)) {}

  void AllowTf32(bool allowed) override { tf32_ = allowed; }

  std::string KindOf(const MatMul& op, const Queue& queue) const override {
    std::string kind = fmt::format("{}{}", op.transpose_a ? 'T' : 'N',
                                   op.transpose_b ? 'T' : 'N');
    for (const Tensor& t : {op.a, op.b, op.out, op.bias}) {
      if (t.present())
        kind += fmt::format(" {}[{}x{}/{}@{}]", NameOf(t.dtype), t.rows, t.cols,
                            t.stride, AlignmentOf(t));
    }
    return fmt::format("{}{} on {} SMs", kind, tf32_ ? " TF32" : "",
                       TargetOf(queue));
  }

  absl::StatusOr<int> CountOffers(const MatMul& op,
                                  const Queue& queue) override {
    ASSIGN_OR_RETURN(const MatMulPlan* plan, PlanFor(op, queue));
    return static_cast<int>(plan->offers.size());
  }

  void ChooseOffer(const std::string& kind, int offer) override {
    chosen_offers_[kind] = offer;
  }

  absl::Status Run(const MatMul& op, const Queue& queue) override {
    if (!op.bias.present()) return Multiply(op, queue);
    // The epilogue wants an aligned bias of the output's type.
    if (op.bias.dtype == op.out.dtype && AlignmentOf(op.bias) >= 16) {
      ASSIGN_OR_RETURN(const MatMulPlan* plan, PlanFor(op, queue));
      if (!plan->offers.empty()) return Multiply(op, queue);
    }
    // Adding the product to rows of the bias still rounds only once.
    Tensor rows = op.bias;
    rows.rows = op.out.rows;
    rows.stride = 0;
    RETURN_IF_ERROR(
        StatusOf(cuda::Run(Convert{rows, op.out}, queue), "Adding a bias"));
    MatMul added = op;
    added.bias = {};
    added.accumulate = true;
    return Multiply(added, queue);
  }

 private:
  using Key = std::array<int64_t, 24>;

  static int32_t TargetOf(const Queue& queue) {
    return queue.multiprocessors - queue.reserved_multiprocessors;
  }

  absl::Status Multiply(const MatMul& op, const Queue& queue) {
    ASSIGN_OR_RETURN(const MatMulPlan* plan, PlanFor(op, queue));
    if (plan->offers.empty()) {
      return Error(absl::StatusCode::kInternal,
                   "cuBLASLt has no kernel for {} x {} by {} x {} in {}.",
                   op.a.rows, op.a.cols, op.b.rows, op.b.cols,
                   NameOf(op.a.dtype));
    }
    if (op.bias.present()) {
      RETURN_IF_ERROR(Set(plan->product.get(),
                          CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias.data));
    }
    const size_t offer =
        *plan->chosen < plan->offers.size() ? *plan->chosen : 0;
    const float alpha = op.scale;
    const float beta = op.accumulate ? 1 : 0;
    return Blas(cublasLtMatmul(
        handle_.get(), plan->product.get(), &alpha, op.b.data, plan->b.get(),
        op.a.data, plan->a.get(), &beta, op.out.data, plan->out.get(),
        op.out.data, plan->out.get(), &plan->offers[offer], queue.scratch,
        kScratchBytes, queue.stream));
  }

  absl::StatusOr<const MatMulPlan*> PlanFor(const MatMul& op,
                                            const Queue& queue) {
    Key key = {op.transpose_a, op.transpose_b, tf32_, TargetOf(queue)};
    size_t next = 4;
    for (const Tensor& t : {op.a, op.b, op.bias, op.out}) {
      for (const int64_t fact : {static_cast<int64_t>(t.dtype), t.rows, t.cols,
                                 t.stride, int64_t{AlignmentOf(t)}}) {
        key.at(next++) = fact;
      }
    }
    auto found = plans_.find(key);
    if (found == plans_.end()) {
      ASSIGN_OR_RETURN(MatMulPlan plan, Describe(op, queue));
      RETURN_IF_ERROR(AskForOffers(op, plan));
      plan.chosen = &chosen_offers_[KindOf(op, queue)];
      found = plans_.emplace(key, std::move(plan)).first;
    }
    return &found->second;
  }

  absl::StatusOr<MatMulPlan> Describe(const MatMul& op,
                                      const Queue& queue) const {
    const bool tf32 = tf32_ && op.a.dtype == DType::kF32;
    ASSIGN_OR_RETURN(
        auto product,
        CreateOwned(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy,
                    tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                    CUDA_R_32F));
    const auto operation = [](bool transposed) -> int32_t {
      return transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    };
    RETURN_IF_ERROR(Set(product.get(), CUBLASLT_MATMUL_DESC_TRANSA,
                        operation(op.transpose_b)));
    RETURN_IF_ERROR(Set(product.get(), CUBLASLT_MATMUL_DESC_TRANSB,
                        operation(op.transpose_a)));
    // A kernel that planned on every multiprocessor would run a second wave for
    // the blocks that a collective displaced.
    if (queue.reserved_multiprocessors > 0)
      RETURN_IF_ERROR(Set(product.get(), CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET,
                          TargetOf(queue)));
    if (op.bias.present()) {
      RETURN_IF_ERROR(Set(product.get(), CUBLASLT_MATMUL_DESC_EPILOGUE,
                          uint32_t{CUBLASLT_EPILOGUE_BIAS}));
      // The heuristic judges the bias's alignment by this pointer.
      RETURN_IF_ERROR(
          Set(product.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias.data));
    }
    ASSIGN_OR_RETURN(auto a, LayoutOf(op.a));
    ASSIGN_OR_RETURN(auto b, LayoutOf(op.b));
    ASSIGN_OR_RETURN(auto out, LayoutOf(op.out));
    return MatMulPlan{std::move(product), std::move(a), std::move(b),
                      std::move(out)};
  }

  absl::Status AskForOffers(const MatMul& op, MatMulPlan& plan) const {
    ASSIGN_OR_RETURN(const auto preference, PreferenceFor(op));
    std::array<cublasLtMatmulHeuristicResult_t, 4> offers{};
    int count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_.get(), plan.product.get(), plan.b.get(), plan.a.get(),
        plan.out.get(), plan.out.get(), preference.get(), offers.size(),
        offers.data(), &count);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return absl::OkStatus();
    RETURN_IF_ERROR(Blas(status));
    for (const auto& offer : std::span(offers).first(count)) {
      if (offer.state == CUBLAS_STATUS_SUCCESS)
        plan.offers.push_back(offer.algo);
    }
    return absl::OkStatus();
  }

  BlasOwned<cublasLtHandle_t> handle_;
  bool tf32_ = false;
  std::map<Key, MatMulPlan> plans_;
  std::map<std::string, size_t> chosen_offers_;  // By KindOf.
};

}  // namespace

absl::StatusOr<std::unique_ptr<MatMulEngine>> MatMulEngine::Create() {
  ASSIGN_OR_RETURN(auto handle, CreateOwned(cublasLtCreate, cublasLtDestroy));
  return std::make_unique<CublasEngine>(std::move(handle));
}

}  // namespace lockstep::cuda
