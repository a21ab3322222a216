#include "model/families/rope_config.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

using RopeShape = v1::ModelShape::Rope;

void ReadLlama3Scaling(const ConfigKeys& own, RopeShape& rope) {
  rope.set_low_frequency_factor(own.Positive("low_freq_factor"));
  rope.set_high_frequency_factor(own.Positive("high_freq_factor"));
  if (rope.high_frequency_factor() <= rope.low_frequency_factor())
    own.Refuse("high_freq_factor", "it must be above \"low_freq_factor\"");
}

void ReadYarn(const ConfigKeys& own, RopeShape& rope) {
  const auto turns = [&](const char* key, double usual) {
    return own.Number(key, 0) > 0 ? own.Number(key, 0) : usual;
  };
  rope.mutable_yarn()->set_fast_turns(turns("beta_fast", 32));
  rope.mutable_yarn()->set_slow_turns(turns("beta_slow", 1));
  rope.mutable_yarn()->set_rounds(own.Flag("truncate", true));
  const auto growth = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(1.0, rope.factor()));
  };
  const double above = own.Number("mscale", 0);
  const double below = own.Number("mscale_all_dim", 0);
  rope.set_attention_factor(own.Number(
      "attention_factor",
      above > 0 && below > 0 ? growth(above) / growth(below) : growth(1)));
  if (rope.theta() <= 1)
    own.Refuse("rope_theta", "YaRN needs it to be above 1");
}

void ReadLongRope(const ConfigKeys& own, int pairs, RopeShape& rope) {
  for (const auto& [key, factors] :
       {std::pair{"short_factor", rope.mutable_short_factors()},
        {"long_factor", rope.mutable_long_factors()}}) {
    for (const Json& factor : own[key]) {
      if (factor.is_number() && factor > 0) factors->Add(factor);
    }
    if (factors->size() != pairs || std::ssize(own[key]) != pairs)
      own.Refuse(key,
                 fmt::format("it must be a list of {} numbers above 0", pairs));
  }
  rope.set_attention_factor(own.Number(
      "attention_factor",
      std::sqrt(1 + std::log(std::max(1.0, rope.factor())) /
                        std::log(std::max(2, rope.original_positions())))));
}

int ReadUnrotated(const ConfigKeys& keys, const ConfigKeys& own,
                  const RopeRules& rules, int head_size) {
  constexpr const char* kKey = "partial_rotary_factor";
  const ConfigKeys& holder = own[kKey].is_null() ? keys : own;
  if (!rules.like_phi && rules.rotated_fraction == 1)
    holder.RequireDefault(kKey, 1);
  const auto rotated = static_cast<int>(
      head_size * std::min(2.0, holder.Number(kKey, rules.rotated_fraction)));
  if (rotated > 0 && rotated <= head_size && rotated % 2 == 0)
    return head_size - rotated;
  holder.Refuse(kKey, fmt::format("it must leave an even part of a head of {}",
                                  head_size));
  return 0;
}

// `own` is the object that says how it is scaled.
RopeShape RopeOf(const ConfigKeys& keys, const ConfigKeys& own,
                 const RopeRules& rules, const v1::ModelShape& shape) {
  constexpr const char* kOriginalKey = "original_max_position_embeddings";
  RopeShape rope;
  const ConfigKeys& theta_holder = own["rope_theta"].is_null() ? keys : own;
  rope.set_theta(theta_holder.Positive("rope_theta", rules.theta));
  rope.set_unrotated(ReadUnrotated(keys, own, rules, shape.head_size()));
  const char* type_key = own["rope_type"].is_null() ? "type" : "rope_type";
  std::string type = own.Text(type_key, "default");
  if (rules.like_phi && (type == "su" || type == "yarn")) type = "longrope";
  if (type == "default" || type == "linear") {
    rope.set_factor(type == "default" ? 1 : own.Positive("factor"));
    return rope;
  }
  // One beside the object wins, and Phi always has one there.
  rope.set_original_positions(keys.Integer(
      kOriginalKey, rules.like_phi
                        ? 4096
                        : own.Integer(kOriginalKey, shape.max_positions())));
  rope.set_factor(own["factor"].is_null() && type != "llama3"
                      ? static_cast<double>(shape.max_positions()) /
                            rope.original_positions()
                      : own.Positive("factor"));
  if (type == "llama3") {
    ReadLlama3Scaling(own, rope);
  } else if (type == "yarn") {
    ReadYarn(own, rope);
  } else if (type == "longrope") {
    ReadLongRope(own, (shape.head_size() - rope.unrotated()) / 2, rope);
  } else {
    own.Refuse(type_key,
               "Lockstep supports only default, linear, llama3, yarn and "
               "longrope RoPE");
  }
  return rope;
}

ConfigKeys ScalingKeys(const ConfigKeys& keys) {
  const char* name =
      keys["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling";
  if (!keys[name].is_null() && !keys[name].is_object())
    keys.Refuse(name, "it must be an object");
  return keys.Child(name);
}

// YaRN's and linear scaling's recipes leave max_position_embeddings as it was,
// though the positions then reach further.
void ExtendPositions(v1::ModelShape& shape) {
  constexpr double kMostPositions = 1 << 30;
  const RopeShape& rope = shape.rope();
  if (!rope.has_yarn() && rope.original_positions() > 0) return;
  const double reach =
      rope.factor() *
      (rope.has_yarn() ? rope.original_positions() : shape.max_positions());
  if (reach > shape.max_positions())
    shape.set_max_positions(static_cast<int>(std::min(reach, kMostPositions)));
}

}  // namespace

void ReadRope(const ConfigKeys& keys, const RopeRules& rules,
              v1::ModelShape& shape) {
  const ConfigKeys own = ScalingKeys(keys);
  for (const char* type : {"full_attention", "sliding_attention"}) {
    if (!own[type].is_null())
      own.Refuse(type, "this family has one RoPE for all its layers");
  }
  *shape.mutable_rope() = RopeOf(keys, own, rules, shape);
  ExtendPositions(shape);
}

void ReadRopeByLayerType(const ConfigKeys& keys, const RopeRules& rules,
                         const char* window_theta_key, double window_theta,
                         v1::ModelShape& shape) {
  const ConfigKeys by_type = keys.Child("rope_parameters");
  const ConfigKeys scaling = ScalingKeys(keys);
  const bool is_nested = !scaling["full_attention"].is_null() ||
                         !scaling["sliding_attention"].is_null();
  *shape.mutable_rope() =
      RopeOf(keys, is_nested ? scaling.Child("full_attention") : scaling, rules,
             shape);
  const ConfigKeys windowed = by_type.Child("sliding_attention");
  *shape.mutable_window_rope() =
      RopeOf(windowed, windowed,
             {.theta = keys.Positive(window_theta_key, window_theta)}, shape);
  // Gemma 3's max_position_embeddings already counts its linear factor.
  if (shape.rope().has_yarn()) ExtendPositions(shape);
}

}  // namespace lockstep
