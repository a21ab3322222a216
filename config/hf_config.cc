#include "config/hf_config.h"

#include <map>

#include "base/file.h"
#include "base/json.h"
#include "base/text_decoder.h"

namespace lockstep {
namespace {

using v1::ModelShape;

constexpr int64_t kMaxConfigBytes = 1 << 20;
constexpr double kMaxParameters = 1e13;
constexpr int kMaxLayers = 1024;
constexpr int kMaxSize = 1 << 24;

const std::map<std::string, std::string>& ArchitectureByFamily() {
  static const std::map<std::string, std::string> kArchitectures = {
      {"gpt2", "GPT2LMHeadModel"},
      {"llama", "LlamaForCausalLM"},
      {"mistral", "MistralForCausalLM"},
      {"qwen2", "Qwen2ForCausalLM"},
      {"qwen3", "Qwen3ForCausalLM"}};
  return kArchitectures;
}

// Typed access to a JSON object, where a key that is absent or null takes a
// default. After a wrong value it returns defaults, and keeps the first error.
class Keys {
 public:
  Keys(const Json& object, absl::Status& status)
      : object_(object), status_(status) {}

  const Json& operator[](const std::string& key) const {
    return Member(object_, key);
  }
  bool IsExplicitNull(const std::string& key) const {
    return object_.contains(key) && (*this)[key].is_null();
  }
  Keys Child(const std::string& key) const { return {(*this)[key], status_}; }

  void Refuse(const std::string& key, std::string_view reason) const {
    status_.Update(InvalidArgument("\"{}\" is {:.60}, but {}.", key,
                                   (*this)[key].dump(), reason));
  }

  int Integer(const std::string& key, int fallback, int least = 1,
              int most = kMaxSize) const {
    const Json& value = (*this)[key];
    if (value.is_number_integer() && value >= least && value <= most)
      return value;
    if (!value.is_null())
      Refuse(key, fmt::format("it must be a whole number from {} to {}", least,
                              most));
    return fallback;
  }

  double Number(const std::string& key, double fallback) const {
    const Json& value = (*this)[key];
    if (value.is_number() && value >= 0) return value;
    if (!value.is_null()) Refuse(key, "it must be a number, 0 or more");
    return fallback;
  }

  // For a key with no default.
  double Positive(const std::string& key) const {
    const double value = Number(key, 0);
    if (value <= 0) Refuse(key, "it must be a number above 0");
    return value;
  }

  bool Flag(const std::string& key, bool fallback) const {
    const Json& value = (*this)[key];
    if (value.is_boolean()) return value;
    if (!value.is_null()) Refuse(key, "it must be true or false");
    return fallback;
  }

  std::string Text(const std::string& key, const std::string& fallback) const {
    const Json& value = (*this)[key];
    if (value.is_string()) return value;
    if (!value.is_null()) Refuse(key, "it must be a string");
    return fallback;
  }

  void RequireDefault(const std::string& key, const Json& supported) const {
    if ((*this)[key].is_null() || (*this)[key] == supported) return;
    Refuse(key, fmt::format("Lockstep supports only {}", supported.dump()));
  }

