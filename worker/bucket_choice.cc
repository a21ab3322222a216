#include "worker/bucket_choice.h"

#include "absl/strings/numbers.h"
#include "config/spec_fields.h"
#include "worker/engine/stores/bucket_shard.h"

namespace lockstep {
namespace {

bool MayHaveStoredBuckets(const v1::JobSpec& spec) {
  const v1::TuningSpec& tuning = spec.tuning();
  if (spec.resources().workers() == 1 || tuning.has_bucket_mib()) return false;
  return tuning.has_measure_buckets() ? tuning.measure_buckets()
                                      : BitsIgnoreBuckets(WorkloadOf(spec));
}

// What a pick holds for. Output folders store it.
std::string DescribeLayout(const v1::JobSpec& spec) {
  const v1::TuningSpec& tuning = spec.tuning();
  return fmt::format(
      "workers={} device={} micro_batch_size={} sharding={} recompute={} "
      "overlap={} reduce_dtype={} algorithm={}",
      spec.resources().workers(), WorkloadOf(spec).on_gpu ? "cuda" : "cpu",
      spec.training().micro_batch_size(), SpellEnum(tuning.sharding()),
      SpellEnum(tuning.recompute()), tuning.overlap(),
      SpellEnum(tuning.reduce_dtype()), SpellEnum(tuning.algorithm()));
}

}  // namespace

absl::Status ApplyStoredBuckets(v1::ResolvedJob& job, Rendezvous& rendezvous,
                                const OutputFolder* folder) {
  if (!MayHaveStoredBuckets(job.spec())) return absl::OkStatus();
  const std::string layout = DescribeLayout(job.spec());
  double mib = 0;
  if (folder != nullptr) {
    ASSIGN_OR_RETURN(mib, folder->ReadBucketChoice(layout));
    RETURN_IF_ERROR(rendezvous.Put("bucket_mib", fmt::format("{}", mib)));
  } else {
    ASSIGN_OR_RETURN(const std::string kept, rendezvous.Get("bucket_mib"));
    if (!absl::SimpleAtod(kept, &mib))
      return absl::InternalError(
          "Rank 0 sent a bucket size that is no number.");
  }
  if (mib > 0) job.mutable_spec()->mutable_tuning()->set_bucket_mib(mib);
  return absl::OkStatus();
}

}  // namespace lockstep
