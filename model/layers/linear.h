#pragma once

#include "model/layers/declarer.h"

namespace lockstep {

struct LinearLayer {
  const Parameter* weight = nullptr;
  const Parameter* bias = nullptr;
  // For experts: where the rows end that each one's matrix multiplies.
  BufferId group_ends;
  BufferId group_tokens;  // And the token that each row is a copy of.
  float dropout = 0;      // Of its adapters' input, in training.
  // Among the layers that FP8 applies to, if this is one.
  int fp8_index = -1;
  BufferId fp8_input;  // Transposed, for the weight's gradient.
  // Room for x and for dy in FP8, where that is not the model's `fp8_operand`.
  BufferId fp8_input_room;
  BufferId fp8_gradient_room;
};

struct LinearSpec {
  std::string name;
  std::vector<Module> modules;
  int64_t inputs = 0;
  bool has_bias = false;
  Initializer initializer;
  int64_t experts = 0;
  bool is_router = false;
  bool takes_fp8 = true;  // Experts and routers never do.
};

LinearLayer DeclareLinear(const LinearSpec& spec, Declarer& declarer);

const Parameter* DeclareBias(const std::string& layer,
                             const std::vector<Module>& modules,
                             int64_t experts, Declarer& declarer);

// Sizes `buffer` for the layer's input, which is saved only if the weight's
// gradient needs it.
BufferId DeclareInput(const LinearLayer& layer, TokenBuffer::Cost cost,
                      TokenBuffer buffer, Declarer& declarer);

}  // namespace lockstep
