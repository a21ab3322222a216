#include "model/hf_config.h"

#include <map>

#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "base/text_decoder.h"
#include "model/family.h"

namespace lockstep {
namespace {

using v1::ModelShape;

constexpr int64_t kMaxConfigBytes = 1 << 20;
constexpr double kMaxParameters = 1e13;

void ReadConfig(const ConfigKeys& keys, ModelConfig& config) {
  const Family* family = FindFamily(keys.Text("model_type", ""));
  if (family == nullptr) {
    std::vector<std::string> names;
    for (const Family& known : Families()) names.push_back(known.model_type);
    return keys.Refuse("model_type", "it must be " + ListAlternatives(names));
  }
  keys.RequireDefault("architectures", Json::array({family->architecture}));
  if (!keys["quantization_config"].is_null()) {
    keys.Refuse("quantization_config",
                "Lockstep needs unquantized weights. Use the original model");
  }
  config.shape.set_family(family->model_type);
  config.shape.set_initializer_range(keys.Number("initializer_range", 0.02));
  family->read_config(keys, config);
}

// An upper bound in floating point, which shows that integers will not
// overflow.
double RoughParameterCount(const ModelShape& shape) {
  const double block =
      4.0 * shape.heads() * shape.head_size() + 3.0 * shape.mlp_width();
  return shape.width() * (block * shape.layers() + 2.0 * shape.vocab_size() +
                          (shape.has_rope() ? 0 : shape.max_positions()));
}

// Version 4 reads rope_theta and rope_scaling, and version 5 rope_parameters.
void WriteRope(const ModelShape::Rope& rope, Json& json) {
  Json parameters = {{"rope_type", "default"}};
  if (rope.original_positions() > 0) {
    parameters = {
        {"rope_type", "llama3"},
        {"factor", rope.factor()},
        {"low_freq_factor", rope.low_frequency_factor()},
        {"high_freq_factor", rope.high_frequency_factor()},
        {"original_max_position_embeddings", rope.original_positions()}};
  } else if (rope.factor() != 1) {
    parameters = {{"rope_type", "linear"}, {"factor", rope.factor()}};
  }
  json["rope_scaling"] =
      parameters["rope_type"] == "default" ? Json() : parameters;
  json["rope_theta"] = parameters["rope_theta"] = rope.theta();
  json["rope_parameters"] = parameters;
}

}  // namespace

absl::StatusOr<ModelConfig> ParseModelConfig(const std::string& json,
                                             const std::string& path) {
  ASSIGN_OR_RETURN(const Json object, ParseJsonObject(json, path));
  ModelConfig config{.json = json};
  absl::Status status;
  ReadConfig(ConfigKeys(object, status), config);
  RETURN_IF_ERROR(WithContext(path, status));
  if (RoughParameterCount(config.shape) > kMaxParameters) {
    return InvalidArgument(
        "{} describes a model of over {:g} parameters. Check its sizes.", path,
        kMaxParameters);
  }
  return config;
}

absl::StatusOr<ModelConfig> ReadModelConfig(const std::string& model_dir) {
  const std::string path = JoinPath(model_dir, "config.json");
  if (!PathExists(path)) {
    return InvalidArgument(
        "{} {}. Name a Hugging Face model folder.", model_dir,
        PathExists(model_dir) ? "holds no config.json" : "does not exist");
  }
  ASSIGN_OR_RETURN(const std::string json, ReadTextFile(path, kMaxConfigBytes));
  return ParseModelConfig(json, path);
}

absl::StatusOr<std::string> ExportModelConfig(const std::string& json,
                                              const ModelShape& shape,
                                              DType dtype) {
  ASSIGN_OR_RETURN(Json object, ParseJsonObject(json, "config.json"));
  const std::map<DType, std::string> names = {{DType::kF32, "float32"},
                                              {DType::kBF16, "bfloat16"},
                                              {DType::kF16, "float16"}};
  object["architectures"] =
      Json::array({FindFamily(shape.family())->architecture});
  object["dtype"] = object["torch_dtype"] = names.at(dtype);
  object["tie_word_embeddings"] = shape.tied_head();
  if (shape.has_added_tokens()) {
    object["vocab_size"] = shape.vocab_size();
    // A negative id counts from the end, which has moved.
    if (shape.has_padding_token())
      object["pad_token_id"] = shape.padding_token();
  }
  if (shape.has_rope()) {
    WriteRope(shape.rope(), object);
  } else {
    object["n_ctx"] = shape.max_positions();  // llama.cpp's converter reads it.
  }
  return object.dump(2) + "\n";
}

}  // namespace lockstep
