#include "config/defaults.h"

#include <algorithm>
#include <optional>

#include "absl/strings/numbers.h"
#include "base/buckets.h"
#include "base/file.h"
#include "base/units.h"
#include "config/distillation.h"
#include "config/policy.h"
#include "config/precision.h"
#include "config/spec_fields.h"
#include "model/layer_spec.h"
#include "output/output_record.h"
#include "proto/policy_job.h"
#include "proto/preference_job.h"
#include "proto/step_size.h"

namespace lockstep {
namespace {

using v1::JobSpec;

struct Rates {
  bool operator==(const Rates&) const = default;

  double learning_rate;
  double warmup_fraction;
  double weight_decay;
};

// Weight decay would pull an adapter back to nothing, and under DPO it would
// pull the model away from its reference.
constexpr Rates kPretrainingRates = {3e-4, 0.02, 0.1};
constexpr Rates kFineTuningRates = {2e-5, 0.1, 0.1};
constexpr Rates kAdapterRates = {2e-4, 0.1, 0};
constexpr Rates kPreferenceRates = {1e-6, 0.1, 0};
constexpr Rates kAdapterPreferenceRates = {2e-5, 0.1, 0};

// A narrow model has larger weights. At the usual rate for DPO, nearly all that
// a short job changes is lost when they are rounded to BF16.
constexpr int kNarrowBelowWidth = 2048;
constexpr double kNarrowPreferenceRate = 1e-5;

Rates RatesFor(const JobSpec& given) {
  const v1::ModelSpec& model = given.model();
  // ORPO's loss is mostly a cross-entropy, and it stands in for fine-tuning.
  const bool prefers =
      TakesRollouts(given) ||
      (HoldsPairs(given) &&
       given.training().objective() != v1::TrainingSpec::OBJECTIVE_ORPO);
  if (model.has_lora() || !model.adapter().empty())
    return prefers ? kAdapterPreferenceRates : kAdapterRates;
  if (!model.preset().empty() || model.init() == v1::ModelSpec::INIT_RANDOM)
    return kPretrainingRates;
  return prefers ? kPreferenceRates : kFineTuningRates;
}

void SetPreferenceDefaults(v1::TrainingSpec::Objective objective,
                           v1::TrainingSpec& training) {
  if (objective == v1::TrainingSpec::OBJECTIVE_DPO)
    training.mutable_dpo()->set_beta(0.1);
  if (objective == v1::TrainingSpec::OBJECTIVE_ORPO)
    training.mutable_orpo()->set_beta(0.1);
  if (objective == v1::TrainingSpec::OBJECTIVE_SIMPO) {
    training.mutable_simpo()->set_beta(2);
    training.mutable_simpo()->set_gamma(0.5);
  }
}

bool NamesWarmUp(const JobSpec& given) {
  return given.schedule().has_warmup_steps() ||
         given.schedule().has_warmup_fraction();
}

// What an output folder says of the job that began there. A damaged record is
// reported by whoever claims the folder.
class RecordedSettings {
 public:
  explicit RecordedSettings(const std::string& output_dir) {
    if (IsAbsolutePath(output_dir))
      record_ = ReadOutputRecord(output_dir).value_or(std::nullopt);
  }

  bool exist() const { return record_.has_value(); }

  JobSpec RatesLeftOpenBy(const JobSpec& given) const {
    JobSpec spec;
    v1::OptimizerSpec::AdamW& adamw =
        *spec.mutable_optimizer()->mutable_adamw();
    if (const auto rate = Real("optimizer.adamw.learning_rate"))
      adamw.set_learning_rate(*rate);
    if (const auto decay = Real("optimizer.adamw.weight_decay"))
      adamw.set_weight_decay(*decay);
    if (NamesWarmUp(given)) return spec;
    if (const auto fraction = Real("schedule.warmup_fraction")) {
      spec.mutable_schedule()->set_warmup_fraction(*fraction);
    } else if (const auto steps = Whole("schedule.warmup_steps", 0)) {
      spec.mutable_schedule()->set_warmup_steps(*steps);
    }
    return spec;
  }

  std::optional<int> length() const { return Whole("data.sequence_length", 1); }
  std::optional<int> batch() const {
    return Whole("training.global_batch_size", 1);
  }
  bool packs() const { return Text("data.packing") != "false"; }

