#include "config/resolve.h"

#include <algorithm>
#include <limits>

#include "base/arithmetic.h"
#include "base/file.h"
#include "base/file_pattern.h"
#include "config/hf_config.h"
#include "config/presets.h"
#include "config/spec_fields.h"

namespace lockstep {
namespace {

using v1::JobSpec;

constexpr std::string_view kApiVersion = "lockstep/v1";
constexpr size_t kMaxNameBytes = 128;
constexpr int kMaxFiles = 10'000;
constexpr int64_t kMaxTokensPerStep = int64_t{1} << 28;
constexpr double kNoLimit = std::numeric_limits<double>::max();

absl::Status AtKey(std::string_view key, const absl::Status& status) {
  return status.ok() ? status
                     : InvalidArgument("{}: {}", key, MessageOf(status));
}

absl::Status CheckAbsolute(std::string_view key, const std::string& path) {
  if (path.empty()) return InvalidArgument("{} is missing. Add it.", key);
  if (path.starts_with('/') && path.find('\0') == std::string::npos)
    return absl::OkStatus();
  return InvalidArgument("{} is \"{}\", but the API needs an absolute path.",
                         key, path);
}

// Everything with a fixed default. A job's own values are merged over it.
JobSpec FixedDefaults() {
  JobSpec spec;
  spec.set_api_version(std::string(kApiVersion));
  spec.mutable_data()->set_shuffle(true);
  v1::TrainingSpec& training = *spec.mutable_training();
  training.set_global_batch_size(8);
  training.set_precision(v1::TrainingSpec::PRECISION_BF16);
  training.set_max_grad_norm(1);
  training.set_seed(1);
  training.mutable_loss_scale()->set_initial(65536);
  training.mutable_loss_scale()->set_growth_steps(2000);
  v1::OptimizerSpec::AdamW& adamw = *spec.mutable_optimizer()->mutable_adamw();
  adamw.set_learning_rate(3e-4);
  adamw.set_beta1(0.9);
  adamw.set_beta2(0.95);
  adamw.set_epsilon(1e-8);
  adamw.set_weight_decay(0.1);
  spec.mutable_schedule()->set_kind(v1::ScheduleSpec::KIND_COSINE);
  spec.mutable_schedule()->set_warmup_steps(0);
  spec.mutable_schedule()->set_final_fraction(0);
  spec.mutable_resources()->set_device(v1::ResourcesSpec::DEVICE_AUTO);
  spec.mutable_resources()->set_workers(1);
  spec.mutable_resources()->set_priority(0);
  v1::TuningSpec& tuning = *spec.mutable_tuning();
  tuning.set_sharding(v1::TuningSpec::SHARDING_NONE);
  tuning.set_recompute(v1::TuningSpec::RECOMPUTE_NONE);
  tuning.set_overlap(true);
  tuning.set_bucket_mib(25);
  tuning.set_reduce_dtype(v1::TuningSpec::REDUCE_DTYPE_FP32);
  tuning.set_algorithm(v1::TuningSpec::ALGORITHM_RING);
  spec.mutable_checkpoint()->set_every_steps(200);
  spec.mutable_checkpoint()->set_keep(3);
  spec.mutable_evaluation()->set_every_steps(100);
  return spec;
}

struct Bounds {
  std::string_view key;
  double least;
  double most;
  bool least_excluded = false;
  bool most_excluded = false;
};

constexpr Bounds kBounds[] = {
    {"data.sequence_length", 1, kNoLimit},
    {"training.steps", 1, 1e9},
    {"training.epochs", 0, 1e6, true},
    {"training.global_batch_size", 1, kNoLimit},
    {"training.micro_batch_size", 1, kNoLimit},
    {"training.max_grad_norm", 0, kNoLimit},
    {"training.loss_scale.initial", 1, 1e30},
    {"training.loss_scale.growth_steps", 1, kNoLimit},
    {"optimizer.adamw.learning_rate", 0, kNoLimit},
    {"optimizer.adamw.beta1", 0, 1, false, true},
    {"optimizer.adamw.beta2", 0, 1, false, true},
    {"optimizer.adamw.epsilon", 1e-30, kNoLimit},
    {"optimizer.adamw.weight_decay", 0, kNoLimit},
    {"schedule.warmup_steps", 0, kNoLimit},
    {"schedule.final_fraction", 0, 1},
    {"schedule.decay_steps", 1, kNoLimit},
    {"resources.workers", 1, kMaxWorkers},
    {"resources.min_workers", 1, kMaxWorkers},
    {"resources.threads", 1, 1024},
    {"resources.max_restarts", 0, kNoLimit},
    {"tuning.bucket_mib", 0, 1e6, true},
    {"checkpoint.every_steps", 0, kNoLimit},
    {"checkpoint.keep", 1, kNoLimit},
    {"evaluation.every_steps", 0, kNoLimit},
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
  if (spec.resources().min_workers() > spec.resources().workers()) {
    return InvalidArgument(
        "resources.min_workers is {}, but must be at most resources.workers, "
        "{}.",
        spec.resources().min_workers(), spec.resources().workers());
  }
  if (spec.data().train().empty())
    return InvalidArgument(
        "data.train is missing. List the files to train on.");
  RETURN_IF_ERROR(CheckAbsolute("output_dir", spec.output_dir()));
  if (PathExists(spec.output_dir()) && !IsFolder(spec.output_dir())) {
    return InvalidArgument("output_dir is {}, which is a file. Name a folder.",
                           spec.output_dir());
  }
  return absl::OkStatus();
}

absl::Status CheckSupported(const JobSpec& spec,
                            std::vector<std::string>& notices) {
  if (!spec.model().hub().empty()) {
    return InvalidArgument(
        "model.hub is not supported yet. Download the model, and set "
        "model.path to its folder.");
  }
  if (spec.resources().device() == v1::ResourcesSpec::DEVICE_CUDA) {
    return InvalidArgument(
        "resources.device is cuda, but this release has only the CPU back end. "
        "Use cpu or auto.");
  }
  if (spec.tuning().sharding() != v1::TuningSpec::SHARDING_NONE) {
    return InvalidArgument(
        "tuning.sharding is {}, which is not supported yet. Use none.",
        SpellEnum(spec.tuning().sharding()));
  }
  if (spec.resources().has_min_workers()) {
    notices.emplace_back(
        "resources.min_workers has no effect yet: the job waits for all its "
        "workers.");
  }
  if (spec.resources().max_restarts() > 0) {
    notices.emplace_back(
        "resources.max_restarts has no effect yet: start a failed job again to "
        "resume it.");
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelConfig> ResolveModel(v1::ModelSpec& model) {
  if (model.path().empty() == model.preset().empty()) {
    return InvalidArgument(
        "model needs one of `path` and `preset`, and has {}.",
        model.path().empty() ? "neither" : "both");
  }
  const bool preset = !model.preset().empty();
  if (model.init() == v1::ModelSpec::INIT_UNSPECIFIED) {
    model.set_init(preset ? v1::ModelSpec::INIT_RANDOM
                          : v1::ModelSpec::INIT_PRETRAINED);
  }
  if (preset && model.init() == v1::ModelSpec::INIT_PRETRAINED) {
    return InvalidArgument(
        "model.init is pretrained, but a preset has no weights. Use random, or "
        "set model.path.");
  }
  if (!preset) RETURN_IF_ERROR(CheckAbsolute("model.path", model.path()));
  auto config =
      preset ? PresetConfig(model.preset()) : ReadModelConfig(model.path());
  RETURN_IF_ERROR(
      AtKey(preset ? "model.preset" : "model.path", config.status()));
  return config;
}

absl::Status ExpandSources(
    std::string_view key,
    google::protobuf::RepeatedPtrField<v1::DataSource>& sources) {
  google::protobuf::RepeatedPtrField<v1::DataSource> files;
  for (int i = 0; i < sources.size(); ++i) {
    const v1::DataSource& source = sources[i];
    const std::string item = fmt::format("{}[{}]", key, i);
    RETURN_IF_ERROR(CheckAbsolute(item + ".path", source.path()));
    if (source.has_weight() && source.weight() != 1) {
      return InvalidArgument(
          "{}.weight is {}, but mixtures are not supported yet. To repeat a "
          "file, list it again.",
          item, source.weight());
    }
    const auto paths =
        ExpandFilePattern(source.path(), kMaxFiles - files.size());
    RETURN_IF_ERROR(AtKey(item, paths.status()));
    for (const std::string& path : *paths) {
      v1::DataSource& file = *files.Add();
      file.set_path(path);
      file.set_format(source.format() == v1::DataSource::FORMAT_UNSPECIFIED
                          ? v1::DataSource::FORMAT_AUTO
                          : source.format());
    }
  }
  sources.Swap(&files);
  return absl::OkStatus();
}

absl::Status ResolveData(const v1::ModelShape& shape, JobSpec& spec) {
  v1::DataSpec& data = *spec.mutable_data();
  if (!data.has_sequence_length())
    data.set_sequence_length(DefaultSequenceLength(shape));
  if (data.sequence_length() > shape.max_positions()) {
    return InvalidArgument(
        "data.sequence_length is {}, but {}{} has {} positions. Set it to {} "
        "or less.",
        data.sequence_length(), spec.model().path(), spec.model().preset(),
        shape.max_positions(), shape.max_positions());
  }
  if (!data.tokenizer().empty() && data.tokenizer() != "bytes") {
    RETURN_IF_ERROR(CheckAbsolute("data.tokenizer", data.tokenizer()));
    if (!PathExists(JoinPath(data.tokenizer(), "tokenizer.json"))) {
      return InvalidArgument(
          "data.tokenizer is {}, which holds no tokenizer.json. Name a folder "
          "that does, or `bytes`.",
          data.tokenizer());
    }
  }
  RETURN_IF_ERROR(ExpandSources("data.train", *data.mutable_train()));
  return ExpandSources("data.validation", *data.mutable_validation());
}

absl::Status ResolveBatch(JobSpec& spec) {
  v1::TrainingSpec& training = *spec.mutable_training();
  const int length = spec.data().sequence_length();
  if (int64_t{training.global_batch_size()} * length > kMaxTokensPerStep) {
    return InvalidArgument(
        "training.global_batch_size is {}, but a step may have {} tokens. Set "
        "it to {} or less.",
        training.global_batch_size(), kMaxTokensPerStep,
        kMaxTokensPerStep / length);
  }
  const int64_t share =
      CeilDiv(training.global_batch_size(), spec.resources().workers());
  const int limit = training.has_micro_batch_size()
                        ? training.micro_batch_size()
                        : DefaultMicroBatchSize(length);
  // As many micro-batches as the limit needs, evenly filled.
  training.set_micro_batch_size(
      static_cast<int>(CeilDiv(share, CeilDiv(share, limit))));
  return absl::OkStatus();
}

}  // namespace

int DefaultSequenceLength(const v1::ModelShape& shape) {
  return std::min(1024, shape.max_positions());
}

int DefaultMicroBatchSize(int sequence_length) {
  return std::max(1, 2048 / sequence_length);
}

absl::StatusOr<Resolution> ResolveJob(const JobSpec& spec) {
  RETURN_IF_ERROR(CheckAllKnown(spec));
  Resolution resolution;
  JobSpec& resolved = *resolution.job.mutable_spec() = FixedDefaults();
  resolved.MergeFrom(spec);
  RETURN_IF_ERROR(CheckBounds(resolved));
  RETURN_IF_ERROR(CheckSupported(resolved, resolution.notices));
  ASSIGN_OR_RETURN(const ModelConfig config,
                   ResolveModel(*resolved.mutable_model()));
  RETURN_IF_ERROR(CheckConsistent(resolved));
  RETURN_IF_ERROR(ResolveData(config.shape, resolved));
  RETURN_IF_ERROR(ResolveBatch(resolved));
  if (resolved.name().empty())
    resolved.set_name(FileName(resolved.output_dir()));
  if (config.asks_for_dropout) {
    resolution.notices.emplace_back(
        "The model's config.json asks for dropout; Lockstep trains without "
        "it.");
  }
  *resolution.job.mutable_shape() = config.shape;
  resolution.job.set_model_config(config.json);
  return resolution;
}

}  // namespace lockstep
