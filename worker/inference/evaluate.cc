#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "config/resolve.h"
#include "data/job_data.h"
#include "data/records/preference_data.h"
#include "proto/preference_job.h"
#include "worker/inference/evaluate_pairs.h"
#include "worker/inference/inference.h"
#include "worker/inference/loaded_model.h"
#include "worker/inference/model_source.h"

namespace lockstep {
namespace {

// The files as the validation data of a job that trains on nothing.
absl::StatusOr<JobData> OpenFilesAs(bool pairs, const internal::EvalTask& task,
                                    const ModelSource& model,
                                    int sequence_length) {
  v1::ResolvedJob job;
  if (pairs)
    job.mutable_spec()->mutable_training()->set_objective(
        v1::TrainingSpec::OBJECTIVE_DPO);
  *job.mutable_shape() = model.shape;
  v1::DataSpec& data = *job.mutable_spec()->mutable_data();
  data.set_sequence_length(sequence_length);
  *job.mutable_validation_files() = task.sources();
  for (const v1::ResolvedJob::Files& files : task.sources()) {
    v1::DataSource& source = *data.add_validation();
    source.set_path(files.paths(0));
    if (IsTokenShardName(source.path())) source.set_dtype(task.dtype());
    if (task.has_fields()) *source.mutable_fields() = task.fields();
  }
  return OpenJobData(job,
                     {.text = model.text, .threads = task.options().threads()});
}

// Some datasets hold both a pair and a chat in each record. A model that was
// trained on pairs takes the pair.
absl::StatusOr<JobData> OpenFiles(const internal::EvalTask& task,
                                  const ModelSource& model,
                                  int sequence_length) {
  if (task.pairs())
    return OpenFilesAs(/*pairs=*/true, task, model, sequence_length);
  const v1::DataSource::Fields& fields = task.fields();
  if (!(fields.text() + fields.completion() + fields.output()).empty())
    return OpenFilesAs(/*pairs=*/false, task, model, sequence_length);
  if (model.job && HoldsPairs(*model.job)) {
    auto pairs = OpenFilesAs(/*pairs=*/true, task, model, sequence_length);
    if (pairs.ok()) return pairs;
  }
  auto plain = OpenFilesAs(/*pairs=*/false, task, model, sequence_length);
  if (!FoundPairs(plain.status())) return plain;
  return OpenFilesAs(/*pairs=*/true, task, model, sequence_length);
}

}  // namespace

absl::Status Evaluate(const internal::EvalTask& task, Device& device) {
  const std::string& folder = task.options().model_dir();
  ASSIGN_OR_RETURN(const ModelSource source, ModelSource::Open(task.options()));
  const std::optional<v1::JobSpec>& job = source.job;
  const int usual_length =
      job ? job->data().sequence_length() : DefaultSequenceLength(source.shape);
  const int length =
      task.sequence_length() > 0 ? task.sequence_length() : usual_length;
  if (length > source.shape.max_positions()) {
    return InvalidArgument(
        "--sequence-length is {}, but {} has {} positions. Lower it.", length,
        folder, source.shape.max_positions());
  }
  ASSIGN_OR_RETURN(const JobData data, OpenFiles(task, source, length));
  for (const std::string& notice : data.notices)
    fmt::print(stderr, "{}\n", OneLine(notice));
  const Dataset& dataset = *data.validation;
  if (data.reference_gaps) return EvaluatePairs(task, source, dataset, device);
  const int64_t batch_size =
      std::clamp<int64_t>(2048 / length, 1, dataset.size());
  const Workload work{.compute = ComputeType(task.options().precision()),
                      .sequence_length = length,
                      .micro_batch_size = batch_size,
                      .batch_size = batch_size};
  ASSIGN_OR_RETURN(
      const auto model,
      LoadedModel::Load(source.weights, source.Describe(), work, device));

  std::vector<int32_t> memory(3 * batch_size * length);
  double loss_sum = 0;
  int64_t tokens = 0;
  for (int64_t i = 0; i < CeilDiv(dataset.size(), batch_size); ++i) {
    ASSIGN_OR_RETURN(
        const Batch batch,
        dataset.ReadBatch(
            Block(dataset.size(), batch_size, i), 0, 1,
            SequenceArrays::Over(memory.data(), batch_size * length)));
    ASSIGN_OR_RETURN(const double batch_sum, model->Score(batch));
    loss_sum += batch_sum;
    tokens += batch.trained_tokens;
  }
  const double loss = loss_sum / static_cast<double>(tokens);
  if (!std::isfinite(loss))
    return FailedPrecondition(
        "The loss is NaN or infinite. Check the weights in {}.", folder);
  const double perplexity = std::exp(std::min(loss, 700.0));
  return WriteAll(
      STDOUT_FILENO,
      task.json() ? fmt::format("{{\"loss\":{},\"perplexity\":{},\"tokens\":{}"
                                ",\"sequence_length\":{}}}\n",
                                loss, perplexity, tokens, length)
                  : fmt::format("loss {:.6f}  perplexity {:.3f}  over {} "
                                "tokens in sequences of {}\n",
                                loss, perplexity, tokens, length),
      "standard output");
}

}  // namespace lockstep
