#include "worker/storage/job_identity.h"

#include <algorithm>
#include <functional>

#include "base/checksum.h"
#include "base/units.h"
#include "config/distillation.h"
#include "config/spec_fields.h"
#include "output/output_record.h"
#include "plan/workload.h"
#include "proto/policy_job.h"

namespace lockstep {
namespace {

// A later release that adds a key here must leave it out while it has its
// default, or folders from earlier releases would seem to be other jobs'.
std::map<std::string, std::string> DecidingKeys(const v1::ResolvedJob& job) {
  v1::JobSpec spec;
  v1::ModelSpec& model = *spec.mutable_model() = job.spec().model();
  model.clear_path();
  model.clear_hub();
  model.clear_preset();
  model.clear_adapter();
  if (model.quantize() == v1::ModelSpec::QUANTIZE_NONE) model.clear_quantize();
  const auto sort = [](auto& names) { std::sort(names.begin(), names.end()); };
  if (model.has_lora()) {
    sort(*model.mutable_lora()->mutable_targets());
    sort(*model.mutable_lora()->mutable_modules_to_save());
  }
  sort(*model.mutable_freeze());
  *spec.mutable_optimizer() = job.spec().optimizer();
  if (spec.optimizer().state() == v1::OptimizerSpec::STATE_FP32)
    spec.mutable_optimizer()->clear_state();
  *spec.mutable_schedule() = job.spec().schedule();
  *spec.mutable_branch_from() = job.spec().branch_from();
  v1::TrainingSpec& training = *spec.mutable_training() = job.spec().training();
  training.clear_steps();
  if (training.objective() == v1::TrainingSpec::OBJECTIVE_NEXT_TOKEN)
    training.clear_objective();
  if (training.has_dpo() && training.dpo().sft_weight() == 0)
    training.mutable_dpo()->clear_sft_weight();
  training.clear_epochs();
  training.clear_micro_batch_size();
  if (training.precision() != v1::TrainingSpec::PRECISION_FP16)
    training.clear_loss_scale();
  if (training.has_distill()) {
    auto& teacher = *training.mutable_distill()->mutable_teacher();
    teacher.clear_path();
    teacher.clear_hub();
    if (teacher.quantize() != v1::ModelSpec::QUANTIZE_NF4)
      training.mutable_distill()->clear_teacher();
  }
  v1::DataSpec& data = *spec.mutable_data() = job.spec().data();
  if (TakesRollouts(spec)) {
    // The rollouts decide each step, however they are laid into rows.
    data.clear_sequence_length();
    training.clear_global_batch_size();
    training.mutable_policy()->clear_publish();
    training.mutable_policy()->clear_keep_weights();
    training.mutable_policy()->clear_idle_minutes();
  }
  data.clear_validation();
  data.clear_tokenizer();
  data.clear_chat_template();
  if (data.validation_fraction() == 0) data.clear_validation_fraction();
  if (data.template_variables().fields().empty())
    data.clear_template_variables();
  if (data.packing()) data.clear_packing();
  if (data.long_examples() == v1::DataSpec::LONG_EXAMPLES_CUT)
    data.clear_long_examples();
  // It changes no token of data that `fail` would take.
  data.clear_bad_records();
  for (v1::DataSource& source : *data.mutable_train()) {
    source.clear_path();
    source.clear_hub();
    source.clear_config();
    source.clear_split();
    if (source.dtype() == v1::DataSource::DTYPE_UINT16) source.clear_dtype();
    if (source.format() == v1::DataSource::FORMAT_AUTO) source.clear_format();
  }
  std::map<std::string, std::string> keys = Flatten(spec, "");
  keys.merge(Flatten(job.shape(), "model"));
  if (job.has_teacher())
    keys.merge(Flatten(job.teacher().shape(), kTeacherKey));
  return keys;
}

std::string ValueOf(const internal::OutputRecord& record,
                    const std::string& key) {
  const auto found = record.identity().find(key);
  return found == record.identity().end() ? "unset" : found->second;
}

std::string FirstNotIn(const internal::OutputRecord& some,
                       const internal::OutputRecord& others) {
  std::set<std::pair<std::string, std::string>> known;
  for (const internal::StoredFile& file : others.other_inputs())
    known.emplace(file.name(), file.checksum());
  for (const internal::StoredFile& file : some.other_inputs()) {
    if (!known.contains({file.name(), file.checksum()})) return file.name();
  }
  return "";
}

// Among the keys of either that `counts`.
std::string DescribeFirstDifference(
    const internal::OutputRecord& stored, const internal::OutputRecord& ours,
    const std::function<bool(const std::string& key)>& counts) {
  std::map<std::string, std::string> keys(stored.identity().begin(),
                                          stored.identity().end());
  keys.insert(ours.identity().begin(), ours.identity().end());
  if (stored.format_version() == 1) keys.erase(kToolTemplateKey);
  // Under RoPE it is only a limit, which earlier releases took to be lower.
  if (keys.contains("model.rope.theta")) keys.erase("model.max_positions");
  for (const auto& [key, unused] : keys) {
    if (counts(key) && ValueOf(stored, key) != ValueOf(ours, key)) {
      return fmt::format("its {} is {}, and this job's is {}", key,
                         ValueOf(stored, key), ValueOf(ours, key));
    }
  }
  return "";
}

std::string ValidationChecksum(const v1::JobSpec& spec, const JobData& data) {
  if (!data.validation) return "";
  Checksum checksum;
  checksum.Add(std::to_string(data.validation->size()));
  if (spec.data().validation_fraction() > 0)
    checksum.Add(data.validation_fingerprint);
  for (const v1::DataSource& source : spec.data().validation()) {
    for (const auto& [key, value] : Flatten(source.fields(), ""))
      checksum.Add(key).Add(value);
  }
  for (const OpenSource& source : data.validation_sources) {
    for (const internal::StoredFile& file : source.files)
      checksum.Add(file.checksum());
  }
  return checksum.Hex();
}

}  // namespace

JobIdentity JobIdentity::Of(const v1::ResolvedJob& job, const JobData& data,
                            const internal::StoredFile& weights) {
  std::map<std::string, std::string> keys = DecidingKeys(job);
  internal::OutputRecord record;
  if (!weights.checksum().empty()) {
    keys["model.weights_checksum"] = weights.checksum();
    // Each node keeps a model from the Hub in a cache of its own.
    if (job.hub_snapshot().empty()) *record.add_other_inputs() = weights;
  }
  for (const OpenSource& source : data.validation_sources)
    record.mutable_other_inputs()->Add(source.files.begin(),
                                       source.files.end());
  for (const OpenSource& source : data.train_sources) {
    record.mutable_train_files()->Add(source.files.begin(), source.files.end());
    if (source.counts)
      keys[kTokenizerKey] = data.codec->tokenizer->fingerprint();
  }
  if (data.has_chats) {
    const TemplateSources& templates = data.codec->chat->sources();
    for (const auto& [name, key] :
         {std::pair{kDefaultTemplate, kChatTemplateKey},
          {kToolUseTemplate, kToolTemplateKey}}) {
      if (templates.contains(name))
        keys[key] = Checksum().Add(templates.at(name).text).Hex();
    }
  }
  record.mutable_identity()->insert(keys.begin(), keys.end());
  record.set_bf16_residual(WorkloadOf(job.spec()).narrow_residual);
  record.set_validation_checksum(ValidationChecksum(job.spec(), data));
  record.set_reading_version(kReadingVersion);
  record.set_reading_checksum(data.reading_checksum);
  JobIdentity identity{
      .record = std::move(record),
      .compares_validations = job.spec().checkpoint().keep_best() > 0 ||
                              job.spec().evaluation().has_patience(),
      .spec = job.spec()};
  for (const std::string& path : job.left_out_files())
    identity.left_out_files.insert(FileName(path));
  return identity;
}

std::string JobIdentity::FindChangedInput(
    const internal::OutputRecord& stored) const {
  return FirstNotIn(stored, record);
}

std::string JobIdentity::FindUnknownInput(
    const internal::OutputRecord& stored) const {
  return FirstNotIn(record, stored);
}

std::string JobIdentity::DescribeOtherModel(
    const internal::OutputRecord& parent) const {
  // No checkpoint holds frozen weights, so random ones come from the seed.
  const bool seed_makes_weights =
      ValueOf(record, "model.init") == "random" &&
      (record.identity().contains("model.lora.rank") ||
       record.identity().contains("model.freeze[0]"));
  return DescribeFirstDifference(parent, record, [&](const std::string& key) {
    return key.starts_with("model.") || key == "training.precision" ||
           key == "training.objective" ||
           (key == "training.seed" && seed_makes_weights) ||
           (key == kTokenizerKey && parent.identity().contains(key) &&
            record.identity().contains(key));
  });
}

bool JobIdentity::HasSameData(const internal::OutputRecord& parent) const {
  const bool shuffles = ValueOf(record, "data.shuffle") == "true";
  const auto orders_data = [&](const std::string& key) {
    return key.starts_with("data.") || (key == "training.seed" && shuffles);
  };
  return DescribeFirstDifference(parent, record, orders_data).empty() &&
         std::ranges::equal(parent.train_files(), record.train_files(), {},
                            &internal::StoredFile::checksum,
                            &internal::StoredFile::checksum);
}

std::string JobIdentity::DescribeDifference(
    const internal::OutputRecord& stored) const {
  const internal::OutputRecord& ours = record;
  std::string difference = DescribeFirstDifference(
      stored, ours, [](const std::string& /*key*/) { return true; });
  if (!difference.empty()) return difference;
  const int shared =
      std::min(stored.train_files_size(), ours.train_files_size());
  for (int i = 0; i < shared; ++i) {
    if (stored.train_files(i).checksum() == ours.train_files(i).checksum())
      continue;
    return fmt::format("the data in {} is not what it trained on from {}",
                       ours.train_files(i).name(),
                       stored.train_files(i).name());
  }
  if (stored.train_files_size() == ours.train_files_size()) return "";
  return fmt::format("it trained on {} of data, and this job has {}",
                     Plural(stored.train_files_size(), "file"),
                     ours.train_files_size());
}

}  // namespace lockstep