 private:
  const Json& object_;
  absl::Status& status_;
};

void ReadGpt2(const Keys& keys, ModelConfig& config) {
  ModelShape& shape = config.shape;
  // transformers takes the general names too, and prefers them.
  const auto size = [&](const std::string& general, const std::string& own,
                        int fallback, int most) {
    return keys.Integer(general, keys.Integer(own, fallback, 1, most), 1, most);
  };
  shape.set_vocab_size(keys.Integer("vocab_size", 50257));
  shape.set_max_positions(
      size("max_position_embeddings", "n_positions", 1024, kMaxSize));
  shape.set_width(size("hidden_size", "n_embd", 768, kMaxSize));
  shape.set_layers(size("num_hidden_layers", "n_layer", 12, kMaxLayers));
  shape.set_heads(size("num_attention_heads", "n_head", 12, kMaxSize));
  shape.set_key_value_heads(shape.heads());
  shape.set_head_size(shape.width() / shape.heads());
  if (shape.width() % shape.heads() != 0)
    keys.Refuse("n_head", "it must divide \"n_embd\"");
  shape.set_mlp_width(keys.Integer("n_inner", 4 * shape.width()));
  shape.set_norm(ModelShape::NORM_LAYER);
  shape.set_norm_epsilon(keys.Number("layer_norm_epsilon", 1e-5));
  const std::string activation = keys.Text("activation_function", "gelu_new");
  const bool tanh = activation == "gelu_new" ||
                    activation == "gelu_pytorch_tanh" ||
                    activation == "gelu_fast";
  if (!tanh && activation != "gelu")
    keys.Refuse("activation_function",
                "Lockstep supports only gelu_new and gelu");
  shape.set_activation(tanh ? ModelShape::ACTIVATION_GELU_TANH
                            : ModelShape::ACTIVATION_GELU_ERF);
  shape.set_qkv_bias(true);
  shape.set_attention_output_bias(true);
  shape.set_mlp_bias(true);
  shape.set_tied_head(keys.Flag("tie_word_embeddings", true));
  shape.mutable_windows()->Resize(shape.layers(), 0);
  keys.RequireDefault("scale_attn_weights", true);
  keys.RequireDefault("scale_attn_by_inverse_layer_idx", false);
  keys.RequireDefault("add_cross_attention", false);
  for (const char* key : {"resid_pdrop", "embd_pdrop", "attn_pdrop"}) {
    config.asks_for_dropout |= keys.Number(key, 0.1) > 0;
  }
}

void ReadRope(const Keys& keys, ModelShape::Rope& rope) {
  const char* name =
      keys["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling";
  if (!keys[name].is_null() && !keys[name].is_object())
    keys.Refuse(name, "it must be an object");
  const Keys scaling = keys.Child(name);
  const Keys& theta_holder = scaling["rope_theta"].is_null() ? keys : scaling;
  rope.set_theta(theta_holder["rope_theta"].is_null()
                     ? 10000
                     : theta_holder.Positive("rope_theta"));
  keys.RequireDefault("partial_rotary_factor", 1);
  scaling.RequireDefault("partial_rotary_factor", 1);
  const char* type_key = scaling["rope_type"].is_null() ? "type" : "rope_type";
  const std::string type = scaling.Text(type_key, "default");
  if (type != "default" && type != "linear" && type != "llama3") {
    scaling.Refuse(type_key,
                   "Lockstep supports only default, linear and llama3 RoPE");
  }
  rope.set_factor(type == "default" ? 1 : scaling.Positive("factor"));
  if (type != "llama3") return;
  rope.set_low_frequency_factor(scaling.Positive("low_freq_factor"));
  rope.set_high_frequency_factor(scaling.Positive("high_freq_factor"));
  if (rope.high_frequency_factor() <= rope.low_frequency_factor()) {
    scaling.Refuse("high_freq_factor", "it must be above \"low_freq_factor\"");
  }
  rope.set_original_positions(
      scaling.Integer("original_max_position_embeddings",
                      keys.Integer("max_position_embeddings", 2048)));
}

void ReadWindows(const Keys& keys, ModelShape& shape) {
  const bool qwen = shape.family().starts_with("qwen");
  const bool used = shape.family() == "mistral" ||
                    (qwen && keys.Flag("use_sliding_window", false));
  const int window = used && !keys.IsExplicitNull("sliding_window")
                         ? keys.Integer("sliding_window", 4096)
                         : 0;
  const int first_layer = qwen ? keys.Integer("max_window_layers", 28, 0) : 0;
  const Json& types = keys["layer_types"];
  const bool listed = qwen && !types.is_null();
  if (listed && (!types.is_array() || std::ssize(types) != shape.layers())) {
    return keys.Refuse("layer_types", "it must have one entry for each layer");
  }
  for (int layer = 0; layer < shape.layers(); ++layer) {
    const bool sliding =
        listed ? types[layer] == "sliding_attention" : layer >= first_layer;
    if (listed && !sliding && types[layer] != "full_attention") {
      keys.Refuse(
          "layer_types",
          "Lockstep supports only full_attention and sliding_attention");
    }
    shape.add_windows(sliding ? window : 0);
  }
}

// What transformers assumes for a key that is absent.
struct FamilyDefaults {
  int vocab_size = 32000;
  int mlp_width = 11008;
  int max_positions = 2048;
  int key_value_heads = 0;  // 0: as many as query heads.
};

FamilyDefaults DefaultsOf(const std::string& family) {
  if (family == "llama") return {};
  if (family == "mistral")
    return {.mlp_width = 14336, .max_positions = 131072, .key_value_heads = 8};
  return {.vocab_size = 151936,
          .mlp_width = 22016,
          .max_positions = 32768,
          .key_value_heads = 32};
}

void ReadHeads(const Keys& keys, ModelShape& shape) {
  shape.set_heads(keys.Integer("num_attention_heads", 32));
  const int usual = DefaultsOf(shape.family()).key_value_heads;
  const bool same = usual == 0 || keys.IsExplicitNull("num_key_value_heads");
  shape.set_key_value_heads(
      keys.Integer("num_key_value_heads", same ? shape.heads() : usual));
  if (shape.heads() % shape.key_value_heads() != 0) {
    keys.Refuse(
        "num_attention_heads",
        fmt::format("it must be a multiple of \"num_key_value_heads\", {}",
                    shape.key_value_heads()));
  }
  shape.set_head_size(keys.Integer(
      "head_dim",
      shape.family() == "qwen3" ? 128 : shape.width() / shape.heads()));
  if (shape.head_size() == 0 || shape.head_size() % 2 != 0) {
    keys.Refuse("head_dim",
                fmt::format("rotary positions need an even head size, not {}",
                            shape.head_size()));
  }
  if (int64_t{shape.heads()} * shape.head_size() > kMaxSize) {
    keys.Refuse("head_dim",
                fmt::format("the heads may be {} wide in all", kMaxSize));
  }
}

void ReadLlamaFamily(const Keys& keys, ModelConfig& config) {
  ModelShape& shape = config.shape;
  const std::string family = shape.family();
  const FamilyDefaults defaults = DefaultsOf(family);
  shape.set_vocab_size(keys.Integer("vocab_size", defaults.vocab_size));
  shape.set_max_positions(
      keys.Integer("max_position_embeddings", defaults.max_positions));
  shape.set_width(keys.Integer("hidden_size", 4096));
  shape.set_mlp_width(keys.Integer("intermediate_size", defaults.mlp_width));
  shape.set_layers(keys.Integer("num_hidden_layers", 32, 1, kMaxLayers));
  ReadHeads(keys, shape);
  shape.set_norm(ModelShape::NORM_RMS);
  shape.set_norm_epsilon(keys.Number("rms_norm_eps", 1e-6));
  if (keys["hidden_act"] != "swish") keys.RequireDefault("hidden_act", "silu");
  shape.set_activation(ModelShape::ACTIVATION_SWIGLU);
  ReadRope(keys, *shape.mutable_rope());
  ReadWindows(keys, shape);
  const bool bias = (family == "llama" || family == "qwen3") &&
                    keys.Flag("attention_bias", false);
  shape.set_qkv_bias(bias || family == "qwen2");
  shape.set_attention_output_bias(bias);
  shape.set_mlp_bias(family == "llama" && keys.Flag("mlp_bias", false));
  shape.set_qk_norm(family == "qwen3");
  shape.set_tied_head(keys.Flag("tie_word_embeddings", false));
  if (!keys["pad_token_id"].is_null()) {
    // PyTorch counts a negative index from the end.
    const int vocab = shape.vocab_size();
    shape.set_padding_token(
        (keys.Integer("pad_token_id", 0, -vocab, vocab - 1) + vocab) % vocab);
  }
  config.asks_for_dropout = keys.Number("attention_dropout", 0) > 0;
}

void ReadConfig(const Keys& keys, ModelConfig& config) {
  const std::string family = keys.Text("model_type", "");
  if (!ArchitectureByFamily().contains(family)) {
    return keys.Refuse(
        "model_type",
        "Lockstep supports gpt2, llama, mistral, qwen2 and qwen3");
  }
  keys.RequireDefault("architectures",
                      Json::array({ArchitectureByFamily().at(family)}));
  if (!keys["quantization_config"].is_null()) {
    keys.Refuse("quantization_config",
                "Lockstep needs unquantized weights. Use the original model");
  }
  config.shape.set_family(family);
  config.shape.set_initializer_range(keys.Number("initializer_range", 0.02));
  family == "gpt2" ? ReadGpt2(keys, config) : ReadLlamaFamily(keys, config);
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
  ReadConfig(Keys(object, status), config);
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
                                              DType dtype) {
  ASSIGN_OR_RETURN(const ModelConfig config,
                   ParseModelConfig(json, "config.json"));
  ASSIGN_OR_RETURN(Json object, ParseJsonObject(json, "config.json"));
  const ModelShape& shape = config.shape;
  const std::map<DType, std::string> names = {{DType::kF32, "float32"},
                                              {DType::kBF16, "bfloat16"},
                                              {DType::kF16, "float16"}};
  object["architectures"] =
      Json::array({ArchitectureByFamily().at(shape.family())});
  object["dtype"] = object["torch_dtype"] = names.at(dtype);
  object["tie_word_embeddings"] = shape.tied_head();
  if (shape.has_rope()) {
    WriteRope(shape.rope(), object);
  } else {
    object["n_ctx"] = shape.max_positions();  // llama.cpp's converter reads it.
  }
  return object.dump(2) + "\n";
}

}  // namespace lockstep
