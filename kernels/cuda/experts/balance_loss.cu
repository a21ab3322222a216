// A document may have one token or 100,000. So fixed chunks of tokens are
// summed first, whatever their documents. A warp for each document then adds
// the chunks that lie inside it to the tokens at its two ends, and writes its
// loss and its first token's gradient, which a last kernel copies to the
// others.
#include "kernels/cuda/experts/load_counts.h"
#include "kernels/cuda/reduce.h"
#include "kernels/cuda/warps.h"

namespace lockstep::cuda {
namespace {

constexpr int64_t kLeastChunkTokens = 64;
constexpr int64_t kMostTokenChunks = 1024;
static_assert(2 * kMostTokenChunks * kMaxExperts * sizeof(float) <=
              kScratchBytes);

// A row for each token, or for each chunk.
struct Tallies {
  Matrix<float> picks, probabilities;
};

template <int V>
struct TallySums {
  __device__ void Add(const Tallies& from, Range rows, int64_t col) {
#pragma unroll 4
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      picks = picks + from.picks.Read<V>(row, col);
      probabilities = probabilities + from.probabilities.Read<V>(row, col);
    }
  }

  Floats<V> picks, probabilities;
};

struct TallyArgs {
  Cells cells;
  TokenDocuments documents;
  Matrix<float> probabilities;
  Matrix<int32_t> picks;
  int picks_each;
  Tallies sums;
};

// A token's picks differ, so no two threads add to the same count.
template <int V>
__global__ void __launch_bounds__(kBlockThreads)
    TallyRoutingKernel(const TallyArgs a) {
  const auto [token, col, inside] = a.cells.Own<V>();
  if (!inside || a.documents.IsPadding(token)) return;
  a.sums.probabilities.Write(token, col,
                             a.sums.probabilities.Read<V>(token, col) +
                                 a.probabilities.Read<V>(token, col));
  for (int64_t j = col / V; j < a.picks_each; j += a.cells.vectors_per_row) {
    float* count = a.sums.picks.At(token, Load(a.picks.At(token, j)));
    Store(count, Load(count) + 1);
  }
}

struct BalanceArgs {
  Cells cells;  // Of the kernel at hand.
  TokenDocuments documents;
  Tallies tokens, chunks;
  int64_t chunk_tokens;
  int experts;
  float layers;
  float* losses;
  Matrix<float> d_probabilities;
  float coefficient;
  const double* document_count;
  const UpdateState* state;
};

template <int V>
__global__ void __launch_bounds__(kBlockThreads)
    BalanceChunksKernel(const BalanceArgs a) {
  const auto [chunk, col, inside] = a.cells.Own<V>();
  if (!inside) return;
  TallySums<V> sums{};
  sums.Add(a.tokens, {chunk * a.chunk_tokens, (chunk + 1) * a.chunk_tokens},
           col);
  a.chunks.picks.Write(chunk, col, sums.picks);
  a.chunks.probabilities.Write(chunk, col, sums.probabilities);
}

// By bisection.
__device__ __forceinline__ int64_t EndOfDocument(const TokenDocuments& all,
                                                 int64_t first) {
  int64_t inside = first;
  int64_t end = all.tokens;
  while (end - inside > 1) {
    const int64_t middle = (inside + end) / 2;
    if (all.FirstOf(middle) == first) {
      inside = middle;
    } else {
      end = middle;
    }
  }
  return end;
}

// A warp for each token, of which those that start a document have work.
template <int V>
__global__ void __launch_bounds__(kBlockThreads)
    BalanceDocumentsKernel(const BalanceArgs a) {
  const int64_t first = ItemOfWarp();
  if (first >= a.documents.tokens) return;
  if (a.documents.FirstOf(first) != first) {
    if (threadIdx.x == 0) Store(a.losses + first, 0.0F);
    return;
  }
  const int64_t end = EndOfDocument(a.documents, first);
  // A division in 64 bits is a call, around which registers would spill.
  const auto chunk_of = [&](int64_t token) {
    return static_cast<uint32_t>(token) / static_cast<uint32_t>(a.chunk_tokens);
  };
  const Range chunks{chunk_of(first + a.chunk_tokens - 1), chunk_of(end)};
  const Range chunked = chunks.size() > 0 ? Range{chunks.begin * a.chunk_tokens,
                                                  chunks.end * a.chunk_tokens}
                                          : Range{end, end};
  const bool is_padding = a.documents.IsPadding(first);
  const float rows = a.layers * static_cast<float>(end - first);
  const float factor = __fdividef(static_cast<float>(a.experts), rows * rows);
  const float scale =
      a.d_probabilities.present()
          ? __fdividef(
                a.coefficient * static_cast<float>(Load(&a.state->loss_scale)),
                fmaxf(static_cast<float>(Load(a.document_count)), 1))
          : 0;
  float dot = 0;
  ForVectorsOfLane<V>(a.experts, [&](int col) {
    TallySums<V> sums{};
    if (!is_padding) {
      // The small terms go first, so that less of them is rounded away.
      sums.Add(a.tokens, {first, chunked.begin}, col);
      sums.Add(a.tokens, {chunked.end, end}, col);
      sums.Add(a.chunks, chunks, col);
    }
#pragma unroll
    for (int i = 0; i < V; ++i) {
      dot += sums.picks[i] * sums.probabilities[i];
      sums.picks[i] *= factor * scale;
    }
    if (a.d_probabilities.present())
      a.d_probabilities.Write(first, col, sums.picks);
  });
  dot = ReduceLanes(dot, kWarpSize, Plus());
  if (threadIdx.x == 0) Store(a.losses + first, factor * dot);
}

template <int V>
__global__ void __launch_bounds__(kBlockThreads)
    BalanceGradientKernel(const BalanceArgs a) {
  const auto [token, col, inside] = a.cells.Own<V>();
  if (!inside) return;
  const int64_t first = a.documents.FirstOf(token);
  if (first != token)
    a.d_probabilities.Write(token, col, a.d_probabilities.Read<V>(first, col));
}

template <int V>
cudaError_t Tally(const TallyRouting& op, const Queue& queue) {
  const Cells cells{op.probabilities.rows, op.probabilities.cols / V};
  return Launch(queue, TallyRoutingKernel<V>, GridOver(cells),
                {cells,
                 TokenDocuments::Of(op.positions, op.targets),
                 Matrix<float>::Of(op.probabilities),
                 Matrix<int32_t>::Of(op.picks),
                 static_cast<int>(op.picks.cols),
                 {Matrix<float>::Of(op.pick_counts),
                  Matrix<float>::Of(op.probability_sums)}});
}

template <int V>
cudaError_t Balance(const BalanceLoss& op, const Queue& queue) {
  const int64_t tokens = op.pick_counts.rows;
  const int64_t experts = op.pick_counts.cols;
  const int64_t chunk_tokens =
      std::max(kLeastChunkTokens, CeilDiv(tokens, kMostTokenChunks));
  auto* scratch = reinterpret_cast<float*>(queue.scratch);
  BalanceArgs args{
      .cells = {tokens / chunk_tokens, experts / V},
      .documents = TokenDocuments::Of(op.positions, op.targets),
      .tokens = {Matrix<float>::Of(op.pick_counts),
                 Matrix<float>::Of(op.probability_sums)},
      .chunks = {{scratch, 2 * experts}, {scratch + experts, 2 * experts}},
      .chunk_tokens = chunk_tokens,
      .experts = static_cast<int>(experts),
      .layers = static_cast<float>(op.layers),
      .losses = op.losses.As<float>(),
      .d_probabilities = Matrix<float>::Of(op.d_probabilities),
      .coefficient = op.coefficient,
      .document_count = op.documents,
      .state = op.state};
  cudaError_t error =
      Launch(queue, BalanceChunksKernel<V>, GridOver(args.cells), args);
  if (error != cudaSuccess) return error;
  error = Launch(queue, BalanceDocumentsKernel<V>, GridOfWarps(tokens), args);
  if (error != cudaSuccess || !op.d_probabilities.present()) return error;
  args.cells.rows = tokens;
  return Launch(queue, BalanceGradientKernel<V>, GridOver(args.cells), args);
}

}  // namespace

cudaError_t Run(const TallyRouting& op, const Queue& queue) {
  if (const cudaError_t error = AddLoads(op, queue)) return error;
  return Vectorizes(kMostlyFp32, {op.probabilities, op.probability_sums})
             ? Tally<kMostlyFp32>(op, queue)
             : Tally<1>(op, queue);
}

cudaError_t Run(const BalanceLoss& op, const Queue& queue) {
  return Vectorizes(kMostlyFp32,
                    {op.pick_counts, op.probability_sums, op.d_probabilities})
             ? Balance<kMostlyFp32>(op, queue)
             : Balance<1>(op, queue);
}

}  // namespace lockstep::cuda
