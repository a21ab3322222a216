// a[m, k] = u[m] · s[k] and b[k, n] = t[k] · v[n], where s is ±1 and t is a
// sparse copy of it. So each sum is u[m] · v[n] times the number of t's values,
// which falls if any stretch of K is dropped, and above all its tail.
#include "worker/cuda/known_matmuls.h"

#include "kernels/selftest/workbench.h"

namespace lockstep {
namespace {

using cuda::KnownVector;

KnownVector RowFactors(uint32_t seed) { return {.seed = (1 << 20) + seed}; }
// The sums then lie near 1, where no activation is flat.
KnownVector ColumnFactors(uint32_t seed) {
  return {.seed = (2 << 20) + seed, .scale = 0x1p-6F};
}
constexpr KnownVector kOnes{.scale = 0, .offset = 1};

KnownVector SparseSignsOf(const MatMul& op) {
  return {.only_signs = true,
          .sparse_length = op.transpose_a ? op.a.rows : op.a.cols};
}

absl::Status Queued(cudaError_t error) {
  return cuda::StatusOf(error, "Checking a matmul");
}

}  // namespace

absl::Status PlaceTensor(Tensor& tensor, const AllocateElements& allocate) {
  if (!tensor.present()) return absl::OkStatus();
  const int64_t skipped_bytes = cuda::AlignmentOf(tensor) % 256;
  ASSIGN_OR_RETURN(
      const Tensor memory,
      allocate(tensor.dtype, tensor.rows * tensor.stride + skipped_bytes));
  tensor.data = memory.data + skipped_bytes;
  return absl::OkStatus();
}

absl::StatusOr<Tensor> KnownMatMuls::Allocate(DType dtype, int64_t count) {
  ASSIGN_OR_RETURN(Memory memory, device_.Allocate(count * SizeOf(dtype)));
  const Tensor tensor = Tensor::Dense(memory.get(), dtype, 1, count);
  memory_.push_back(std::move(memory));
  RETURN_IF_ERROR(Queued(cudaMemsetAsync(tensor.data, 0xFF, tensor.bytes(),
                                         bench_.queue().stream)));
  return tensor;
}

absl::Status KnownMatMuls::Place(std::initializer_list<Tensor*> tensors) {
  for (Tensor* tensor : tensors)
    RETURN_IF_ERROR(
        PlaceTensor(*tensor, std::bind_front(&KnownMatMuls::Allocate, this)));
  return absl::OkStatus();
}

absl::Status KnownMatMuls::Write(const Tensor& out, KnownVector rows,
                                 KnownVector cols, bool transposed) {
  if (transposed) std::swap(rows, cols);
  return Queued(cuda::WriteOuterProduct(out, rows, cols, bench_.queue()));
}

absl::Status KnownMatMuls::WriteInputs(const MatMul& op, uint32_t seed) {
  RETURN_IF_ERROR(
      Write(op.a, RowFactors(seed), {.only_signs = true}, op.transpose_a));
  RETURN_IF_ERROR(
      Write(op.b, SparseSignsOf(op), ColumnFactors(seed), op.transpose_b));
  RETURN_IF_ERROR(Write(op.bias, kOnes, ColumnFactors(seed)));
  return Write(op.addend, RowFactors(seed), ColumnFactors(seed));
}

absl::Status KnownMatMuls::WritePriorOutputs(const MatMul& op, uint32_t seed) {
  using Epilogue = MatMul::Epilogue;
  if (op.accumulate)
    RETURN_IF_ERROR(Write(op.out, RowFactors(seed), ColumnFactors(seed)));
  if (op.epilogue == Epilogue::kGelu || op.epilogue == Epilogue::kGated)
    return absl::OkStatus();
  return Write(op.aux, {.seed = (3 << 20) + seed},
               {.seed = 4 << 20, .scale = 0.5F});
}

absl::Status KnownMatMuls::WriteSums(const MatMul& op, uint32_t seed) {
  const KnownVector signs = SparseSignsOf(op);
  float count = 0;
  for (int64_t k = 0; k < signs.sparse_length; ++k)
    count += signs.Has(k) ? 1 : 0;
  KnownVector rows = RowFactors(seed);
  rows.scale = count * op.scale * (op.a_scaling != nullptr ? kScale : 1);
  if (op.accumulate || op.addend.present()) rows.scale += 1;
  if (op.bias.present()) rows.offset = 1;
  return Write(op.out, rows, ColumnFactors(seed));
}

absl::Status KnownMatMuls::CompareOutputs(const MatMul& got,
                                          const MatMul& want) {
  if (difference_ == nullptr) {
    ASSIGN_OR_RETURN(difference_, Upload(cuda::Difference()));
  }
  // An epilogue rounds once less when it is fused, and a GPU's tanh is good to
  // 11 bits.
  const DType compute = IsFp8(got.a.dtype) ? DType::kBF16 : got.a.dtype;
  const double tolerance =
      got.has_epilogue() ? std::max(2 * Epsilon(compute), 2e-3) : 0;
  const auto seen = [](const MatMul& op) {
    return Tensor::Dense(op.fp8.scaling, DType::kF32, 1,
                         sizeof(Fp8Scaling) / sizeof(float));
  };
  std::vector<std::pair<Tensor, Tensor>> pairs = {
      {got.aux, want.aux},
      {got.fp8.out, want.fp8.out},
      {got.fp8.transposed, want.fp8.transposed},
      {seen(got), seen(want)}};
  if (got.epilogue != MatMul::Epilogue::kGatedGradient)
    pairs.emplace_back(got.out, want.out);
  for (const auto& [one, other] : pairs) {
    RETURN_IF_ERROR(Queued(cuda::FindDifference(
        one, other,
        static_cast<float>(IsFp8(one.dtype) ? Epsilon(one.dtype) : tolerance),
        difference_, bench_.queue())));
  }
  cuda::Difference found;
  bench_.stream().Copy(difference_, &found, sizeof(found));
  RETURN_IF_ERROR(bench_.stream().Synchronize());
  if (found.row < 0) return absl::OkStatus();
  return DataLoss("[{}, {}] is {:.6g}, but should be {:.6g}", found.row,
                  found.col, found.got, found.want);
}

}  // namespace lockstep
