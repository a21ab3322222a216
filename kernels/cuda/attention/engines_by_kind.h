#pragma once

#include <compare>
#include <map>
#include <memory>

#include "kernels/cuda/attention/engine.h"

namespace lockstep::cuda {

// The layers that share an engine.
struct AttentionKind {
  static AttentionKind Of(const AttentionForward& op) {
    return {op.head_size, op.window > 0};
  }

  auto operator<=>(const AttentionKind&) const = default;

  int64_t head_size = 0;
  bool has_window = false;
};

using EnginesByKind = std::map<AttentionKind, std::unique_ptr<AttentionEngine>>;

// One engine that passes each op to that of its kind. An op of no such kind, as
// a self-test has, goes to one with its head size, or else to the first.
// `engines` is not empty.
std::unique_ptr<AttentionEngine> CombineEngines(EnginesByKind engines);

}  // namespace lockstep::cuda
