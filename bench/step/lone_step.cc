#include "bench/step/lone_step.h"

#include <google/protobuf/text_format.h>

#include <filesystem>

#include "absl/strings/numbers.h"
#include "base/file.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "comm/gloo_communicator.h"
#include "config/resolve.h"
#include "worker/engine/trainer.h"

namespace lockstep {
namespace {

class NoPeers final : public Rendezvous {
 public:
  absl::Status Put(const std::string& /*key*/,
                   const std::string& /*value*/) override {
    return absl::InternalError("a lone rank has no one to meet");
  }
  absl::StatusOr<std::string> Get(const std::string& key) override {
    return Put(key, "");
  }
};

// As spread as a real start, since zeros would draw less power and run faster,
// but quick to make.
absl::Status QuickWeights(const Parameter& parameter, Range elements,
                          float* out) {
  Random random(DeriveSeed(parameter.index, elements.begin));
  for (int64_t i = 0; i < elements.size(); ++i)
    out[i] = static_cast<float>(parameter.is_vector()
                                    ? parameter.initializer.scale
                                    : 0.07 * (random.Uniform() - 0.5));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<LoneJob> JobFrom(std::vector<std::string> arguments) {
  double share = 1;
  if (arguments.size() < 4 || arguments.size() > 6 ||
      (arguments.size() == 6 &&
       !(absl::SimpleAtod(arguments[5], &share) && share > 0 && share <= 1)))
    return InvalidArgument(
        "Usage: {} MODEL SEQUENCES LENGTH [CHANGES [TRAINED_SHARE]]",
        arguments[0]);
  v1::JobSpec spec;
  if (!google::protobuf::TextFormat::MergeFromString(
          fmt::format(
              R"(output_dir: "/unused" training {{steps: 1 global_batch_size: {}}}
              data {{train {{path: "/unused.bin"}} sequence_length: {}}} {})",
              arguments[2], arguments[3],
              arguments.size() > 4 ? arguments[4] : ""),
          &spec))
    return InvalidArgument(
        "CHANGES must be a JobSpec in protobuf's text format.");
  if (PathExists(arguments[1] + "/config.json")) {
    spec.mutable_model()->set_path(std::filesystem::absolute(arguments[1]));
    spec.mutable_model()->set_init(v1::ModelSpec::INIT_RANDOM);
  } else {
    spec.mutable_model()->set_preset(arguments[1]);
  }
  ASSIGN_OR_RETURN(Resolution resolution,
                   ResolveJob(spec, ResolveFor::kPlanning));
  resolution.job.add_train_files()->add_paths("/unused.bin");
  return LoneJob{resolution.job, share};
}

absl::StatusOr<std::vector<double>> TimeSteps(
    const LoneJob& lone, Device& device, int steps, bool load_weights,
    const std::function<void()>& before_each) {
  const v1::ResolvedJob& job = lone.job;
  NoPeers nobody;
  ASSIGN_OR_RETURN(const auto alone, ConnectGloo({}, nobody));
  ASSIGN_OR_RETURN(const auto trainer,
                   Trainer::Create(job, device, *alone, [] { return false; }));
  if (load_weights) RETURN_IF_ERROR(trainer->Load(QuickWeights, {}));
  const Workload work = WorkloadOf(job.spec());
  const int64_t tokens = work.batch_size * work.sequence_length;
  ASSIGN_OR_RETURN(const Memory staging, device.AllocateStaging(12 * tokens));
  const auto trained = static_cast<int64_t>(
      lone.trained_share * static_cast<double>(work.sequence_length));
  const Batch batch{
      SequenceArrays::Over(reinterpret_cast<int32_t*>(staging.get()), tokens),
      work.batch_size, trained * work.batch_size, work.batch_size,
      std::vector(work.batch_size, trained)};
  Random random(1);
  std::vector<double> seconds;
  while (std::ssize(seconds) < steps) {
    for (int64_t i = 0; i < tokens; ++i) {
      for (int32_t* ids : {batch.data.tokens, batch.data.targets})
        ids[i] = static_cast<int32_t>(
            random.Between(0, job.shape().vocab_size() - 1));
      batch.data.positions[i] = static_cast<int32_t>(i % work.sequence_length);
      if (batch.data.positions[i] < work.sequence_length - trained)
        batch.data.targets[i] = kNoTarget;
    }
    before_each();
    const Stopwatch stopwatch;
    ASSIGN_OR_RETURN(const StepResult result, trainer->Step(batch, 1e-4));
    seconds.push_back(stopwatch.Seconds());
    if (result.skipped)
      return absl::InternalError("The gradients are not finite.");
  }
  return seconds;
}

}  // namespace lockstep
