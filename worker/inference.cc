#include "worker/inference.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/file.h"
#include "base/random.h"
#include "base/text.h"
#include "config/resolve.h"
#include "data/job_data.h"
#include "model/hf_config.h"
#include "worker/storage/hugging_face/hf_export.h"
#include "worker/storage/hugging_face/loaded_model.h"

namespace lockstep {
namespace {

absl::Status Print(std::string_view text) {
  return WriteAll(STDOUT_FILENO, text, "standard output");
}

TextSettings SettingsOf(const internal::InferenceOptions& options) {
  // The model expects its prompts as they were in training.
  v1::ResolvedJob job;
  *job.mutable_spec() =
      ExportedJob(options.model_dir()).value_or(v1::JobSpec());
  return {.tokenizer = options.tokenizer(),
          .chat_template = options.chat_template(),
          .template_variables = TextSettingsOf(job, "").template_variables,
          .model_dir = options.model_dir(),
          .tokenizer_option = "--tokenizer"};
}

// The files as the validation data of a job that trains on nothing.
absl::StatusOr<JobData> OpenFiles(const internal::EvalTask& task,
                                  const v1::ModelShape& shape,
                                  int sequence_length) {
  v1::ResolvedJob job;
  *job.mutable_shape() = shape;
  v1::DataSpec& data = *job.mutable_spec()->mutable_data();
  data.set_sequence_length(sequence_length);
  *job.mutable_validation_files() = task.sources();
  for (const v1::ResolvedJob::Files& files : task.sources()) {
    v1::DataSource& source = *data.add_validation();
    source.set_path(files.paths(0));
    if (IsTokenShardName(source.path())) source.set_dtype(task.dtype());
  }
  return OpenJobData(job, {.text = SettingsOf(task.options()),
                           .threads = task.options().threads()});
}

int32_t Choose(const std::vector<float>& logits,
               const internal::SampleTask& task, Random& random) {
  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const size_t count =
      task.temperature() == 0
          ? 1
          : std::min<size_t>(task.top_k() > 0 ? task.top_k() : SIZE_MAX,
                             ids.size());
  std::ranges::partial_sort(ids, ids.begin() + static_cast<int64_t>(count),
                            [&](int32_t a, int32_t b) {
                              return std::pair(-logits[a], a) <
                                     std::pair(-logits[b], b);
                            });
  if (count == 1) return ids[0];
  std::vector<double> sums;
  sums.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    sums.push_back(
        (i > 0 ? sums.back() : 0) +
        std::exp((logits[ids[i]] - logits[ids[0]]) / task.temperature()));
  }
  return ids[std::ranges::lower_bound(sums, random.Uniform() * sums.back()) -
             sums.begin()];
}

absl::StatusOr<std::vector<int32_t>> EncodePrompt(
    const internal::SampleTask& task, const TextCodec& codec) {
  std::vector<int32_t> ids;
  std::string text = task.prompt();
  if (task.chat()) {
    RETURN_IF_ERROR(codec.chat.status());
    ASSIGN_OR_RETURN(text, codec.chat->RenderPrompt(task.prompt()));
  } else {
    ids.assign(codec.tokenizer->prefix().begin(),
               codec.tokenizer->prefix().end());
  }
  RETURN_IF_ERROR(Encoder(codec.tokenizer).Encode(text, ids, {}));
  if (ids.empty()) ids.push_back(codec.tokenizer->end_of_text().value_or(0));
  return ids;
}

}  // namespace

