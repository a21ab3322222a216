#include "kernels/cuda/matmul/engine.h"

#include <array>
#include <map>
#include <optional>

#include "kernels/cuda/health.h"
#include "kernels/cuda/library_version.h"
#include "kernels/cuda/matmul/cublas_plan.h"
#include "kernels/cuda/matmul/hopper_matmul.h"
#include "kernels/unfused.h"

namespace lockstep::cuda {
namespace {

// Its epilogues want vectors of the output's type that are aligned.
bool SuitsCublas(const MatMul& op) {
  const bool has_gelu =
      op.has_epilogue() && op.epilogue != MatMul::Epilogue::kBiasGradient;
  return !op.is_gated() &&
         (!op.bias.present() ||
          (op.bias.dtype == op.out.dtype && AlignmentOf(op.bias) >= 16)) &&
         (!has_gelu || (AlignmentOf(op.aux) >= 16 && op.aux.stride % 8 == 0));
}

class CandidateEngine final : public MatMulEngine {
 public:
  explicit CandidateEngine(BlasOwned<cublasLtHandle_t> handle)
      : handle_(std::move(handle)) {}

  void AllowTf32(bool allowed) override { tf32_ = allowed; }
  void AllowHopper(bool allowed) override { hopper_ = allowed; }
  void FuseByDefault(bool fuses) override { fuses_by_default_ = fuses; }
  void BeforeEachRun(Hook hook) override { hook_ = std::move(hook); }

  std::string KindOf(const MatMul& op, const Queue& queue) const override {
    std::string kind = fmt::format("{}{}", op.transpose_a ? 'T' : 'N',
                                   op.transpose_b ? 'T' : 'N');
    for (const Tensor& t :
         {op.a, op.b, op.out, op.bias, op.addend,
          op.is_gated() ? op.aux : Tensor(), op.fp8.out, op.fp8.transposed}) {
      if (t.present())
        kind += fmt::format(" {}[{}x{}/{}@{}]", NameOf(t.dtype), t.rows, t.cols,
                            t.stride, AlignmentOf(t));
    }
    return fmt::format("{}{}{}{} on {} SMs", kind,
                       EpilogueInWords(op.epilogue, op.activation),
                       op.fast_accumulation ? " summed fast" : "",
                       tf32_ ? " TF32" : "", TargetOf(queue));
  }

  absl::StatusOr<int> CountCandidates(const MatMul& op,
                                      const Queue& queue) override {
    ASSIGN_OR_RETURN(const Entry* entry, EntryFor(op, queue));
    return CountCandidates(op, *entry);
  }

  void Choose(const std::string& kind, int candidate) override {
    chosen_[kind] = candidate;
  }

  absl::Status Run(const MatMul& op, const Queue& queue) override {
    if (hook_) RETURN_IF_ERROR(hook_(op, queue));
    ASSIGN_OR_RETURN(const Entry* entry, EntryFor(op, queue));
    const int candidate =
        entry->chosen->value_or(op.has_epilogue() && fuses_by_default_ ? 1 : 0);
    return Run(op, *entry,
               candidate < CountCandidates(op, *entry) ? candidate : 0, queue);
  }

  absl::Status RunCandidate(const MatMul& op, int candidate,
                            const Queue& queue) override {
    ASSIGN_OR_RETURN(const Entry* entry, EntryFor(op, queue));
    return Run(op, *entry, candidate, queue);
  }

 private:
  using Key = std::array<int64_t, 47>;

  struct Entry {
    int algorithms() const { return plan ? plan->algorithms() : 0; }

    std::optional<CublasPlan> plan;
    const std::optional<int>* chosen = nullptr;  // In the engine's table.
  };

  int CountCandidates(const MatMul& op, const Entry& entry) const {
    if (op.is_gated()) return hopper_ && HopperSupports(op) ? 2 : 1;
    return entry.algorithms() +
           (op.has_epilogue() || op.bias.present() ? 1 : 0);
  }

