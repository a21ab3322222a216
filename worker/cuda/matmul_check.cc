#include "worker/cuda/matmul_check.h"

#include "worker/cuda/known_matmuls.h"

namespace lockstep {
namespace {

// Powers of two, so that they round nothing.
struct CheckedScalings {
  Fp8Scaling a{.scale = 2};
  Fp8Scaling b{.scale = KnownMatMuls::kScale / 2};
  Fp8Scaling got{.scale = 0x1p-4F};
  Fp8Scaling want{.scale = 0x1p-4F};
};

absl::Status PlaceOutputs(KnownMatMuls& known, MatMul& op,
                          Fp8Scaling* scaling) {
  if (op.fp8.present()) op.fp8.scaling = scaling;
  return known.Place({&op.out, &op.aux, &op.fp8.out, &op.fp8.transposed});
}

}  // namespace

absl::Status CheckMatMul(cuda::CudaDevice& device, cuda::TrialBench& bench,
                         const MatMul& op, int candidate) {
  KnownMatMuls known(device, bench);
  ASSIGN_OR_RETURN(CheckedScalings* const scalings,
                   known.Upload(CheckedScalings()));
  MatMul got = op;
  if (got.a_scaling != nullptr) {
    got.a_scaling = &scalings->a;
    got.b_scaling = &scalings->b;
  }
  if (got.scale != 1) got.scale = KnownMatMuls::kScale;
  RETURN_IF_ERROR(known.Place({&got.a, &got.b, &got.bias, &got.addend}));
  RETURN_IF_ERROR(known.WriteInputs(got));
  MatMul want = got;
  RETURN_IF_ERROR(PlaceOutputs(known, got, &scalings->got));
  RETURN_IF_ERROR(PlaceOutputs(known, want, &scalings->want));
  const auto multiply = [&](const MatMul& one, int with) {
    RETURN_IF_ERROR(known.WritePriorOutputs(one));
    return device.matmul().RunCandidate(one, with, bench.queue());
  };
  // One kind both starts a gradient and adds to it.
  const bool can_accumulate =
      !op.bias.present() && !op.addend.present() && op.scale == 1 &&
      (!op.has_epilogue() || op.epilogue == MatMul::Epilogue::kBiasGradient);
  for (const bool accumulate : {false, true}) {
    if (accumulate && !can_accumulate) break;
    got.accumulate = want.accumulate = accumulate;
    RETURN_IF_ERROR(op.has_epilogue() ? multiply(want, 0)
                                      : known.WriteSums(want));
    RETURN_IF_ERROR(multiply(got, candidate));
    RETURN_IF_ERROR(known.CompareOutputs(got, want));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
