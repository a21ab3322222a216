#include "fit/remedy.h"

#include <algorithm>
#include <optional>

#include "config/adaptation.h"
#include "config/precision.h"
#include "config/spec_fields.h"
#include "fit/fit.h"
#include "plan/workload.h"
#include "proto/job_models.h"

namespace lockstep {
namespace {

struct Change {
  v1::JobSpec spec;
  std::string new_keys;  // As options. The keys that the job had are compared.
};

// Options that make `given` into the first of `changes` that fits.
std::optional<std::string> FirstThatFits(const v1::ResolvedJob& job,
                                         const v1::JobSpec& given,
                                         std::vector<Change> changes,
                                         const Hardware& hardware) {
  const std::map<std::string, std::string> before = Flatten(given, "");
  for (auto& [spec, options] : changes) {
    if (!ChooseRoomyLayout(ModelDescription(SameModelsWith(job, spec)), spec,
                           hardware))
      continue;
    const Workload work = WorkloadOf(spec);
    if (work.workers > given.resources().workers() &&
        work.data_ranks() > spec.training().global_batch_size())
      continue;
    for (const auto& [key, value] : Flatten(spec, "")) {
      const auto old = before.find(key);
      if (old != before.end() && old->second != value)
        options += fmt::format(" --set {}={}", key, value);
    }
    if (given.tuning().has_shard_group() && !spec.tuning().has_shard_group())
      options += " --set tuning.shard_group=null";
    if (given.tuning().has_context_parallel() && !work.splits_sequences())
      options += " --set tuning.context_parallel=null";
    return options;
  }
  return std::nullopt;
}

// Every worker needs a sequence of the batch, or it would only hold a shard.
Change WithWorkers(const v1::JobSpec& open, int workers) {
  Change change{open};
  change.spec.mutable_resources()->set_workers(workers);
  change.spec.mutable_training()->set_global_batch_size(
      std::max(workers, open.training().global_batch_size()));
  return change;
}

// Those that the batch keeps busy as it is, if need be by sharing its
// sequences.
std::vector<Change> OtherWorkerCounts(const v1::JobSpec& open,
                                      const Hardware& hardware) {
  const int now = open.resources().workers();
  const int most = std::min(kMaxWorkers, open.training().global_batch_size());
  std::vector<Change> changes;
  for (int workers = 2; workers < 2 * most && !hardware.shared; workers *= 2) {
    if (std::min(workers, most) > now)
      changes.push_back(WithWorkers(open, std::min(workers, most)));
  }
  for (int workers = 2 * most; workers <= kMaxWorkers && !hardware.shared;
       workers *= 2) {
    if (workers > now)
      changes.emplace_back(Change{open})
          .spec.mutable_resources()
          ->set_workers(workers);
  }
  for (int workers = std::min(now / 2, most); workers > 0 && hardware.shared;
       workers /= 2)
    changes.push_back(WithWorkers(open, workers));
  return changes;
}

std::vector<Change> LargerBatches(const v1::JobSpec& open,
                                  const Hardware& hardware) {
  std::vector<Change> changes;
  for (int workers = 2; workers <= kMaxWorkers && !hardware.shared;
       workers *= 2) {
    if (workers > std::max(open.resources().workers(),
                           open.training().global_batch_size()))
      changes.push_back(WithWorkers(open, workers));
  }
  return changes;
}

// From the nearest to the job as it is.
std::vector<Change> OtherTraining(const v1::JobSpec& open) {
  std::vector<Change> changes;
  const v1::ModelSpec& model = open.model();
  if (!model.has_lora() && ComputesInBf16(open.training().precision())) {
    v1::JobSpec& compact = changes.emplace_back(Change{open}).spec;
    compact.mutable_optimizer()->set_state(v1::OptimizerSpec::STATE_COMPACT);
    compact.mutable_tuning()->set_reduce_dtype(
        v1::TuningSpec::REDUCE_DTYPE_BF16);
  }
  Change adapted{open};
  if (const auto& distill = open.training().distill();
      distill.has_teacher() &&
      distill.teacher().quantize() != v1::ModelSpec::QUANTIZE_NF4) {
    adapted.spec.mutable_training()
        ->mutable_distill()
        ->mutable_teacher()
        ->set_quantize(v1::ModelSpec::QUANTIZE_NF4);
    if (distill.teacher().quantize() == v1::ModelSpec::QUANTIZE_UNSPECIFIED)
      adapted.new_keys = " --set training.distill.teacher.quantize=nf4";
    changes.push_back(adapted);
  }
  if (!model.has_lora()) {
    *adapted.spec.mutable_model()->mutable_lora() = DefaultLora();
    adapted.new_keys +=
        fmt::format(" --set model.lora.rank={}", DefaultLora().rank());
    changes.push_back(adapted);
  }
  if (model.quantize() != v1::ModelSpec::QUANTIZE_NF4) {
    adapted.spec.mutable_model()->set_quantize(v1::ModelSpec::QUANTIZE_NF4);
    if (model.quantize() == v1::ModelSpec::QUANTIZE_UNSPECIFIED)
      adapted.new_keys += " --set model.quantize=nf4";
    changes.push_back(adapted);
  }
  for (int length = open.data().sequence_length() / 2; length >= 128;
       length /= 2)
    changes.emplace_back(Change{open})
        .spec.mutable_data()
        ->set_sequence_length(length);
  return changes;
}

}  // namespace

std::string Remedy(const v1::ResolvedJob& job, const v1::JobSpec& given,
                   const Hardware& hardware) {
  v1::JobSpec open = given;
  open.mutable_training()->clear_micro_batch_size();
  open.mutable_tuning()->clear_sharding();
  open.mutable_tuning()->clear_shard_group();
  open.mutable_tuning()->clear_recompute();
  open.mutable_tuning()->clear_context_parallel();
  open.mutable_tuning()->clear_offload();
  open.mutable_tuning()->clear_tile_tokens();
  if (const auto tuned = FirstThatFits(job, given, {{open}}, hardware))
    return "It fits with" + *tuned;
  auto resized =
      FirstThatFits(job, given, OtherWorkerCounts(open, hardware), hardware);
  if (!resized) {
    resized =
        FirstThatFits(job, given, LargerBatches(open, hardware), hardware);
    if (resized) *resized += " (a larger batch, so that no worker is idle)";
  }
  const auto altered = FirstThatFits(job, given, OtherTraining(open), hardware);
  constexpr const char* kWarning = "(which changes what is learned)";
  if (resized && altered)
    return fmt::format("It fits with{} or, on the same workers {}, with{}",
                       *resized, kWarning, *altered);
  if (resized) return "It fits with" + *resized;
  if (altered) return fmt::format("It fits with{} {}", *altered, kWarning);
  return "Use a smaller model, or workers with more memory.";
}

}  // namespace lockstep
