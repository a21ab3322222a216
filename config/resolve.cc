#include "config/resolve.h"

#include <algorithm>
#include <limits>

#include "base/buckets.h"
#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "config/adaptation.h"
#include "config/branch.h"
#include "config/defaults.h"
#include "config/distillation.h"
#include "config/experts.h"
#include "config/key_errors.h"
#include "config/policy.h"
#include "config/precision.h"
#include "config/sources.h"
#include "config/spec_fields.h"
#include "hub/hub_download.h"
#include "model/hf_config.h"
#include "model/layer_spec.h"
#include "model/peft.h"
#include "model/presets.h"
#include "output/exports.h"
#include "proto/policy_job.h"
#include "proto/preference_job.h"
#include "proto/step_size.h"

namespace lockstep {
namespace {

using v1::JobSpec;

constexpr std::string_view kApiVersion = "lockstep/v1";
constexpr size_t kMaxNameBytes = 128;

constexpr double kNoLimit = std::numeric_limits<double>::max();

struct Bounds {
  std::string_view key;
  double least;
  double most;
  bool least_excluded = false;
  bool most_excluded = false;
};

constexpr Bounds kBounds[] = {
    {"model.lora.rank", 1, kMaxLoraRank},
    {"model.lora.alpha", 0, 1e6, true},
    {"data.sequence_length", 1, kNoLimit},
    {"data.validation_fraction", 0, 0.5},
    {"training.steps", 1, 1e9},
    {"training.epochs", 0, 1e6, true},
    {"training.global_batch_size", 1, kNoLimit},
    {"training.micro_batch_size", 1, kNoLimit},
    {"training.max_grad_norm", 0, kNoLimit},
    {"training.router_balance", 0, 1e3},
    {"training.dpo.beta", 0, 1e3, true},
    {"training.dpo.sft_weight", 0, 1e3},
    {"training.orpo.beta", 0, 1e3, true},
    {"training.simpo.beta", 0, 1e3, true},
    {"training.simpo.gamma", 0, 1e3},
    {"training.policy.clip_low", 0, 1},
    {"training.policy.clip_high", 0, 1e30},
    {"training.policy.keep_weights", 1, 1e9},
    {"training.policy.idle_minutes", 0, 1e6},
    {"training.distill.temperature", 1e-2, 1e2},
    {"training.distill.weight", 0, 1},
    {"training.loss_scale.initial", 1, 1e30},
    {"training.loss_scale.growth_steps", 1, kNoLimit},
    {"optimizer.adamw.learning_rate", 0, kNoLimit},
    {"optimizer.adamw.beta1", 0, 1, false, true},
    {"optimizer.adamw.beta2", 0, 1, false, true},
    {"optimizer.adamw.epsilon", 1e-30, kNoLimit},
    {"optimizer.adamw.weight_decay", 0, kNoLimit},
    {"schedule.warmup_steps", 0, kNoLimit},
    {"schedule.warmup_fraction", 0, 1},
    {"schedule.final_fraction", 0, 1},
    {"schedule.decay_steps", 1, kNoLimit},
    {"resources.workers", 1, kMaxWorkers},
    {"resources.min_workers", 1, kMaxWorkers},
    {"resources.threads", 1, 1024},
    {"resources.max_restarts", 0, kNoLimit},
    {"resources.max_hours", 0, 1e6, true},
    {"tuning.bucket_mib", 0, 1e6, true},
    {"tuning.shard_group", 1, kMaxWorkers},
    {"tuning.context_parallel", 1, kMaxWorkers},
    {"tuning.tile_tokens", 0, kNoLimit},
    {"checkpoint.every_steps", 0, kNoLimit},
    {"checkpoint.every_minutes", 0, 1e6},
    {"checkpoint.keep", 1, kNoLimit},
    {"checkpoint.every_epochs", 0, 1e6},
    {"checkpoint.keep_best", 0, kNoLimit},
    {"evaluation.every_steps", 0, kNoLimit},
    {"evaluation.every_epochs", 0, 1e6},
    {"evaluation.patience", 1, kNoLimit},
    {"branch_from.step", 1, kNoLimit},
    {"evaluation.max_sequences", 1, kNoLimit},
};

absl::Status CheckBounds(const JobSpec& spec) {
  const std::map<std::string, std::string> values = Flatten(spec, "");
  for (const Bounds& bounds : kBounds) {
    const auto found = values.find(std::string(bounds.key));
    if (found == values.end()) continue;
    const double value = std::strtod(found->second.c_str(), nullptr);
    if ((bounds.least_excluded ? value > bounds.least
                               : value >= bounds.least) &&
        (bounds.most_excluded ? value < bounds.most : value <= bounds.most)) {
      continue;
    }
    std::string rule = fmt::format(
        "{} {}", bounds.least_excluded ? "above" : "at least", bounds.least);
    if (bounds.most != kNoLimit) {
      rule +=
          fmt::format(" and {} {}", bounds.most_excluded ? "below" : "at most",
                      bounds.most);
    }
    return InvalidArgument("{} is {}, but must be {}.", bounds.key,
                           found->second, rule);
  }
  return absl::OkStatus();
}

absl::Status CheckTilesAndOffload(const v1::TuningSpec& tuning) {
  // FP8's operands need it, and every kernel's rows then start aligned.
  constexpr int kTileMultiple = 16;
  if (tuning.tile_tokens() % kTileMultiple != 0)
    return InvalidArgument(
        "tuning.tile_tokens is {}, but must be a multiple of {}, such as "
        "16384.",
        tuning.tile_tokens(), kTileMultiple);
  const bool offloads = tuning.offload() == v1::TuningSpec::OFFLOAD_ACTIVATIONS;
  if ((!offloads && tuning.tile_tokens() == 0) ||
      tuning.recompute() == v1::TuningSpec::RECOMPUTE_UNSPECIFIED ||
      tuning.recompute() == v1::TuningSpec::RECOMPUTE_BLOCKS)
    return absl::OkStatus();
  return InvalidArgument(
      "tuning.{} needs `recompute: blocks`, but that is {}. Remove one of "
      "them.",
      offloads ? "offload" : "tile_tokens", SpellEnum(tuning.recompute()));
}

absl::Status CheckContextParallel(const JobSpec& spec) {
  if (!spec.tuning().has_context_parallel()) return absl::OkStatus();
  const int degree = spec.tuning().context_parallel();
  for (const auto& [key, workers] :
       {std::pair{"workers", spec.resources().workers()},
        {"min_workers", spec.resources().min_workers()}}) {
    if (workers % degree == 0) continue;
    return InvalidArgument(
        "tuning.context_parallel is {}, but must divide resources.{}, {}. Set "
        "that to {}, or remove the degree, which the plan then chooses.",
        degree, key, workers, workers - workers % degree + degree);
  }
  return absl::OkStatus();
}

absl::Status CheckTuning(const JobSpec& spec) {
  RETURN_IF_ERROR(CheckContextParallel(spec));
  const v1::TuningSpec& tuning = spec.tuning();
  RETURN_IF_ERROR(CheckTilesAndOffload(tuning));
  if (!tuning.has_shard_group()) return absl::OkStatus();
  if (tuning.sharding() == v1::TuningSpec::SHARDING_NONE)
    return InvalidArgument(
        "tuning.shard_group has no meaning with `sharding: none`. Remove one "
        "of them.");
  const int workers = spec.resources().workers();
  if (workers > tuning.shard_group() && workers % tuning.shard_group() != 0) {
    return InvalidArgument(
        "tuning.shard_group is {}, but must divide resources.workers, {}.",
        tuning.shard_group(), workers);
  }
  return absl::OkStatus();
}

absl::Status CheckPreferenceKeys(const JobSpec& spec) {
  const v1::TrainingSpec& training = spec.training();
  for (const auto& [objective, has_keys] :
       {std::pair{v1::TrainingSpec::OBJECTIVE_DPO, training.has_dpo()},
        {v1::TrainingSpec::OBJECTIVE_ORPO, training.has_orpo()},
        {v1::TrainingSpec::OBJECTIVE_SIMPO, training.has_simpo()}}) {
    if (!has_keys || training.objective() == objective) continue;
    return InvalidArgument(
        "training.{0} applies only with `objective: {0}`. Add that, or remove "
        "it.",
        SpellEnum(objective));
  }
  if (!HoldsPairs(spec) || spec.data().packing()) return absl::OkStatus();
  return InvalidArgument(
      "data.packing is false, but under {} it changes no step: a batch counts "
      "pairs. Remove it.",
      SpellEnum(training.objective()));
}

absl::Status CheckValidation(const JobSpec& spec) {
  const bool has_files = !spec.data().validation().empty();
  const bool holds_out = spec.data().validation_fraction() > 0;
  if (has_files && holds_out) {
    return InvalidArgument(
        "data.validation_fraction and data.validation are both set. Keep one.");
  }
  const v1::EvaluationSpec& evaluation = spec.evaluation();
  for (const auto& [key, is_on] :
       {std::pair{"checkpoint.keep_best", spec.checkpoint().keep_best() > 0},
        {"evaluation.patience", evaluation.has_patience()},
        {"evaluation.at_start", evaluation.at_start()}}) {
    if (is_on && !has_files && !holds_out)
      return InvalidArgument(
          "{} needs validation data. Add data.validation or "
          "data.validation_fraction.",
          key);
  }
  return absl::OkStatus();
}

absl::Status CheckConsistent(const JobSpec& spec) {
  if (spec.api_version() != kApiVersion) {
    return InvalidArgument("api_version is \"{}\", but this release reads {}.",
                           spec.api_version(), kApiVersion);
  }
  if (spec.name().size() > kMaxNameBytes ||
      std::ranges::any_of(
          spec.name(), [](unsigned char c) { return c < ' ' || c == 0x7F; })) {
    return InvalidArgument(
        "name must be one line of at most {} bytes. Shorten it.",
        kMaxNameBytes);
  }
  if (spec.training().has_steps() == spec.training().has_epochs()) {
    return InvalidArgument(
        "training needs one of `steps` and `epochs`, and has {}.",
        spec.training().has_steps() ? "both" : "neither");
  }
  if (spec.schedule().has_decay_steps() &&
      spec.schedule().kind() != v1::ScheduleSpec::KIND_WSD) {
    return InvalidArgument(
        "schedule.decay_steps applies only to `kind: wsd`. Remove it.");
  }
  if (spec.schedule().has_warmup_steps() &&
      spec.schedule().has_warmup_fraction())
    return InvalidArgument(
        "schedule.warmup_steps and schedule.warmup_fraction are both set. Keep "
        "one.");
  RETURN_IF_ERROR(CheckPreferenceKeys(spec));
  RETURN_IF_ERROR(CheckDistillKeys(spec.training()));
  RETURN_IF_ERROR(CheckTuning(spec));
  if (!ExportsMergedModel(spec) && !spec.model().has_lora() &&
      spec.model().adapter().empty())
    return InvalidArgument(
        "export.merged is false, but the job has no adapter, so it would "
        "export nothing. Remove it, or add model.lora.");
  if (!spec.model().adapter().empty())
    RETURN_IF_ERROR(CheckAbsolute("model.adapter", spec.model().adapter()));
  if (spec.resources().min_workers() > spec.resources().workers()) {
    return InvalidArgument(
        "resources.min_workers is {}, but must be at most resources.workers, "
        "{}.",
        spec.resources().min_workers(), spec.resources().workers());
  }
  if (spec.data().train().empty() && !TakesRollouts(spec))
    return InvalidArgument(
        "data.train is missing. List the files to train on.");
  RETURN_IF_ERROR(CheckValidation(spec));
  if (spec.has_branch_from())
    RETURN_IF_ERROR(CheckAbsolute("branch_from.output_dir",
                                  spec.branch_from().output_dir()));
  RETURN_IF_ERROR(CheckAbsolute("output_dir", spec.output_dir()));
  if (PathExists(spec.output_dir()) && !IsFolder(spec.output_dir())) {
    return InvalidArgument("output_dir is {}, which is a file. Name a folder.",
                           spec.output_dir());
  }
  return absl::OkStatus();
}

// The data's paths are checked as they are expanded.
absl::Status CheckAllowed(const JobSpec& spec, const AllowedPaths& allowed) {
  const std::string& model = spec.model().path();
  const std::string& adapter = spec.model().adapter();
  const std::string& tokenizer = spec.data().tokenizer();
  const std::string& teacher = spec.training().distill().teacher().path();
  for (const auto& [key, path] :
       {std::pair{"output_dir", spec.output_dir()},
        {"branch_from.output_dir", spec.branch_from().output_dir()},
        {"model.path", model},
        {"model.path", JoinPath(model, "config.json")},
        {"model.path", JoinPath(model, "tokenizer.json")},
        {"model.adapter", adapter},
        {"model.adapter", JoinPath(adapter, kPeftConfigName)},
        {"model.adapter", JoinPath(adapter, kPeftWeightsName)},
        {"model.adapter", JoinPath(adapter, "tokenizer.json")},
        {kTeacherPathKey, teacher},
        {kTeacherPathKey, JoinPath(teacher, "config.json")},
        {kTeacherPathKey, JoinPath(teacher, "tokenizer.json")},
        {"data.tokenizer", tokenizer},
        {"data.tokenizer", JoinPath(tokenizer, "tokenizer.json")},
        {"data.chat_template", spec.data().chat_template()}}) {
    if (!IsAbsolutePath(path)) continue;
    RETURN_IF_ERROR(CheckAbsolute(key, path));
    RETURN_IF_ERROR(WithContext(key, allowed.Check(path)));
  }
  // Or a wrong bucket would look like a new folder, until the job began.
  if (IsBucketPath(spec.output_dir()))
    return WithContext(
        "output_dir", InBucket(&Buckets::IsFolder, spec.output_dir()).status());
  return absl::OkStatus();
}

absl::StatusOr<ModelConfig> ReadHubConfig(
    const std::string& repo, const std::function<bool()>& cancelled,
    Resolution& resolution) {
  ASSIGN_OR_RETURN(
      const std::string folder,
      DownloadModel(repo, {.weights = false, .cancelled = cancelled}));
  // A snapshot is named for its commit, which every node must then use.
  resolution.job.set_hub_snapshot(PinnedName(repo, folder));
  resolution.model_dir = folder;
  return ReadModelConfig(folder);
}

absl::StatusOr<ModelConfig> ResolveModel(const std::function<bool()>& cancelled,
                                         Resolution& resolution) {
  v1::ModelSpec& model = *resolution.job.mutable_spec()->mutable_model();
  resolution.model_dir = model.path();
  const bool preset = !model.preset().empty();
  const bool hub = !model.hub().empty();
  const int given = int{preset} + int{hub} + int{!model.path().empty()};
  if (given != 1) {
    return InvalidArgument(
        "model needs one of `path`, `hub` and `preset`, and has {}.", given);
  }
  if (model.init() == v1::ModelSpec::INIT_UNSPECIFIED) {
    model.set_init(preset ? v1::ModelSpec::INIT_RANDOM
                          : v1::ModelSpec::INIT_PRETRAINED);
  }
  if (preset && model.init() == v1::ModelSpec::INIT_PRETRAINED) {
    return InvalidArgument(
        "model.init is pretrained, but a preset has no weights. Use random, or "
        "set model.path or model.hub.");
  }
  if (preset) return AtKey("model.preset", PresetConfig(model.preset()));
  if (hub)
    return AtKey("model.hub",
                 ReadHubConfig(model.hub(), cancelled, resolution));
  RETURN_IF_ERROR(CheckAbsolute("model.path", model.path()));
  RETURN_IF_ERROR(WithContext("model.path", CheckNotAdapterOnly(model.path())));
  return AtKey("model.path", ReadModelConfig(model.path()));
}

absl::Status CheckTextFiles(const v1::DataSpec& data) {
  if (!data.tokenizer().empty() && data.tokenizer() != "bytes") {
    RETURN_IF_ERROR(CheckAbsolute("data.tokenizer", data.tokenizer()));
    if (!PathExists(JoinPath(data.tokenizer(), "tokenizer.json"))) {
      return InvalidArgument(
          "data.tokenizer is {}, which holds no tokenizer.json. Name a folder "
          "that does, or `bytes`.",
          data.tokenizer());
    }
  }
  const std::string& chat_template = data.chat_template();
  if (!chat_template.empty() && chat_template != "chatml" &&
      chat_template != "plain" &&
      !(IsAbsolutePath(chat_template) && PathExists(chat_template))) {
    return InvalidArgument(
        "data.chat_template is {}, which does not exist. Name a .jinja file, "
        "`chatml` or `plain`.",
        chat_template);
  }
  return absl::OkStatus();
}

std::string DefaultName(const std::string& output_dir) {
  const std::string name = OneLine(FileName(output_dir));
  return name.size() <= kMaxNameBytes ? name : Excerpt(name, kMaxNameBytes - 3);
}

// Random weights have learned no length, and RoPE has no table that would limit
// it. Scalings that are reckoned from the positions must keep theirs.
ModelConfig WithPositionsFor(const JobSpec& spec, ModelConfig config) {
  const int length = spec.data().sequence_length();
  if (spec.model().init() != v1::ModelSpec::INIT_RANDOM ||
      Architecture::Of(config.shape).ropes.empty() ||
      length <= config.shape.max_positions())
    return config;
  Json keys =
      ParseJsonObject(config.json, "config.json").value_or(Json::object());
  keys["max_position_embeddings"] = length;
  absl::StatusOr<ModelConfig> longer =
      ParseModelConfig(keys.dump(), "config.json");
  v1::ModelShape wanted = config.shape;
  wanted.set_max_positions(length);
  if (longer.ok() && Flatten(longer->shape, "") == Flatten(wanted, ""))
    return *std::move(longer);
  return config;
}

absl::Status ResolveBatch(const v1::ModelShape& shape, JobSpec& spec) {
  v1::DataSpec& data = *spec.mutable_data();
  if (!data.has_sequence_length())
    data.set_sequence_length(DefaultSequenceLength(shape));
  if (data.sequence_length() > shape.max_positions()) {
    const v1::ModelSpec& model = spec.model();
    return InvalidArgument(
        "data.sequence_length is {}, but {} has {} positions. Set it to {} or "
        "less.{}",
        data.sequence_length(), model.path() + model.hub() + model.preset(),
        shape.max_positions(), shape.max_positions(),
        !Architecture::Of(shape).ropes.empty()
            ? " To extend the model, raise max_position_embeddings or add "
              "rope_scaling in its config.json."
            : "");
  }
  const int batch = spec.training().global_batch_size();
  if (int64_t{batch} * data.sequence_length() > kMaxTokensPerStep) {
    return InvalidArgument(
        "training.global_batch_size is {}, but a step may have {} tokens. Set "
        "it to {} or less.",
        batch, kMaxTokensPerStep, kMaxTokensPerStep / data.sequence_length());
  }
  return absl::OkStatus();
}

// All that needs no file to be read.
absl::StatusOr<Resolution> ResolveKeys(const JobSpec& spec,
                                       const AllowedPaths& allowed) {
  RETURN_IF_ERROR(CheckAllKnown(spec));
  RETURN_IF_ERROR(CheckAllowed(spec, allowed));
  const JobSpec given = WithRecordedSettings(spec);
  Resolution resolution;
  v1::ResolvedJob& job = resolution.job;
  RETURN_IF_ERROR(CheckPolicyKeys(spec));
  const bool has_data = !TakesRollouts(spec);
  job.set_chooses_length(has_data && !given.data().has_sequence_length());
  job.set_chooses_batch(has_data && !given.training().has_global_batch_size());
  job.set_chooses_packing(job.chooses_batch() && !given.data().has_packing());
  JobSpec& resolved = *job.mutable_spec() = DefaultsFor(given);
  resolved.set_api_version(std::string(kApiVersion));
  resolved.MergeFrom(given);
  RETURN_IF_ERROR(CheckBounds(resolved));
  RETURN_IF_ERROR(CheckConsistent(resolved));
  if (resolved.name().empty())
    resolved.set_name(DefaultName(resolved.output_dir()));
  return resolution;
}

}  // namespace

int DefaultSequenceLength(const v1::ModelShape& shape) {
  return std::min(kUsualSequenceLength, shape.max_positions());
}

namespace {

absl::StatusOr<Resolution> ResolveWholeJob(
    const JobSpec& spec, ResolveFor purpose, const AllowedPaths& allowed,
    const std::function<bool()>& cancelled) {
  ASSIGN_OR_RETURN(Resolution resolution, ResolveKeys(spec, allowed));
  JobSpec& resolved = *resolution.job.mutable_spec();
  ASSIGN_OR_RETURN(ModelConfig config, ResolveModel(cancelled, resolution));
  config = WithPositionsFor(resolved, std::move(config));
  RETURN_IF_ERROR(ResolveBatch(config.shape, resolved));
  if (TakesRollouts(spec)) RETURN_IF_ERROR(ResolvePolicyBatch(spec, resolved));
  if (!config.shape.wrapper().empty() &&
      resolved.model().init() == v1::ModelSpec::INIT_RANDOM)
    return InvalidArgument(
        "model.init is random, but the model has a vision tower, which "
        "Lockstep can only copy. Make its config.json's text_config a "
        "config.json of its own.");
  if (purpose == ResolveFor::kTraining) {
    RETURN_IF_ERROR(CheckTextFiles(resolved.data()));
    RETURN_IF_ERROR(ResolveBranch(resolved));
    RETURN_IF_ERROR(ResolveSources(resolution, allowed, cancelled));
    TakeParentsSize(spec, resolution.job);
  }

  if (config.asks_for_dropout) {
    resolution.notices.emplace_back(
        "The model's config.json asks for dropout; Lockstep trains without "
        "it.");
  }
  *resolution.job.mutable_shape() = config.shape;
  resolution.job.set_model_config(config.json);
  FitRateToShape(spec, resolution.job);
  RETURN_IF_ERROR(ResolveTeacher(cancelled, resolution));
  RETURN_IF_ERROR(ResolvePrecision(resolution.job));
  RETURN_IF_ERROR(ResolveExperts(resolution));
  RETURN_IF_ERROR(ResolveAdaptation(resolution));
  return resolution;
}

// A file that a store would not show must not pass for one that is not there.
absl::StatusOr<Resolution> ReportingBucketErrors(
    const std::function<absl::StatusOr<Resolution>()>& resolve) {
  WithKeptBucketError(absl::OkStatus()).IgnoreError();  // An earlier job's.
  absl::StatusOr<Resolution> resolution = resolve();
  RETURN_IF_ERROR(WithKeptBucketError(resolution.status()));
  return resolution;
}

}  // namespace

absl::StatusOr<Resolution> ResolveJob(const JobSpec& spec, ResolveFor purpose,
                                      const AllowedPaths& allowed,
                                      const std::function<bool()>& cancelled) {
  return ReportingBucketErrors(
      [&] { return ResolveWholeJob(spec, purpose, allowed, cancelled); });
}

absl::StatusOr<Resolution> ResolveWithoutModel(
    const JobSpec& spec, const AllowedPaths& allowed,
    const std::function<bool()>& cancelled) {
  return ReportingBucketErrors([&]() -> absl::StatusOr<Resolution> {
    ASSIGN_OR_RETURN(Resolution resolution, ResolveKeys(spec, allowed));
    RETURN_IF_ERROR(ResolveSources(resolution, allowed, cancelled));
    return resolution;
  });
}

absl::StatusOr<Resolution> ResolveJobFile(const JobFile& file,
                                          ResolveFor purpose) {
  absl::StatusOr<Resolution> resolution = ResolveJob(file.spec(), purpose);
  if (!resolution.ok()) return file.Locate(resolution.status());
  return resolution;
}

}  // namespace lockstep
