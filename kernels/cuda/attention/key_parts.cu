#include "kernels/cuda/attention/key_parts.h"

namespace lockstep::cuda {
namespace {

template <typename T>
struct KeyPartsArgs : AttentionGradientArgs<T> {
  Schedule schedule;
};

// Few enough that a tile keeps several multiprocessors busy.
constexpr int kKeyPartsBlockTokens = 16;

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    AddKeyPartsKernel(const KeyPartsArgs<T> a) {
  const int first = static_cast<int>(blockIdx.x) * kKeyPartsBlockTokens;
  const int parts =
      Load(a.schedule.parts_of_tiles() + first / a.schedule.tiling().rows);
  if (parts == 1 || a.IsDone(first)) return;
  const auto cols = static_cast<int>(a.key_parts.stride / 2);
  const int count = min(kKeyPartsBlockTokens, a.tokens - first) * cols;
  for (auto i = static_cast<int>(threadIdx.x) * kMostlyFp32; i < count;
       i += kBlockThreads * kMostlyFp32) {
    const int token = first + i / cols;
    const int col = i % cols;
    Floats<kMostlyFp32> d_k{};
    Floats<kMostlyFp32> d_v{};
    for (int part = 0; part < parts; ++part) {
      const int64_t row = int64_t{part} * a.tokens + token;
      d_k = d_k + a.key_parts.template Read<kMostlyFp32>(row, col);
      d_v = d_v + a.key_parts.template Read<kMostlyFp32>(row, cols + col);
    }
    for (float& value : d_k.at) value *= a.scale;
    a.d_k.Write(token, col, d_k);
    a.d_v.Write(token, col, d_v);
  }
}

}  // namespace

cudaError_t AddKeyParts(const AttentionBackward& op, const Schedule& schedule,
                        const Queue& queue, const int32_t* done_tokens) {
  if (!schedule.splits()) return cudaSuccess;
  return WithHalfType(op.forward, [&]<typename T>(Instance<T>) {
    KeyPartsArgs<T> args{AttentionGradientArgs<T>::Of(op), schedule};
    args.done_tokens = done_tokens;
    return Launch(queue, AddKeyPartsKernel<T>,
                  {.blocks = CeilDiv(op.d_k.rows, kKeyPartsBlockTokens)}, args);
  });
}

}  // namespace lockstep::cuda
