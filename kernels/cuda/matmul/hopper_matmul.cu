// A block stays on its multiprocessor, and takes one tile of 128 x 128 sums
// after another. With a gated epilogue, forward, it reads the operands and
// writes the sums and the activation. Backward, it reads the operands and the
// activation's input, and writes that input's gradient. The activation's own
// gradient never reaches memory.
#include "kernels/cuda/matmul/grouped_kernels.h"
#include "kernels/cuda/matmul/hopper_epilogue.h"

namespace lockstep::cuda {
namespace {

// Threads start with 168 each. The producer's spare ones go to the consumers.
constexpr int kMatMulProducerRegisters = 40;
constexpr int kMatMulConsumerRegisters = 232;
constexpr int kConsumerWarps = kConsumers * kWarpgroupThreads / kWarpSize;

template <typename EpilogueArgs>
struct HopperMatMulArgs {
  MatMulOperands operands;
  TileSchedule schedule;
  EpilogueArgs epilogue;
};

// Left is the type of `a`.
template <typename Left, typename Epilogue, bool kForward>
__global__ void __launch_bounds__(kHopperThreads, 1) HopperMatMulKernel(
    const __grid_constant__ HopperMatMulArgs<typename Epilogue::Args> a) {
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
  Epilogue epilogue(a.epilogue);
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

template <typename Left, typename Epilogue, bool kForward>
cudaError_t LaunchHopperMatMul(const MatMul& op, const Queue& queue,
                               const RowGroups& groups) {
  HopperMatMulArgs<typename Epilogue::Args> args{
      .schedule = {op, groups}, .epilogue = Epilogue::Args::Of(op, queue)};
  if (const cudaError_t error = args.operands.Describe(op, groups))
    return error;
  const Grid grid{
      .blocks = args.schedule.BlocksOn(queue),
      .threads = kHopperThreads,
      .shared_bytes = sizeof(typename MatMulMainloop<Left, kForward>::Shared)};
  const cudaError_t error =
      Launch(queue, HopperMatMulKernel<Left, Epilogue, kForward>, grid, args);
  if (error != cudaSuccess || !op.fp8.present()) return error;
  return RaiseSeen(Fp8Destination::Of(op.fp8, queue),
                   grid.blocks * kConsumerWarps, queue);
}

template <bool kForward>
cudaError_t RunHopperMatMul(const MatMul& op, const Queue& queue,
                            const RowGroups& groups) {
  using Fp8 = std::conditional_t<kForward, __nv_fp8_e4m3, __nv_fp8_e5m2>;
  if (op.fp8.present())
    return LaunchHopperMatMul<
        Fp8, GateEpilogue<__nv_bfloat16, Fp8, Activation::kSwiGlu>, kForward>(
        op, queue, groups);
  const auto in_type = [&]<typename T>(Instance<T>) {
    using SwiGlu = GateEpilogue<T, T, Activation::kSwiGlu>;
    using GeGlu = GateEpilogue<T, T, Activation::kGeGlu>;
    using Clamped = GateEpilogue<T, T, Activation::kClampedSwiGlu>;
    auto launch = LaunchHopperMatMul<T, SwiGlu, kForward>;
    if (op.activation == Activation::kGeGlu)
      launch = LaunchHopperMatMul<T, GeGlu, kForward>;
    if (op.activation == Activation::kClampedSwiGlu)
      launch = LaunchHopperMatMul<T, Clamped, kForward>;
    if (!op.has_epilogue())
      launch = LaunchHopperMatMul<T, StoreEpilogue<T>, kForward>;
    return launch(op, queue, groups);
  };
  if (op.a.dtype == DType::kF16) return in_type(Instance<__half>());
  return in_type(Instance<__nv_bfloat16>());
}

}  // namespace

bool HopperSupports(const MatMul& op) {
  const bool is_forward = op.epilogue == MatMul::Epilogue::kGated;
  if (!op.is_gated() || op.transpose_a || op.bias.present()) return false;
  if (op.fp8.present()) {
    const DType format = is_forward ? DType::kE4M3 : DType::kE5M2;
    return op.a.dtype == format && op.fp8.out.dtype == format &&
           (op.fast_accumulation || !is_forward);
  }
  return SizeOf(op.a.dtype) == 2 && op.transpose_b == is_forward &&
         Vectorizes(kChunk, {op.a, op.b, op.out, op.aux});
}

bool HopperSupports(const GroupedMatMul& op) {
  const bool is_forward = op.epilogue == MatMul::Epilogue::kGated;
  const bool suits_epilogue =
      op.epilogue == MatMul::Epilogue::kNone ||
      (op.transpose_b == is_forward && (is_forward || !op.bias.present()));
  // TMA wants matrices that do not overlap.
  return suits_epilogue && MmaSupports(op) && Vectorizes(kChunk, {op.aux}) &&
         op.b.spacing >= op.b.first.rows;
}

cudaError_t RunHopper(const MatMul& op, const Queue& queue) {
  return op.epilogue == MatMul::Epilogue::kGated
             ? RunHopperMatMul<true>(op, queue, {})
             : RunHopperMatMul<false>(op, queue, {});
}

cudaError_t RunHopper(const GroupedMatMul& op, const Queue& queue) {
  MatMul all_rows = op.ForGroup(0, {0, op.a.rows});
  all_rows.bias = op.bias;
  const RowGroups groups{op.ends.As<int32_t>(), static_cast<int>(op.b.count),
                         op.b.spacing};
  return op.transpose_b ? RunHopperMatMul<true>(all_rows, queue, groups)
                        : RunHopperMatMul<false>(all_rows, queue, groups);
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
