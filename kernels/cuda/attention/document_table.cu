#include "kernels/cuda/attention/document_table.h"
#include "kernels/cuda/attention/fragments.h"

namespace lockstep::cuda {
namespace {

// The length of the document whose last token this is, or else 0.
__device__ int LengthEndingAt(const int32_t* positions, int tokens, int token) {
  const bool last = token + 1 == tokens || Load(positions + token + 1) == 0;
  return last ? Load(positions + token) + 1 : 0;
}

struct DocumentTableArgs {
  const int32_t* positions;
  int tokens;
  int slots;
  DocumentTable* table;
  int64_t strides[DocumentTable::kMostMatrices];
};

// The entry after the last slot says where the documents without one begin.
__device__ void FillSlot(const DocumentTableArgs& a, int slot, int start,
                         int length) {
#pragma unroll
  for (int i = 0; i < DocumentTable::kMostMatrices; ++i)
    Store(&a.table->offsets[i][slot], start * a.strides[i]);
  if (slot < a.slots) {
    Store(&a.table->lengths[slot], length);
  } else {
    Store(&a.table->done_tokens,
          length == 0 ? start : start - start % kFlashTileTokens);
  }
}

// One block. Each thread counts the documents that end in its own run of
// tokens, which tells every thread the slot of its first.
__global__ void __launch_bounds__(kBlockThreads)
    DocumentTableKernel(const DocumentTableArgs a) {
  auto* counts = reinterpret_cast<int*>(SharedMemory());
  const auto thread = static_cast<int>(threadIdx.x);
  const int run = (a.tokens + kBlockThreads - 1) / kBlockThreads;
  const int begin = thread * run;
  const int end = min(begin + run, a.tokens);
  int count = 0;
  for (int token = begin; token < end; ++token)
    count += LengthEndingAt(a.positions, a.tokens, token) > 1 ? 1 : 0;
  counts[thread] = count;
  __syncthreads();

  int slot = 0;
  int documents = 0;
  for (int other = 0; other < kBlockThreads; ++other) {
    if (other == thread) slot = documents;
    documents += counts[other];
  }
  for (int token = begin; token < end && slot <= a.slots; ++token) {
    const int length = LengthEndingAt(a.positions, a.tokens, token);
    if (length > 1) FillSlot(a, slot++, token + 1 - length, length);
  }
  for (slot = documents + thread; slot <= a.slots; slot += kBlockThreads)
    FillSlot(a, slot, a.tokens, 0);
}

// A warp takes one token. If it is alone, calls function(token, column) for
// each chunk of `cols`.
template <typename T, typename Function>
__device__ __forceinline__ void ForLoneChunks(const AttentionArgs<T>& a,
                                              int cols, Function function) {
  const int token =
      static_cast<int>(blockIdx.x) * (kBlockThreads / kWarpSize) + Warp();
  if (token >= a.tokens || LengthEndingAt(a.positions, a.tokens, token) != 1)
    return;
  for (int col = Lane() * kChunk; col < cols; col += kWarpSize * kChunk)
    function(token, col);
}

template <typename Args>
struct LoneArgs : Args {
  int query_cols;
};

// The output is the token's own value. Nothing reads its log-sum-exp, which
// need only be finite.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    LoneForwardKernel(const LoneArgs<AttentionArgs<T>> a) {
  ForLoneChunks(a, a.query_cols, [&](int token, int col) {
    const int head = col / a.head_size;
    const int within = col % a.head_size;
    a.out.Write(token, col,
                a.v.template Read<kChunk>(
                    token, head / a.group * a.head_size + within));
    if (within == 0) Store(a.log_sum_exp.At(token, head), 0.0F);
  });
}

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    LoneBackwardKernel(const LoneArgs<AttentionGradientArgs<T>> a) {
  ForLoneChunks(a, a.query_cols / a.group, [&](int token, int col) {
    Floats<kChunk> d_v{};
    for (int i = 0; i < a.group; ++i) {
      const int query_col =
          (col / a.head_size * a.group + i) * a.head_size + col % a.head_size;
      d_v = d_v + a.d_out.template Read<kChunk>(token, query_col);
      a.d_q.Write(token, query_col, Floats<kChunk>{});
    }
    a.d_k.Write(token, col, Floats<kChunk>{});
    a.d_v.Write(token, col, d_v);
  });
}

Grid WarpForEachToken(const AttentionForward& op) {
  return {.blocks = CeilDiv(op.q.rows, kBlockThreads / kWarpSize)};
}

}  // namespace

cudaError_t FillDocumentTable(
    const Tensor& positions, int slots,
    const std::array<int64_t, DocumentTable::kMostMatrices>& strides,
    DocumentTable* table, const Queue& queue) {
  DocumentTableArgs args{positions.As<int32_t>(),
                         static_cast<int>(positions.cols), slots, table};
  std::ranges::copy(strides, args.strides);
  return Launch(queue, DocumentTableKernel,
                {.shared_bytes = kBlockThreads * sizeof(int)}, args);
}

cudaError_t RunLoneTokens(const AttentionForward& op, const Queue& queue) {
  return WithHeadSize(op, [&]<typename T, int D>(Instance<T, D>) {
    return Launch(queue, LoneForwardKernel<T>, WarpForEachToken(op),
                  {AttentionArgs<T>::Of(op), static_cast<int>(op.q.cols)});
  });
}

cudaError_t RunLoneTokens(const AttentionBackward& op, const Queue& queue) {
  return WithHeadSize(op.forward, [&]<typename T, int D>(Instance<T, D>) {
    return Launch(
        queue, LoneBackwardKernel<T>, WarpForEachToken(op.forward),
        {AttentionGradientArgs<T>::Of(op), static_cast<int>(op.d_q.cols)});
  });
}

}  // namespace lockstep::cuda
