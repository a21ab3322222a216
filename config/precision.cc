#include "config/precision.h"

#include "base/fp8.h"
#include "model/description.h"
#include "output/output_record.h"

namespace lockstep {
namespace {

absl::Status CheckCompactState(const v1::JobSpec& spec) {
  if (spec.optimizer().state() != v1::OptimizerSpec::STATE_COMPACT)
    return absl::OkStatus();
  if (!ComputesInBf16(spec.training().precision()))
    return InvalidArgument(
        "optimizer.state is compact, which is BF16. Set training.precision to "
        "bf16, or remove it.");
  if (spec.tuning().reduce_dtype() != v1::TuningSpec::REDUCE_DTYPE_BF16)
    return InvalidArgument(
        "tuning.reduce_dtype is fp32, but compact state has BF16 gradients. "
        "Remove it.");
  return absl::OkStatus();
}

absl::Status CheckFp8Sizes(const v1::ResolvedJob& job) {
  const ModelDescription model(job.shape());
  // Columns first, since a fused matrix's rows are no number of the config.
  for (const auto side : {&Parameter::cols, &Parameter::rows}) {
    for (const LinearLayer* layer : model.Fp8Layers()) {
      const int64_t size = layer->weight->*side;
      if (size % kFp8Multiple == 0) continue;
      return InvalidArgument(
          "training.precision is fp8, which needs the sides of the model's "
          "matrices to be multiples of {}, but one is {}. Use bf16.",
          kFp8Multiple, size);
    }
  }
  const int length = job.spec().data().sequence_length();
  if (length % kFp8Multiple == 0) return absl::OkStatus();
  return InvalidArgument(
      "data.sequence_length is {}, but under fp8 it must be a multiple of {}, "
      "such as {}.",
      length, kFp8Multiple,
      std::max(kFp8Multiple, length - length % kFp8Multiple));
}

v1::TuningSpec::ResidualDtype DefaultResidualOf(const v1::JobSpec& spec) {
  // A damaged record is reported by whoever claims the folder.
  std::optional<internal::OutputRecord> record =
      ReadOutputRecord(spec.output_dir()).value_or(std::nullopt);
  if (!record && spec.has_branch_from())
    record = ReadOutputRecord(spec.branch_from().output_dir())
                 .value_or(std::nullopt);
  if (!record || !ComputesInBf16(spec.training().precision()))
    return v1::TuningSpec::RESIDUAL_DTYPE_AUTO;
  return record->bf16_residual() ? v1::TuningSpec::RESIDUAL_DTYPE_BF16
                                 : v1::TuningSpec::RESIDUAL_DTYPE_FP32;
}

}  // namespace

absl::Status ResolvePrecision(v1::ResolvedJob& job) {
  v1::JobSpec& spec = *job.mutable_spec();
  v1::TuningSpec& tuning = *spec.mutable_tuning();
  const v1::TrainingSpec::Precision precision = spec.training().precision();
  RETURN_IF_ERROR(CheckCompactState(spec));
  if (precision == v1::TrainingSpec::PRECISION_FP8)
    RETURN_IF_ERROR(CheckFp8Sizes(job));
  if (tuning.residual_dtype() == v1::TuningSpec::RESIDUAL_DTYPE_BF16 &&
      !ComputesInBf16(precision))
    return InvalidArgument(
        "tuning.residual_dtype is bf16, which needs a training.precision of "
        "bf16 or fp8. Remove it.");
  if (tuning.residual_dtype() == v1::TuningSpec::RESIDUAL_DTYPE_UNSPECIFIED)
    tuning.set_residual_dtype(DefaultResidualOf(spec));
  return absl::OkStatus();
}

}  // namespace lockstep
