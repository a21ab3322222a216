#include "worker/inference/model_source.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "base/json.h"
#include "base/nf4.h"
#include "config/adaptation.h"
#include "hub/hub_download.h"
#include "hub/repo_name.h"
#include "model/hf_config.h"
#include "model/peft.h"
#include "output/checkpoint_folders.h"
#include "output/exports.h"
#include "output/output_layout.h"
#include "plan/workload.h"
#include "worker/storage/hugging_face/merged_parameters.h"
#include "worker/storage/hugging_face/starting_weights.h"
#include "worker/storage/kept_model.h"

namespace lockstep {
namespace {

// Those of `elements` that lie in `module`, which is one of transformers'.
absl::Status ReadMergedModule(const ParameterSource& merged,
                              const Parameter& parameter, Range module,
                              Range elements, DType dtype, float* out) {
  const Range part = Intersection(elements, module);
  if (part.size() == 0) return absl::OkStatus();
  const int64_t unit = kNf4Block * parameter.cols;
  const Range whole{
      part.begin - (part.begin - module.begin) % unit,
      std::min(module.end,
               module.begin + RoundUp(part.end - module.begin, unit))};
  std::vector<float> exact(whole.size());
  RETURN_IF_ERROR(merged(parameter, whole, exact.data()));
  std::vector<std::byte> rounded(part.size() * SizeOf(dtype));
  ConvertElements(&exact[part.begin - whole.begin], DType::kF32, rounded.data(),
                  dtype, part.size());
  ConvertElements(rounded.data(), dtype, out + (part.begin - elements.begin),
                  DType::kF32, part.size());
  return absl::OkStatus();
}

// Merging would make experts in 4 bits four times as large, and the GPU that
// trained them might not hold that.
ModelSource UnmergedModel(const v1::ResolvedJob& job,
                          const ExportedValues& values) {
  const auto model = std::make_shared<const ModelDescription>(job);
  return {
      .shape = job.shape(),
      .weights =
          [model, values](const Parameter& frozen, Range elements, float* out) {
            const Parameter& own = model->parameters()[frozen.index];
            const bool trains = own.storage == Storage::kTrainable;
            return (trains ? values.trained : values.start)(own, elements, out);
          },
      .unmerged = job.spec().model()};
}

// The values that an export of `job` in `dtype` would hold.
ModelSource MergedModel(const v1::ResolvedJob& job,
                        const ExportedValues& values, DType dtype) {
  const auto model = std::make_shared<const ModelDescription>(job);
  ModelSource source{.shape = job.shape()};
  source.shape.clear_added_tokens();
  source.shape.clear_trained_tokens();
  source.shape.clear_adapter_holds_tables();
  std::map<std::string, const Parameter*> by_name;
  for (const Parameter& parameter : model->parameters()) {
    by_name[parameter.name] = &parameter;
    // Four bits would lose what the experts have learned.
    if (parameter.experts > 0 && !parameter.is_vector() &&
        parameter.needs_gradient())
      source.shape.mutable_experts()->clear_in_mxfp4();
  }
  source.weights = [model, by_name = std::move(by_name), dtype,
                    merged =
                        MergedParameters(values.start, values.trained, dtype)](
                       const Parameter& frozen, Range elements, float* out) {
    const Parameter& parameter = *by_name.at(frozen.name);
    const int64_t size = parameter.size() / parameter.matrices();
    for (int64_t matrix = elements.begin / size; matrix * size < elements.end;
         ++matrix) {
      for (const Range outputs : parameter.parts)
        RETURN_IF_ERROR(ReadMergedModule(
            merged, parameter,
            parameter.ElementsOf(outputs).Shifted(matrix * size), elements,
            dtype, out));
    }
    return absl::OkStatus();
  };
  return source;
}

ModelSource TrainedModel(const v1::ResolvedJob& job,
                         const ExportedValues& values, DType dtype) {
  const ModelDescription model(job);
  const bool adapts_mxfp4 =
      job.spec().model().has_lora() &&
      std::ranges::count(model.parameters(), Storage::kMxfp4,
                         &Parameter::storage) > 0;
  return adapts_mxfp4 ? UnmergedModel(job, values)
                      : MergedModel(job, values, dtype);
}

absl::StatusOr<std::string> FolderOf(const std::string& name) {
  // A mistyped path within a real folder is not looked for on the Hub.
  if (PathExists(name) || PathExists(name.substr(0, name.find('/'))) ||
      !RepoName::Parse(name).ok())
    return name;
  absl::StatusOr<std::string> folder = DownloadModel(name, {});
  RETURN_IF_ERROR(WithContext(
      name + " is no folder here, so it is taken for a name on the Hub",
      folder.status()));
  return folder;
}

absl::StatusOr<ModelSource> OpenPlainModel(const std::string& name) {
  RETURN_IF_ERROR(CheckNotAdapterOnly(name));
  ASSIGN_OR_RETURN(const std::string folder, FolderOf(name));
  ASSIGN_OR_RETURN(const ModelConfig config, ReadModelConfig(folder));
  ASSIGN_OR_RETURN(const HfWeights weights,
                   OpenHfWeights(folder, config.shape));
  return ModelSource{
      config.shape, weights.source, {.model_dir = folder}, ExportedJob(folder)};
}

absl::StatusOr<ModelSource> OpenAdapter(const std::string& folder,
                                        std::string base, DType dtype) {
  const std::string config_path = JoinPath(folder, kPeftConfigName);
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(config_path));
  if (const Json& named = Member(config, "base_model_name_or_path");
      base.empty() && named.is_string()) {
    base = named;
    if (const Json& revision = Member(config, "revision");
        revision.is_string() && !PathExists(base))
      base += "@" + revision.get<std::string>();
  }
  if (!PathExists(base) && !RepoName::Parse(base).ok())
    return FailedPrecondition(
        "The base model of {}, \"{}\", is neither a folder nor a name on the "
        "Hub. Name it with --base.",
        config_path, base);
  Resolution resolution;
  ASSIGN_OR_RETURN(resolution.model_dir, FolderOf(base));
  resolution.model_dir = AbsolutePath(resolution.model_dir);
  ASSIGN_OR_RETURN(const ModelConfig model,
                   ReadModelConfig(resolution.model_dir));
  *resolution.job.mutable_shape() = model.shape;
  // Our own adapters lie in an export, whose job says how they were trained.
  const std::optional<v1::JobSpec> job =
      ExportedJob(ParentFolder(RealPath(folder)));
  v1::JobSpec& spec = *resolution.job.mutable_spec() =
      job.value_or(v1::JobSpec());
  spec.mutable_model()->set_adapter(AbsolutePath(folder));
  spec.mutable_model()->set_init(v1::ModelSpec::INIT_PRETRAINED);
  spec.mutable_model()->clear_lora();
  RETURN_IF_ERROR(ResolveAdaptation(resolution));
  ASSIGN_OR_RETURN(const StartingWeights start,
                   StartingWeights::Open(resolution.job, resolution.model_dir));
  ModelSource source =
      TrainedModel(resolution.job, {start.all, start.all}, dtype);
  source.text.model_dir = resolution.model_dir;
  source.text.adapter_dir = folder;
  source.job = job;
  return source;
}

absl::StatusOr<ModelSource> OpenKeptModel(
    const std::string& output_dir, const internal::CheckpointChoice& choice) {
  ASSIGN_OR_RETURN(const KeptModel kept, KeptModel::Open(output_dir, choice));
  fmt::print(stderr, "Using the checkpoint of step {}.{}{}\n", kept.step,
             kept.notice.empty() ? "" : " ", kept.notice);
  ModelSource source =
      TrainedModel(kept.job, kept.values,
                   ComputeType(kept.job.spec().training().precision()));
  source.weights = [weights = source.weights, hold = kept.hold](
                       const Parameter& parameter, Range elements, float* out) {
    return weights(parameter, elements, out);
  };
  source.text.model_dir = SavedFilesFolder(output_dir);
  source.job = kept.job.spec();
  return source;
}

absl::StatusOr<ModelSource> OpenByKind(
    const internal::InferenceOptions& options) {
  std::string name = options.model_dir();
  const auto holds = [&](const char* file) {
    return PathExists(JoinPath(name, file));
  };
  // An export without the merged model.
  if (holds(kExportedJobPath) && holds(kExportedAdapterPath) &&
      !holds("config.json"))
    name = JoinPath(name, kExportedAdapterPath);
  const bool is_adapter = holds(kPeftConfigName) && !holds("config.json");
  const bool chooses =
      options.checkpoint().best() || options.checkpoint().step() > 0;
  if (!options.base().empty() && !is_adapter)
    return InvalidArgument(
        "--base applies to an adapter's folder, which {} is not. Remove it.",
        name);
  if (chooses || (holds(kOutputRecordName) && !holds("config.json")))
    return OpenKeptModel(name, options.checkpoint());
  if (is_adapter)
    return OpenAdapter(name, options.base(), ComputeType(options.precision()));
  if (holds("config.json") || !IsPublishedCheckpoint(name))
    return OpenPlainModel(name);
  const std::string checkpoint = RealPath(name);
  const std::string output_dir =
      ParentFolder(ParentFolder(ParentFolder(checkpoint)));
  ASSIGN_OR_RETURN(const auto folders, ListCheckpointFolders(output_dir));
  const auto found =
      std::ranges::find(folders, checkpoint, &CheckpointFolder::path);
  if (found == folders.end())
    return FailedPrecondition(
        "{} is a checkpoint outside its job's output folder, without which it "
        "cannot be read. Move it back.",
        name);
  internal::CheckpointChoice choice;
  choice.set_step(found->step);
  return OpenKeptModel(output_dir, choice);
}

}  // namespace

absl::StatusOr<ModelSource> ModelSource::Open(
    const internal::InferenceOptions& options) {
  ASSIGN_OR_RETURN(ModelSource source, OpenByKind(options));
  // The model expects its prompts as they were in training.
  v1::ResolvedJob job;
  *job.mutable_spec() = source.job.value_or(v1::JobSpec());
  source.text.template_variables = TextSettingsOf(job, "").template_variables;
  source.text.tokenizer = options.tokenizer();
  source.text.chat_template = options.chat_template();
  source.text.tokenizer_option = "--tokenizer";
  return source;
}

}  // namespace lockstep
