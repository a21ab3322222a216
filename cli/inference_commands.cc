// `eval`, `sample` and `selftest` run in a worker, since only that executable
// has a device.
#include "base/machine.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/local_devices.h"
#include "cli/terminal.h"
#include "config/data_files.h"
#include "config/spec_fields.h"
#include "server/agent/worker_process.h"

namespace lockstep::cli {
namespace {

absl::Status FillOptions(const ModelArguments& model,
                         internal::InferenceOptions& options) {
  options.set_threads(model.threads > 0 ? model.threads : UsableCores());
  ASSIGN_OR_RETURN(const GpuInventory gpus, GpusFor(model.device));
  if (!gpus.usable.empty())
    *options.mutable_gpus()->add_gpus() = gpus.usable.front();
  for (const auto& [name, value] : {std::pair{"model_dir", model.model_dir},
                                    {"tokenizer", model.tokenizer},
                                    {"chat_template", model.chat_template},
                                    {"precision", model.precision}}) {
    const absl::Status set = SetScalar(
        options,
        *internal::InferenceOptions::descriptor()->FindFieldByName(name),
        value);
    if (!set.ok()) return InvalidArgument("{} {}", name, MessageOf(set));
  }
  return absl::OkStatus();
}

absl::Status Perform(const internal::WorkerTask& task) {
  ASSIGN_OR_RETURN(const auto worker, WorkerProcess::Start(task));
  const internal::WorkerOutcome outcome = worker->Wait({});
  if (outcome.kind() == internal::WorkerOutcome::COMPLETED)
    return absl::OkStatus();
  if (outcome.kind() == internal::WorkerOutcome::CRASHED)
    return FailedPrecondition("The worker {}.", outcome.message());
  return FailedPrecondition("{}", outcome.message());
}

}  // namespace

absl::Status Eval(const ModelArguments& model,
                  const std::vector<std::string>& files, int sequence_length,
                  const std::string& dtype, bool json) {
  internal::WorkerTask task;
  internal::EvalTask& eval = *task.mutable_eval();
  RETURN_IF_ERROR(FillOptions(model, *eval.mutable_options()));
  for (const std::string& pattern : files) {
    ASSIGN_OR_RETURN(const DataFiles found,
                     FindDataFiles(pattern, kMaxDataFiles));
    for (const std::string& notice : found.notices) PrintRemark(notice);
    eval.add_sources()->mutable_paths()->Add(found.paths.begin(),
                                             found.paths.end());
  }
  if (!dtype.empty()) {
    const absl::Status set = SetScalar(
        eval, *internal::EvalTask::descriptor()->FindFieldByName("dtype"),
        dtype);
    if (!set.ok()) return InvalidArgument("--dtype {}", MessageOf(set));
  }
  eval.set_sequence_length(sequence_length);
  eval.set_json(json);
  return Perform(task);
}

absl::Status Sample(const ModelArguments& model,
                    const SampleArguments& arguments) {
  if (RepairUtf8(arguments.prompt) != arguments.prompt)
    return InvalidArgument("--prompt must be UTF-8 text.");
  internal::WorkerTask task;
  internal::SampleTask& sample = *task.mutable_sample();
  RETURN_IF_ERROR(FillOptions(model, *sample.mutable_options()));
  sample.set_prompt(arguments.prompt);
  sample.set_max_tokens(arguments.max_tokens);
  sample.set_temperature(arguments.temperature);
  sample.set_top_k(arguments.top_k);
  sample.set_seed(arguments.seed);
  sample.set_chat(arguments.chat);
  return Perform(task);
}

absl::Status SelfTest(const std::string& device, const std::string& only) {
  ASSIGN_OR_RETURN(const GpuInventory gpus, GpusFor(device));
  internal::WorkerTask task;
  internal::SelfTestTask& test = *task.mutable_self_test();
  test.set_threads(UsableCores());
  test.set_only(RepairUtf8(only));
  if (gpus.usable.empty()) return Perform(task);
  absl::Status status;
  for (const v1::Gpu& gpu : gpus.usable) {
    test.clear_gpus();
    *test.mutable_gpus()->add_gpus() = gpu;
    status.Update(WithContext(gpu.uuid(), Perform(task)));
  }
  return status;
}

}  // namespace lockstep::cli
