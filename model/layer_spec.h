// A model as a list of layers, each with settings of its own. ModelShape is how
// a job stores them, and only model/ reads the architecture from it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <type_traits>
#include <variant>
#include <vector>

#include "base/arithmetic.h"
#include "lockstep/v1/model_shape.pb.h"

namespace lockstep {

struct NormSpec {
  bool operator==(const NormSpec&) const = default;

  bool is_layer_norm = false;  // With a bias. Otherwise an RMS norm.
  double epsilon = 0;
  float gain_offset = 0;  // Added to the stored weight.
};

struct RopeSpec {
  using Frequencies = v1::ModelShape::Rope;

  Frequencies frequencies;
  int64_t rotated = 0;  // So many elements start each head, and are turned.
};

struct AttentionSpec {
  enum class QkNorm : uint8_t { kNone, kEachHead, kAllHeads };
  // Of keys and values, between layers.
  enum class Sharing : uint8_t { kNone, kLends, kBorrows, kBorrowsLast };

  bool operator==(const AttentionSpec&) const = default;
  int64_t query_width() const { return heads * head_size; }
  int64_t key_width() const { return key_value_heads * head_size; }
  bool borrows() const { return sharing >= Sharing::kBorrows; }

  int64_t heads = 0;
  int64_t key_value_heads = 0;
  int64_t head_size = 0;
  int64_t window = 0;          // 0 for no limit.
  std::optional<float> scale;  // In place of 1 / sqrt(head_size).
  int rope = -1;               // Which of the model's, if any.
  QkNorm qk_norm = QkNorm::kNone;
  NormSpec norm;  // Of queries and keys.
  bool qkv_bias = false;
  bool output_bias = false;
  bool has_sinks = false;
  bool has_gate = false;  // A sigmoid on each element of the heads' results.
  bool keys_are_values = false;  // One projection gives both.
  bool norms_values = false;     // By head, with no weight.
  Sharing sharing = Sharing::kNone;
  int lender = -1;  // With any, the block that lends.
};

// Linear attention: Qwen3.5's gated DeltaNet.
struct GatedDeltaSpec {
  bool operator==(const GatedDeltaSpec&) const = default;
  int64_t key_width() const { return key_heads * key_size; }
  int64_t value_width() const { return value_heads * value_size; }

  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  int64_t convolution_taps = 0;
  NormSpec norm;  // Of each head's result.
};

struct MlpSpec {
  enum class Function : uint8_t {
    kGeluTanh,
    kGeluErf,
    kSwiGlu,
    kGeGlu,
    kClampedSwiGlu
  };

  bool operator==(const MlpSpec&) const = default;
  bool is_gated() const { return activation >= Function::kSwiGlu; }

  int64_t width = 0;
  Function activation = Function::kSwiGlu;
  bool has_bias = false;
};

struct ExpertsSpec {
  bool operator==(const ExpertsSpec&) const = default;

  int64_t count = 0;
  int64_t per_token = 0;
  bool normalizes_weights = false;
  bool router_bias = false;
  MlpSpec expert;
  std::optional<MlpSpec> shared;  // For every token, behind a sigmoid gate.
  // Gemma 4's router has an input of its own, and a factor for each expert.
  bool has_scaled_router = false;
};

struct MlpAndExpertsSpec {
  MlpSpec mlp;
  ExpertsSpec experts;
  NormSpec norm;
};

struct PerLayerInputSpec {
  Range columns;  // Of the per-layer embedding.
};

using LayerSpec =
    std::variant<AttentionSpec, GatedDeltaSpec, MlpSpec, ExpertsSpec,
                 MlpAndExpertsSpec, PerLayerInputSpec>;

// residual += scale · norm_after(layer(norm_before(residual)))
struct ResidualBranchSpec {
  std::optional<NormSpec> norm_before;
  LayerSpec layer;
  std::optional<NormSpec> norm_after;
  std::optional<float> scale;
  bool has_scalar = false;  // Which then multiplies the whole residual.
};

struct PerLayerEmbeddingSpec {
  int64_t blocks = 0;
  int64_t width = 0;  // For each of them; 0 if the model has none.
  NormSpec norm;
};

struct EmbeddingSpec {
  int64_t vocab_size = 0;
  int64_t learned_positions = 0;
  std::optional<float> scale;
  int32_t padding_token = -1;  // Its row gets no gradient from the lookup.
  PerLayerEmbeddingSpec per_layer;
};

struct HeadSpec {
  bool is_tied = false;
  std::optional<float> logit_scale;
  float logit_cap = 0;  // 0 for none.
};

struct Architecture {
  static Architecture Of(const v1::ModelShape& shape);

  // In the order that forward runs them, with those within other layers.
  template <typename Spec>
  std::vector<Spec> All() const {
    std::vector<Spec> found;
    for (const std::vector<ResidualBranchSpec>& block : blocks) {
      for (const ResidualBranchSpec& branch : block) {
        if (const auto* spec = std::get_if<Spec>(&branch.layer))
          found.push_back(*spec);
        const auto* both = std::get_if<MlpAndExpertsSpec>(&branch.layer);
        if (both == nullptr) continue;
        if constexpr (std::is_same_v<Spec, MlpSpec>) found.push_back(both->mlp);
        if constexpr (std::is_same_v<Spec, ExpertsSpec>)
          found.push_back(both->experts);
      }
    }
    return found;
  }
  // The same, with no two alike.
  template <typename Spec>
  std::vector<Spec> Distinct() const {
    std::vector<Spec> found;
    for (const Spec& spec : All<Spec>()) {
      if (std::ranges::count(found, spec) == 0) found.push_back(spec);
    }
    return found;
  }
  // Of attention, with no two alike.
  std::set<int64_t> HeadSizes() const;

  int64_t width = 0;
  EmbeddingSpec embedding;
  std::vector<RopeSpec> ropes;
  std::vector<std::vector<ResidualBranchSpec>> blocks;
  NormSpec final_norm;
  HeadSpec head;
};

}  // namespace lockstep