  absl::Status Run(const MatMul& op, const Entry& entry, int candidate,
                   const Queue& queue) {
    if (op.has_epilogue() && candidate == 0) return RunApart(op, queue);
    if (op.is_gated())
      return StatusOf(RunHopper(op, queue), "The Hopper matmul");
    const int algorithm = op.has_epilogue() ? candidate - 1 : candidate;
    if (algorithm < entry.algorithms())
      return entry.plan->Run(op, algorithm, queue);
    if (op.bias.present()) return AddBiasApart(op, queue);
    return Error(absl::StatusCode::kInternal,
                 "cuBLASLt has no kernel for {} x {} by {} x {} in {}.",
                 op.a.rows, op.a.cols, op.b.rows, op.b.cols,
                 NameOf(op.a.dtype));
  }

  static int32_t TargetOf(const Queue& queue) {
    return queue.multiprocessors - queue.reserved_multiprocessors;
  }

  absl::Status RunApart(const MatMul& op, const Queue& queue) {
    absl::Status status;
    RunUnfused(op, [&]<typename Plain>(const Plain& plain) {
      if constexpr (std::is_same_v<Plain, MatMul>) {
        status.Update(Run(plain, queue));
      } else {
        status.Update(StatusOf(cuda::Run(plain, queue), "A matmul's epilogue"));
      }
    });
    return status;
  }

  // The product is added to rows of the bias.
  absl::Status AddBiasApart(const MatMul& op, const Queue& queue) {
    Tensor rows = op.bias;
    rows.rows = op.out.rows;
    rows.stride = 0;
    RETURN_IF_ERROR(StatusOf(cuda::Run(Convert{rows, op.out, op.addend}, queue),
                             "Adding a bias"));
    MatMul added = op;
    added.bias = added.addend = {};
    added.accumulate = true;
    return Run(added, queue);
  }

  absl::StatusOr<const Entry*> EntryFor(const MatMul& op, const Queue& queue) {
    Key key = {op.transpose_a,
               op.transpose_b,
               tf32_,
               TargetOf(queue),
               static_cast<int64_t>(op.epilogue),
               static_cast<int64_t>(op.activation),
               op.fast_accumulation};
    size_t next = 7;
    for (const Tensor& t : {op.a, op.b, op.bias, op.out, op.addend, op.aux,
                            op.fp8.out, op.fp8.transposed}) {
      for (const int64_t fact : {static_cast<int64_t>(t.dtype), t.rows, t.cols,
                                 t.stride, int64_t{AlignmentOf(t)}}) {
        key.at(next++) = fact;
      }
    }
    auto found = entries_.find(key);
    if (found == entries_.end()) {
      Entry entry{.chosen = &chosen_[KindOf(op, queue)]};
      if (SuitsCublas(op)) {
        ASSIGN_OR_RETURN(entry.plan,
                         CublasPlan::Create(handle_.get(), op, queue, tf32_));
      }
      found = entries_.emplace(key, std::move(entry)).first;
    }
    return &found->second;
  }

  BlasOwned<cublasLtHandle_t> handle_;
  bool tf32_ = false;
  bool hopper_ = false;
  bool fuses_by_default_ = true;
  Hook hook_;
  std::map<Key, Entry> entries_;
  std::map<std::string, std::optional<int>> chosen_;  // By KindOf.
};

}  // namespace

std::string EpilogueInWords(MatMul::Epilogue epilogue, Activation activation) {
  constexpr std::array kEpilogues = {"",
                                     " with GELU",
                                     " with GELU's gradient",
                                     " with the bias's gradient",
                                     " with {}",
                                     " with {}'s gradient",
                                     " with {} and its gradient"};
  const char* name = activation == Activation::kGeGlu ? "GeGLU" : "SwiGLU";
  if (activation == Activation::kClampedSwiGlu) name = "clamped SwiGLU";
  return fmt::format(fmt::runtime(kEpilogues.at(static_cast<size_t>(epilogue))),
                     name);
}

absl::StatusOr<std::unique_ptr<MatMulEngine>> MatMulEngine::Create() {
  ASSIGN_OR_RETURN(auto handle, OpenCublas());
  return std::make_unique<CandidateEngine>(std::move(handle));
}

std::string MatMulEngine::CublasVersion() {
  return SpellLibraryVersion(cublasLtGetVersion());
}

}  // namespace lockstep::cuda
