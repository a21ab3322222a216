// A block stays on its multiprocessor, and takes one tile of 128 x 128 sums
// after another. Forward, it reads the operands and writes the sums and the
// activation. Backward, it reads the operands and the activation's input, and
// writes that input's gradient. The activation's own gradient never reaches
// memory.
#include "kernels/cuda/matmul/hopper_epilogue.h"

namespace lockstep::cuda {
namespace {

// Threads start with 168 each. The producer's spare ones go to the consumers.
constexpr int kMatMulProducerRegisters = 40;
constexpr int kMatMulConsumerRegisters = 232;
constexpr int kConsumerWarps = kConsumers * kWarpgroupThreads / kWarpSize;

template <typename T>
struct HopperMatMulArgs {
  MatMulOperands operands;
  TileSchedule schedule;
  GateArgs<T> gate;
};

// T is the compute type, and Left that of `a`.
template <typename T, typename Left, Activation kKind, bool kForward>
__global__ void __launch_bounds__(kHopperThreads, 1)
    HopperMatMulKernel(const __grid_constant__ HopperMatMulArgs<T> a) {
  MatMulMainloop<Left, kForward> mainloop(a.operands);
  const int consumer = ConsumerIndex();
  if (consumer < 0) {
    LowerRegisterLimit<kMatMulProducerRegisters>();
    if (threadIdx.x > 0) return;
    a.schedule.ForOwnTiles([&](const MatMulTile& tile, uint32_t number) {
      mainloop.Produce(tile, number);
    });
    return;
  }
  RaiseRegisterLimit<kMatMulConsumerRegisters>();
  GateEpilogue<T, kKind, sizeof(Left) == 1> epilogue(a.gate);
  a.schedule.ForOwnTiles([&](const MatMulTile& tile, uint32_t number) {
    if (static_cast<int>(number % kConsumers) != consumer) return;
    TileSums sums;
    mainloop.Consume(number, sums);
    if constexpr (kForward) {
      epilogue.Forward(tile, sums);
    } else {
      epilogue.Backward(tile, sums);
    }
  });
  epilogue.Finish(static_cast<int>(blockIdx.x) * kConsumerWarps +
                  Warp() % kConsumerWarps);
}

template <typename T, typename Left, Activation kKind, bool kForward>
cudaError_t LaunchHopperMatMul(const MatMul& op, const Queue& queue,
                               const RowGroups& groups) {
  const Tensor& hidden = kForward ? op.out : op.aux;
  Tensor activated = kForward ? op.aux : op.out;
  if (op.epilogue == MatMul::Epilogue::kGatedGradient) activated = {};
  HopperMatMulArgs<T> args{
      .schedule = {op, groups},
      .gate = {static_cast<int>(hidden.cols / 2), Matrix<T>::Of(hidden),
               Matrix<T>::Of(activated), Fp8Destination::Of(op.fp8, queue),
               op.a_scaling, op.b_scaling}};
  if (const cudaError_t error = args.operands.Describe(op, groups))
    return error;
  const Grid grid{
      .blocks = args.schedule.BlocksOn(queue),
      .threads = kHopperThreads,
      .shared_bytes = sizeof(typename MatMulMainloop<Left, kForward>::Shared)};
  const cudaError_t error =
      Launch(queue, HopperMatMulKernel<T, Left, kKind, kForward>, grid, args);
  if (error != cudaSuccess || !op.fp8.present()) return error;
  return RaiseSeen(args.gate.fp8, grid.blocks * kConsumerWarps, queue);
}

template <bool kForward>
cudaError_t RunHopperMatMul(const MatMul& op, const Queue& queue,
                            const RowGroups& groups) {
  using Fp8 = std::conditional_t<kForward, __nv_fp8_e4m3, __nv_fp8_e5m2>;
  if (op.fp8.present())
    return LaunchHopperMatMul<__nv_bfloat16, Fp8, Activation::kSwiGlu,
                              kForward>(op, queue, groups);
  const auto in_type = [&]<typename T>(Instance<T>) {
    if (op.activation == Activation::kGeGlu)
      return LaunchHopperMatMul<T, T, Activation::kGeGlu, kForward>(op, queue,
                                                                    groups);
    return LaunchHopperMatMul<T, T, Activation::kSwiGlu, kForward>(op, queue,
                                                                   groups);
  };
  if (op.a.dtype == DType::kF16) return in_type(Instance<__half>());
  return in_type(Instance<__nv_bfloat16>());
}

}  // namespace

bool HopperSupports(const MatMul& op) {
  const bool is_forward = op.epilogue == MatMul::Epilogue::kGated;
  if (!op.is_gated() || op.transpose_a || op.bias.present()) return false;
  if (op.activation == Activation::kClampedSwiGlu) return false;
  if (op.fp8.present()) {
    const DType format = is_forward ? DType::kE4M3 : DType::kE5M2;
    return op.a.dtype == format && op.fp8.out.dtype == format &&
           (op.fast_accumulation || !is_forward);
  }
  return SizeOf(op.a.dtype) == 2 && op.transpose_b == is_forward &&
         Vectorizes(kChunk, {op.a, op.b, op.out, op.aux});
}

cudaError_t RunHopper(const MatMul& op, const Queue& queue,
                      const RowGroups& groups) {
  if (op.fp8.present() && groups.ends != nullptr) return cudaErrorNotSupported;
  return op.epilogue == MatMul::Epilogue::kGated
             ? RunHopperMatMul<true>(op, queue, groups)
             : RunHopperMatMul<false>(op, queue, groups);
}

std::vector<int64_t> HopperTilesByBlock(const MatMul& op, const Queue& queue) {
  const TileSchedule schedule(op, {});
  std::vector<int64_t> tiles(queue.multiprocessors -
                             queue.reserved_multiprocessors);
  for (int i = 0; i < schedule.TilesIn(static_cast<int>(op.a.rows)); ++i)
    ++tiles[i % tiles.size()];
  return tiles;
}

}  // namespace lockstep::cuda
