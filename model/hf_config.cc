#include "model/hf_config.h"

#include <algorithm>
#include <map>

#include "base/file.h"
#include "base/json.h"
#include "base/mxfp4.h"
#include "base/text.h"
#include "base/text_decoder.h"
#include "model/family.h"

namespace lockstep {
namespace {

using v1::ModelShape;

constexpr int64_t kMaxConfigBytes = 1 << 20;
constexpr double kMaxParameters = 1e13;

void RefuseFamily(const ConfigKeys& keys) {
  std::vector<std::string> names;
  for (const Family& known : Families()) {
    names.push_back(known.model_type);
    if (!known.wrapper_type.empty()) names.push_back(known.wrapper_type);
  }
  const ConfigKeys model =
      keys["text_config"].is_object() ? keys.Child("text_config") : keys;
  std::string reason;
  if (model["num_experts"] > 0 || model["num_local_experts"] > 0 ||
      model["n_routed_experts"] > 0)
    reason = "this mixture of experts is not supported: ";
  if (!model["linear_num_value_heads"].is_null())
    reason = "this kind of linear attention is not supported: ";
  keys.Refuse("model_type", reason + "it must be " + ListAlternatives(names));
}

void ReadLanguageModel(const Family& family, const ConfigKeys& keys,
                       ModelConfig& config) {
  config.shape.set_family(family.model_type);
  config.shape.set_initializer_range(keys.Number("initializer_range", 0.02));
  family.read_config(keys, config);
}

void ReadQuantization(const Family& family, const ConfigKeys& keys,
                      ModelShape& shape) {
  constexpr const char* kKey = "quantization_config";
  if (keys[kKey].is_null()) return;
  if (family.modules.experts_form != Module::Form::kFusedExperts ||
      keys.Child(kKey)["quant_method"] != "mxfp4") {
    const ConfigKeys own = keys.Child(kKey);
    const bool has_method = !own["quant_method"].is_null();
    return (has_method ? own : keys)
        .Refuse(has_method ? "quant_method" : kKey,
                "the only \"quantization_config\" that Lockstep reads is "
                "gpt-oss's mxfp4. Use the original, unquantized model");
  }
  if (shape.width() % kMxfp4Block != 0 ||
      shape.experts().width() % kMxfp4Block != 0)
    keys.Refuse(kKey, fmt::format("MXFP4 needs \"hidden_size\" and "
                                  "\"intermediate_size\" to be multiples of {}",
                                  kMxfp4Block));
  shape.mutable_experts()->set_in_mxfp4(true);
}

void ReadConfig(const ConfigKeys& keys, ModelConfig& config) {
  const std::string type = keys.Text("model_type", "");
  const auto family =
      std::ranges::find_if(Families(), [&](const Family& known) {
        return !type.empty() &&
               (known.model_type == type || known.wrapper_type == type);
      });
  if (family == Families().end()) return RefuseFamily(keys);
  const bool is_wrapped = type == family->wrapper_type;
  keys.RequireDefault("architectures",
                      Json::array({is_wrapped ? family->wrapper_architecture
                                              : family->architecture}));
  if (!is_wrapped) ReadLanguageModel(*family, keys, config);
  ReadQuantization(*family, keys, config.shape);
  if (!is_wrapped) return;
  if (!keys["text_config"].is_object())
    keys.Refuse("text_config", "it must describe the language model");
  keys.Child("text_config").RequireDefault("model_type", family->model_type);
  ReadLanguageModel(*family, keys.Child("text_config"), config);
  config.shape.set_wrapper(type);
  config.shape.set_tied_head(
      keys.Flag("tie_word_embeddings", config.shape.tied_head()));
}

// An upper bound in floating point, which shows that integers will not
// overflow.
double RoughParameterCount(const ModelShape& shape) {
  const ModelShape::GatedDelta& delta = shape.gated_delta();
  const double block =
      5.0 * shape.heads() *
          std::max(shape.head_size(), shape.global_head_size()) +
      3.0 * shape.borrowing_mlp_width() +
      (3.0 + shape.vocab_size() / static_cast<double>(shape.width())) *
          shape.per_layer_input_width() +
      5.0 * delta.value_heads() *
          std::max(delta.key_size(), delta.value_size()) +
      3.0 * shape.experts().shared_width() + 3.0 * shape.mlp_width() +
      4.0 * shape.experts().count() * shape.experts().width();
  return shape.width() * (block * shape.layers() + 2.0 * shape.vocab_size() +
                          (shape.has_rope() ? 0 : shape.max_positions()));
}

// Version 4 reads rope_theta and rope_scaling, and version 5 rope_parameters.
// The newer kinds are checked key by key there, so they keep their own keys.
void WriteRope(const ModelShape& shape, Json& json) {
  if (shape.has_gated_delta()) return;  // Only version 5 has that family.
  const ModelShape::Rope& rope = shape.rope();
  if (rope.has_yarn() && !shape.has_window_rope() &&
      Member(json, "rope_scaling").empty() &&
      Member(json, "rope_parameters").is_object()) {
    Json scaling = json["rope_parameters"];
    scaling.erase("rope_theta");
    json["rope_scaling"] = scaling;
    json["rope_theta"] = rope.theta();
  }
  if (shape.has_window_rope() || rope.has_attention_factor() ||
      rope.unrotated() > 0)
    return;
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
  const Family& family = *FindFamily(shape.family());
  const bool is_wrapped = !shape.wrapper().empty();
  object["architectures"] = Json::array(
      {is_wrapped ? family.wrapper_architecture : family.architecture});
  object["dtype"] = object["torch_dtype"] = names.at(dtype);
  object["tie_word_embeddings"] = shape.tied_head();
  Json& model = is_wrapped ? object["text_config"] : object;
  model["tie_word_embeddings"] = shape.tied_head();
  if (shape.has_added_tokens() || shape.adapter_holds_tables()) {
    model["vocab_size"] = shape.vocab_size();
    if (shape.per_layer_input_width() > 0)
      model["vocab_size_per_layer_input"] = shape.vocab_size();
    // A negative id counts from the end, which has moved.
    if (shape.has_padding_token())
      model["pad_token_id"] = shape.padding_token();
  }
  object.erase("quantization_config");
  // Version 5 writes only the second, and version 4's Qwen reads only the
  // first.
  if (shape.has_experts())
    model["num_experts"] = model["num_local_experts"] = shape.experts().count();
  if (shape.has_rope()) {
    WriteRope(shape, model);
  } else {
    model["n_ctx"] = shape.max_positions();  // llama.cpp's converter reads it.
  }
  return object.dump(2) + "\n";
}

}  // namespace lockstep
