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

struct MlpNames {
  std::string ours;  // It starts the names of the parameters and the buffers.
  std::vector<std::string> in;
  std::string out;
};

// For an MLP within another layer, which gives it its `input`.
MlpLayer DeclareMlp(const MlpSpec& spec, const MlpNames& names,
                    Declarer& declarer);

// The buffers between the two linear layers.
void DeclareHiddenBuffers(MlpLayer& layer, const std::string& name,
                          TokenBuffer::Rows rows, Declarer& declarer);

}  // namespace lockstep
