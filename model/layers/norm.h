#pragma once

#include "model/layer_spec.h"
#include "model/layers/declarer.h"

namespace lockstep {

struct NormLayer {
  bool present() const { return gain != nullptr; }

  NormSpec spec;
  const Parameter* gain = nullptr;
  const Parameter* bias = nullptr;
  BufferId stats;
};

// A token has `groups` runs of the module's width, each normed alone.
NormLayer DeclareNorm(const NormSpec& spec, const std::string& name,
                      const Module& module, int64_t groups,
                      TokenBuffer::Cost cost, Declarer& declarer);

}  // namespace lockstep
