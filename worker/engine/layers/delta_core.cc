#include "worker/engine/layers/delta_core.h"

namespace lockstep {

void MakeRuleInputs(const DeltaCore& core, Stream& stream) {
  for (const ConvolutionForward& op : core.convolutions) stream.Run(op);
  stream.Run(core.gates);
}

void ForwardCore(const DeltaCore& core, Stream& stream) {
  MakeRuleInputs(core, stream);
  stream.Run(core.rule);
}

void BackwardCore(const DeltaCore& core, const DeltaCoreGradients& gradients,
                  Stream& stream) {
  const Tensor& d_convolved = gradients.d_convolved;
  const int64_t keys = core.rule.k.cols;
  stream.Run(
      DeltaRuleBackward{.forward = core.rule,
                        .d_out = gradients.d_out,
                        .d_q = d_convolved.Cols({0, keys}),
                        .d_k = d_convolved.Cols({keys, 2 * keys}),
                        .d_v = d_convolved.Cols({2 * keys, d_convolved.cols}),
                        .d_log_decay = gradients.d_log_decay,
                        .d_beta = gradients.d_beta,
                        .workspace = core.rule.workspace});
  stream.Run(DeltaGatesBackward{.forward = core.gates,
                                .d_log_decay = gradients.d_log_decay,
                                .d_beta = gradients.d_beta,
                                .d_a = gradients.d_a,
                                .d_b = gradients.d_b,
                                .d_a_log = gradients.d_a_log,
                                .d_dt_bias = gradients.d_dt_bias});
  Range channels;
  for (size_t i = 0; i < core.convolutions.size(); ++i) {
    const ConvolutionForward& forward = core.convolutions[i];
    channels = Range{0, forward.in.cols}.Shifted(channels.end);
    stream.Run(ConvolutionBackward{.forward = forward,
                                   .d_out = d_convolved.Cols(channels),
                                   .d_in = gradients.d_inputs[i],
                                   .d_weight = gradients.d_taps[i]});
  }
}

}  // namespace lockstep
