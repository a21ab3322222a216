#pragma once

#include <cstdint>
#include <string>

namespace lockstep {

// A buffer that a layer needs for a micro-batch. It states its rows and how
// long its values are needed, and the plan decides which ones share memory.
struct TokenBuffer {
  enum class Type : uint8_t {
    kCompute,
    kFp32,
    kResidual,  // Either of those, as the job says.
    kFp8,       // Only under FP8.
    kIndex,
  };
  enum class Lifetime : uint8_t {
    kLayer,  // Its layer's forward pass, or its backward pass.
    kUntilBackward,
    kWholePass,  // All layers that declare its name mean the same values.
  };
  // What it takes to compute its values again, the cheapest first.
  enum class Cost : uint8_t {
    kFusedIntoBackward,
    kElementwise,
    kMlpMatMul,
    kWholeBlock,
    kCannotRecompute,
  };
  // The stretches of a pass. In a job that runs in tiles, buffers that have
  // none in common share memory.
  static constexpr unsigned kForward = 1;  // And a block's recomputation.
  static constexpr unsigned kHead = 2;     // With the final norm, both ways.
  static constexpr unsigned kTileBackward = 4;
  // Backward through a layer that mixes tokens, such as attention: as far as
  // its first linear layer, and from there through its norm.
  static constexpr unsigned kMixerBackward = 8;
  static constexpr unsigned kInputBackward = 16;
  static constexpr unsigned kAllPhases = 31;
  static constexpr unsigned kOutsideMixerBackward =
      kForward | kHead | kTileBackward;

  struct Rows {
    int64_t For(int64_t tokens) const { return per_token * tokens + fixed; }

    int64_t per_token = 1;
    int64_t fixed = 0;
  };

  bool holds_one_tile() const { return of_tokenwise_branch && !spans_tiles; }

  // Blocks that need not keep theirs share one buffer of each name.
  std::string name;
  Type type = Type::kCompute;
  Rows rows;
  int64_t cols = 0;
  int64_t lora_cols = 0;  // After those, for an adapter's low-rank values.
  // For a workspace whose other columns only speed up short ops on a GPU.
  int64_t least_cols = 0;
  Lifetime lifetime = Lifetime::kLayer;
  Cost cost = Cost::kCannotRecompute;
  bool only_for_backward = false;
  bool has_fp8_copy = false;     // Under FP8, backward reads that instead.
  unsigned phases = kAllPhases;  // Those that need its values.
  // A tokenwise branch's buffers hold one tile at a time, unless they say this.
  bool spans_tiles = false;
  // Only work on whole sequences needs it. Workers that split them do that in
  // the room of their exchange.
  bool needs_whole_sequences = false;
  bool can_offload = false;  // The job may keep it on the host until backward.
  // The inventory sets these two.
  bool of_tokenwise_branch = false;
  int block = -1;
};

// An index into the inventory's buffers. The default stands for none.
struct BufferId {
  bool present() const { return index >= 0; }

  int index = -1;
};

}  // namespace lockstep
