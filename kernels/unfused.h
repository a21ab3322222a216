// Fused ops as the plain ops that they stand for. Each function passes those,
// in order, to `run`.
#pragma once

#include "kernels/ops.h"

namespace lockstep {

template <typename Run>
void RunUnfused(const MatMul& op, const Run& run) {
  constexpr Activation kGelu = Activation::kGeluTanh;
  MatMul plain = op;
  plain.epilogue = MatMul::Epilogue::kNone;
  plain.aux = {};
  if (op.epilogue == MatMul::Epilogue::kGelu) plain.out = op.aux;
  run(plain);
  if (op.epilogue == MatMul::Epilogue::kGelu)
    run(ActivationForward{kGelu, op.aux, op.out});
  if (op.epilogue == MatMul::Epilogue::kGeluGradient)
    run(ActivationBackward{kGelu, op.aux, op.out, op.out});
  if (op.epilogue == MatMul::Epilogue::kBiasGradient)
    run(AddRows{op.a, op.aux});
}

template <typename Run>
void RunUnfused(const NormForward& op, const Run& run) {
  NormForward plain = op;
  plain.rope_table = {};
  run(plain);
  run(Rope{op.out, op.positions, op.rope_table});
}

template <typename Run>
void RunUnfused(const NormBackward& op, const Run& run) {
  run(Rope{op.d_out, op.positions, op.rope_table, /*inverse=*/true});
  NormBackward plain = op;
  plain.rope_table = {};
  run(plain);
}

// `values` is room for them in BF16.
template <typename Run>
void RunUnfused(const QuantizeFp8& op, const Tensor& values, const Run& run) {
  if (op.source == QuantizeFp8::Source::kSwiGlu) {
    run(ActivationForward{Activation::kSwiGlu, op.in, values});
  } else {
    run(ActivationBackward{Activation::kSwiGlu, op.in, op.d_out, values});
  }
  run(QuantizeFp8{.in = values,
                  .out = op.out,
                  .transposed = op.transposed,
                  .scaling = op.scaling});
}

}  // namespace lockstep