absl::Status Evaluate(const internal::EvalTask& task, Device& device) {
  const std::string& folder = task.options().model_dir();
  ASSIGN_OR_RETURN(const ModelConfig config, ReadModelConfig(folder));
  const std::optional<v1::JobSpec> job = ExportedJob(folder);
  const int usual_length =
      job ? job->data().sequence_length() : DefaultSequenceLength(config.shape);
  const int length =
      task.sequence_length() > 0 ? task.sequence_length() : usual_length;
  if (length > config.shape.max_positions()) {
    return InvalidArgument(
        "--sequence-length is {}, but {} has {} positions. Lower it.", length,
        folder, config.shape.max_positions());
  }
  ASSIGN_OR_RETURN(const JobData data, OpenFiles(task, config.shape, length));
  for (const std::string& notice : data.notices)
    fmt::print(stderr, "{}\n", OneLine(notice));
  const Dataset& dataset = *data.validation;
  const int64_t batch_size =
      std::clamp<int64_t>(2048 / length, 1, dataset.size());
  const Workload work{.compute = ComputeType(task.options().precision()),
                      .sequence_length = length,
                      .micro_batch_size = batch_size,
                      .batch_size = batch_size};
  ASSIGN_OR_RETURN(const auto model,
                   LoadedModel::Load(folder, config.shape, work, device));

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
  return Print(task.json()
                   ? fmt::format("{{\"loss\":{},\"perplexity\":{},\"tokens\":{}"
                                 ",\"sequence_length\":{}}}\n",
                                 loss, perplexity, tokens, length)
                   : fmt::format("loss {:.6f}  perplexity {:.3f}  over {} "
                                 "tokens in sequences of {}\n",
                                 loss, perplexity, tokens, length));
}

absl::Status Sample(const internal::SampleTask& task, Device& device) {
  const std::string& folder = task.options().model_dir();
  ASSIGN_OR_RETURN(const ModelConfig config, ReadModelConfig(folder));
  ASSIGN_OR_RETURN(const TextCodec codec,
                   TextCodec::Open(SettingsOf(task.options())));
  const Tokenizer& tokenizer = *codec.tokenizer;
  ASSIGN_OR_RETURN(std::vector<int32_t> ids, EncodePrompt(task, codec));
  if (const int32_t largest = std::ranges::max(ids);
      largest >= config.shape.vocab_size()) {
    return InvalidArgument(
        "The prompt gives token id {}, but {} has a vocabulary of {}. Use the "
        "model's own tokenizer.",
        largest, folder, config.shape.vocab_size());
  }
  if (std::ssize(ids) > config.shape.max_positions()) {
    return InvalidArgument(
        "The prompt has {} tokens, but {} has {} positions. Shorten it.",
        ids.size(), folder, config.shape.max_positions());
  }
  const int64_t prompt_size = std::ssize(ids);
  // A model that was trained from nothing has never seen a longer context.
  const std::optional<v1::JobSpec> job = ExportedJob(folder);
  int64_t context = config.shape.max_positions();
  if (job && job->model().init() == v1::ModelSpec::INIT_RANDOM)
    context = std::min<int64_t>(context, job->data().sequence_length());
  const int64_t window = std::min(context, prompt_size + task.max_tokens());
  const Workload work{.compute = ComputeType(task.options().precision()),
                      .sequence_length = window,
                      .micro_batch_size = 1,
                      .batch_size = 1};
  ASSIGN_OR_RETURN(const auto model,
                   LoadedModel::Load(folder, config.shape, work, device));

  const auto end_of_turn =
      task.chat() ? tokenizer.IdOf(codec.chat->end_of_turn()) : std::nullopt;
  Random random(task.seed());
  size_t printed = tokenizer.Decode(ids).size();
  if (!task.chat()) RETURN_IF_ERROR(Print(task.prompt()));
  while (std::ssize(ids) < prompt_size + task.max_tokens()) {
    ASSIGN_OR_RETURN(
        std::vector<float> logits,
        model->Predict(
            {ids.end() - std::min(window, std::ssize(ids)), ids.end()}));
    if (!std::ranges::all_of(
            logits, [](float logit) { return std::isfinite(logit); })) {
      return FailedPrecondition(
          "The model's output is NaN or infinite. Check the weights in {}.",
          folder);
    }
    logits.resize(std::min(config.shape.vocab_size(), tokenizer.vocab_size()));
    const int32_t id = Choose(logits, task, random);
    if (id == tokenizer.end_of_text() || id == end_of_turn) break;
    ids.push_back(id);
    // A character can span tokens, and is held back until it is whole.
    const std::string text = tokenizer.Decode(ids).substr(printed);
    const size_t whole = text.size() - UnfinishedUtf8Bytes(text);
    RETURN_IF_ERROR(Print(RepairUtf8(text.substr(0, whole))));
    printed += whole;
  }
  return Print("\n");
}

}  // namespace lockstep
