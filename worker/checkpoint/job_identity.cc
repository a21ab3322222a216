#include "worker/checkpoint/job_identity.h"

#include "base/checksum.h"
#include "base/units.h"
#include "config/spec_fields.h"

namespace lockstep {
namespace {

// A later release that adds a key here must leave it out while it has its
// default, or folders from earlier releases would seem to be other jobs'.
std::map<std::string, std::string> DecidingKeys(const v1::ResolvedJob& job) {
  v1::JobSpec spec;
  spec.mutable_model()->set_init(job.spec().model().init());
  *spec.mutable_optimizer() = job.spec().optimizer();
  *spec.mutable_schedule() = job.spec().schedule();
  v1::TrainingSpec& training = *spec.mutable_training() = job.spec().training();
  training.clear_steps();
  training.clear_epochs();
  training.clear_micro_batch_size();
  if (training.precision() != v1::TrainingSpec::PRECISION_FP16)
    training.clear_loss_scale();
  v1::DataSpec& data = *spec.mutable_data() = job.spec().data();
  data.clear_validation();
  data.clear_tokenizer();
  data.clear_chat_template();
  if (data.validation_fraction() == 0) data.clear_validation_fraction();
  for (v1::DataSource& source : *data.mutable_train()) {
    source.clear_path();
    if (source.format() == v1::DataSource::FORMAT_AUTO) source.clear_format();
  }
  std::map<std::string, std::string> keys = Flatten(spec, "");
  keys.merge(Flatten(job.shape(), "model"));
  return keys;
}

std::string ValueOf(const internal::OutputRecord& record,
                    const std::string& key) {
  const auto found = record.identity().find(key);
  return found == record.identity().end() ? "unset" : found->second;
}

}  // namespace

internal::OutputRecord IdentityOf(const v1::ResolvedJob& job,
                                  const JobData& data,
                                  const std::string& weights_checksum) {
  std::map<std::string, std::string> keys = DecidingKeys(job);
  if (!weights_checksum.empty())
    keys["model.weights_checksum"] = weights_checksum;
  internal::OutputRecord record;
  for (const OpenSource& source : data.train_sources) {
    record.mutable_train_files()->Add(source.files.begin(), source.files.end());
    if (source.counts)
      keys["data.tokenizer_checksum"] = data.codec->tokenizer->fingerprint();
  }
  if (data.has_chats)
    keys["data.chat_template_checksum"] =
        Checksum().Add(data.codec->chat->source()).Hex();
  record.mutable_identity()->insert(keys.begin(), keys.end());
  return record;
}

std::string DescribeDifference(const internal::OutputRecord& stored,
                               const internal::OutputRecord& ours) {
  std::map<std::string, std::string> keys(stored.identity().begin(),
                                          stored.identity().end());
  keys.insert(ours.identity().begin(), ours.identity().end());
  for (const auto& [key, unused] : keys) {
    if (ValueOf(stored, key) != ValueOf(ours, key)) {
      return fmt::format("its {} is {}, and this job's is {}", key,
                         ValueOf(stored, key), ValueOf(ours, key));
    }
  }
  for (int i = 0;
       i < std::min(stored.train_files_size(), ours.train_files_size()); ++i) {
    if (stored.train_files(i).checksum() != ours.train_files(i).checksum()) {
      return fmt::format("the data in {} is not what it trained on from {}",
                         ours.train_files(i).name(),
                         stored.train_files(i).name());
    }
  }
  if (stored.train_files_size() == ours.train_files_size()) return "";
  return fmt::format("it trained on {} of data, and this job has {}",
                     Plural(stored.train_files_size(), "file"),
                     ours.train_files_size());
}

}  // namespace lockstep