  // By name alone, since nothing has been read yet.
  bool ListsFilesOf(const v1::ResolvedJob& job) const {
    std::vector<std::string> names;
    for (const v1::ResolvedJob::Files& files : job.train_files()) {
      for (const auto* paths : {&files.paths(), &files.hub_files()})
        std::ranges::transform(
            *paths, std::back_inserter(names),
            [](const std::string& path) { return FileName(path); });
    }
    return record_ && std::ranges::equal(record_->train_files(), names,
                                         [](const internal::StoredFile& file,
                                            const std::string& name) {
                                           return FileName(file.name()) == name;
                                         });
  }

 private:
  std::string Text(const std::string& key) const {
    return record_ && record_->identity().contains(key)
               ? record_->identity().at(key)
               : "";
  }
  std::optional<double> Real(const std::string& key) const {
    double value = 0;
    if (!absl::SimpleAtod(Text(key), &value)) return std::nullopt;
    return value;
  }
  std::optional<int> Whole(const std::string& key, int least) const {
    int value = 0;
    if (!absl::SimpleAtoi(Text(key), &value) || value < least)
      return std::nullopt;
    return value;
  }

  std::optional<internal::OutputRecord> record_;
};

}  // namespace

JobSpec DefaultsFor(const JobSpec& given) {
  const v1::TrainingSpec::Precision precision =
      given.training().precision() == v1::TrainingSpec::PRECISION_UNSPECIFIED
          ? v1::TrainingSpec::PRECISION_BF16
          : given.training().precision();
  JobSpec spec;
  const Rates rates = RatesFor(given);
  spec.mutable_data()->set_shuffle(true);
  spec.mutable_data()->set_packing(true);
  spec.mutable_data()->set_long_examples(v1::DataSpec::LONG_EXAMPLES_CUT);
  spec.mutable_data()->set_bad_records(v1::DataSpec::BAD_RECORDS_FAIL);
  v1::TrainingSpec& training = *spec.mutable_training();
  training.set_global_batch_size(kUsualGlobalBatchSize);
  training.set_precision(precision);
  training.set_max_grad_norm(1);
  training.set_seed(1);
  SetPreferenceDefaults(given.training().objective(), training);
  if (given.training().objective() == v1::TrainingSpec::OBJECTIVE_DISTILL)
    *training.mutable_distill() = DefaultDistill();
  training.mutable_loss_scale()->set_initial(65536);
  training.mutable_loss_scale()->set_growth_steps(2000);
  v1::OptimizerSpec::AdamW& adamw = *spec.mutable_optimizer()->mutable_adamw();
  adamw.set_learning_rate(rates.learning_rate);
  adamw.set_beta1(0.9);
  adamw.set_beta2(0.95);
  adamw.set_epsilon(1e-8);
  adamw.set_weight_decay(rates.weight_decay);
  spec.mutable_optimizer()->set_state(v1::OptimizerSpec::STATE_FP32);
  spec.mutable_schedule()->set_kind(v1::ScheduleSpec::KIND_COSINE);
  // A job that names its schedule's kind gets only the warm-up that it names.
  if (!NamesWarmUp(given) &&
      given.schedule().kind() == v1::ScheduleSpec::KIND_UNSPECIFIED) {
    spec.mutable_schedule()->set_warmup_fraction(rates.warmup_fraction);
  } else if (!NamesWarmUp(given)) {
    spec.mutable_schedule()->set_warmup_steps(0);
  }
  spec.mutable_schedule()->set_final_fraction(0);
  spec.mutable_resources()->set_device(v1::ResourcesSpec::DEVICE_AUTO);
  spec.mutable_resources()->set_workers(
      std::max(1, given.tuning().context_parallel()));
  spec.mutable_resources()->set_priority(0);
  spec.mutable_resources()->set_max_restarts(10);
  v1::TuningSpec& tuning = *spec.mutable_tuning();

  tuning.set_overlap(true);
  // A BF16 backward pass has already rounded them as coarsely.
  tuning.set_reduce_dtype(ComputesInBf16(precision)
                              ? v1::TuningSpec::REDUCE_DTYPE_BF16
                              : v1::TuningSpec::REDUCE_DTYPE_FP32);
  tuning.set_algorithm(v1::TuningSpec::ALGORITHM_RING);
  tuning.set_attention(v1::TuningSpec::ATTENTION_AUTO);
  tuning.set_measure_matmuls(true);
  tuning.set_fusion(v1::TuningSpec::FUSION_AUTO);
  tuning.set_cuda_graph(true);
  tuning.set_tf32(false);
  spec.mutable_checkpoint()->set_every_steps(
      given.checkpoint().has_every_epochs() ? 0 : 200);
  spec.mutable_checkpoint()->set_keep(3);
  spec.mutable_evaluation()->set_every_steps(
      given.evaluation().has_every_epochs() ? 0 : 100);
  // So that the job can tell whether it has made the model worse.
  if (!given.data().validation().empty() ||
      given.data().validation_fraction() > 0)
    spec.mutable_evaluation()->set_at_start(true);
  if (TakesRollouts(given)) SetPolicyDefaults(given, spec);
  return spec;
}

JobSpec WithRecordedSettings(const JobSpec& given) {
  const RecordedSettings own(given.output_dir());
  JobSpec spec =
      (own.exist() ? own : RecordedSettings(given.branch_from().output_dir()))
          .RatesLeftOpenBy(given);
  if (const auto length = own.length())
    spec.mutable_data()->set_sequence_length(*length);
  if (const auto batch = own.batch())
    spec.mutable_training()->set_global_batch_size(*batch);
  if (!own.packs() && !HoldsPairs(given))
    spec.mutable_data()->set_packing(false);
  spec.MergeFrom(given);
  return spec;
}

void FitRateToShape(const JobSpec& given, v1::ResolvedJob& job) {
  if (RatesFor(given) != kPreferenceRates ||
      Architecture::Of(job.shape()).width >= kNarrowBelowWidth ||
      WithRecordedSettings(given).optimizer().adamw().has_learning_rate())
    return;
  job.mutable_spec()->mutable_optimizer()->mutable_adamw()->set_learning_rate(
      kNarrowPreferenceRate);
}

void TakeParentsSize(const JobSpec& given, v1::ResolvedJob& job) {
  JobSpec& spec = *job.mutable_spec();
  const RecordedSettings parent(spec.branch_from().output_dir());
  const std::optional<int> length = parent.length();
  const std::optional<int> batch = parent.batch();
  if (!length || !batch || !parent.ListsFilesOf(job) ||
      RecordedSettings(spec.output_dir()).exist())
    return;
  if (!given.data().has_packing())
    spec.mutable_data()->set_packing(parent.packs());
  if (job.chooses_length()) spec.mutable_data()->set_sequence_length(*length);
  if (job.chooses_batch())
    spec.mutable_training()->set_global_batch_size(*batch);
  job.clear_chooses_length();
  job.clear_chooses_batch();
  job.clear_chooses_packing();
}

JobSpec WithFormerDefaults(const JobSpec& given) {
  JobSpec spec;
  spec.mutable_optimizer()->mutable_adamw()->set_learning_rate(3e-4);
  spec.mutable_optimizer()->mutable_adamw()->set_weight_decay(0.1);
  if (!NamesWarmUp(given)) spec.mutable_schedule()->set_warmup_steps(0);
  spec.mutable_training()->set_global_batch_size(8);
  spec.mutable_evaluation()->set_at_start(false);
  spec.MergeFrom(given);
  return spec;
}

std::string DescribeRates(const JobSpec& spec) {
  const v1::ScheduleSpec& schedule = spec.schedule();
  std::string warm_up = "no warm-up";
  if (schedule.warmup_steps() > 0)
    warm_up = "warm-up over " + Plural(schedule.warmup_steps(), "step");
  if (schedule.warmup_fraction() > 0)
    warm_up = fmt::format("warm-up over {:.3g}% of the steps",
                          100 * schedule.warmup_fraction());
  return fmt::format("{}, with {}, a {} schedule and a weight decay of {}",
                     spec.optimizer().adamw().learning_rate(), warm_up,
                     SpellEnum(schedule.kind()),
                     spec.optimizer().adamw().weight_decay());
}

std::string DescribeBatch(const JobSpec& spec) {
  if (TakesRollouts(spec))
    return fmt::format("any number of rollouts of up to {} tokens",
                       spec.data().sequence_length());
  const bool pairs = HoldsPairs(spec);
  const bool packed = spec.data().packing() && !pairs;
  return fmt::format(
      "{} of {}{} tokens",
      Plural(spec.training().global_batch_size(), pairs    ? "pair"
                                                  : packed ? "sequence"
                                                           : "example"),
      packed ? "" : "up to ", spec.data().sequence_length());
}

int BestStepsKept(const JobSpec& spec) {
  return std::max(spec.checkpoint().keep_best(),
                  spec.evaluation().has_patience() ? 1 : 0);
}

}  // namespace lockstep
