#pragma once

#include "model/layer_spec.h"
#include "model/layers/linear.h"

namespace lockstep {

struct MlpLayer {
  std::vector<const LinearLayer*> linear_layers() const { return {&in, &out}; }

  MlpSpec spec;
  LinearLayer in;  // If it is gated, the gate and then the rest.
  LinearLayer out;

  BufferId input;
  BufferId hidden;  // Backward replaces it by its gradient.
  BufferId activated;
  BufferId d_activated;
};

MlpLayer Declare(const MlpSpec& spec, Declarer& declarer);

// The buffers between the two linear layers.
void DeclareHiddenBuffers(MlpLayer& layer, TokenBuffer::Rows rows,
                          Declarer& declarer);

}  // namespace lockstep
