#include "worker/engine/layers/shared_expert.h"

#include "worker/engine/layers/mlp.h"
#include "worker/engine/linear/linear.h"

namespace lockstep {

void Forward(const SharedExpert& shared, LayerContext& context,
             const Tensor& out) {
  Forward(shared.gate, context,
          {.a = context[shared.mlp.input], .out = context[shared.gate_logit]});
  Forward(shared.mlp, context, context[shared.output], /*addend=*/{});
  context.stream().Run(GateForward{.x = context[shared.output],
                                   .gate = context[shared.gate_logit],
                                   .addend = out,
                                   .out = out});
}

// The gate's gradient needs the output, so the MLP runs to the end.
void RecomputeActivations(const SharedExpert& shared, LayerContext& context) {
  if (context.work().recompute >= Recompute::kMlp)
    return Forward(shared.mlp, context, context[shared.output], /*addend=*/{});
  RecomputeActivations(shared.mlp, context);
}

void Backward(const SharedExpert& shared, LayerContext& context,
              const Tensor& d_out, const Tensor& d_input) {
  const Tensor input = context[shared.mlp.input];
  const Tensor output = context[shared.output];
  const Tensor logit = context[shared.gate_logit];
  context.stream().Run(GateBackward{.x = output,
                                    .gate = logit,
                                    .d_out = d_out,
                                    .d_x = output,
                                    .d_gate = logit});
  Backward(shared.mlp, context, output, d_input);
  ProjectInput(shared.gate, context, input);
  Backward(shared.gate, context, input,
           {.a = logit, .out = d_input, .accumulate = true});
}

}  // namespace lockstep
