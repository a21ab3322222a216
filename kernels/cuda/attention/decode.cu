// Attention for a few queries over many cached keys, which reading those keys
// bounds. A query's keys are cut into parts, so that one query fills the GPU.
// A team of threads runs the online softmax over each part, and a
// second kernel merges the parts.
#include <cfloat>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/reduce.h"
#include "kernels/cuda/teams.h"

namespace lockstep::cuda {
namespace {

constexpr int kKeysAtOnce = 4;

template <typename T>
struct DecodeArgs {
  Matrix<T> q, k, v, out;
  Matrix<float> log_sum_exp;
  // A row for each team: its part's output, and the logarithm of its weight.
  // Absent where each query has one part.
  Matrix<float> part_out;
  float* part_log2_sum;
  int queries;
  int keys;
  int most_seen;  // The keys of the query that sees the most.
  int heads;
  int head_size;
  int group;  // Query heads for each key head.
  int parts;
  int part_keys;
  float log2_scale;
};

// Teams are numbered by query, part and head, so that neighbours share keys.
template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    DecodeKernel(const DecodeArgs<T> a) {
  constexpr int kVectors = kValuesPerThread / V;
  const int64_t team = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const auto head = static_cast<int>(team % a.heads);
  const auto part = static_cast<int>(team / a.heads % a.parts);
  const auto query = static_cast<int>(team / a.heads / a.parts);
  // A team past the last only joins in the reductions.
  const int width = query < a.queries ? a.head_size : 0;
  const int end = a.keys - a.queries + query + 1;
  const int begin = max(0, end - a.most_seen) + part * a.part_keys;
  const int key_col = head / a.group * a.head_size;
  Floats<V> q[kVectors] = {};
  ForOwnVectors<V>(width, [&](int i, int col) {
    q[i] = a.q.template Read<V>(query, head * a.head_size + col);
  });

  Floats<V> out[kVectors] = {};
  float largest = -FLT_MAX;
  float sum = 0;
#pragma unroll 1
  for (int first = begin; first < begin + a.part_keys; first += kKeysAtOnce) {
    Stored<T, V> k[kKeysAtOnce][kVectors] = {};
    Stored<T, V> v[kKeysAtOnce][kVectors] = {};
#pragma unroll
    for (int n = 0; n < kKeysAtOnce; ++n) {
      ForOwnVectors<V>(first + n < end ? width : 0, [&](int i, int col) {
        k[n][i] = a.k.template ReadStored<V>(first + n, key_col + col);
        v[n][i] = a.v.template ReadStored<V>(first + n, key_col + col);
      });
    }
#pragma unroll
    for (int n = 0; n < kKeysAtOnce; ++n) {
      float dot = 0;
      ForOwnVectors<V>(width, [&](int i, int /*col*/) {
        const Floats<V> key = Widen(k[n][i]);
        for (int j = 0; j < V; ++j) dot += q[i][j] * key[j];
      });
      dot = ReduceAcrossX(dot, Plus());
      const float score = first + n < end ? dot * a.log2_scale : -INFINITY;
      const float raised = fmaxf(largest, score);
      const float shrink = Exp2(largest - raised);
      const float weight = Exp2(score - raised);
      largest = raised;
      sum = sum * shrink + weight;
      ForOwnVectors<V>(width, [&](int i, int /*col*/) {
        const Floats<V> value = Widen(v[n][i]);
        for (int j = 0; j < V; ++j)
          out[i][j] = out[i][j] * shrink + weight * value[j];
      });
    }
  }

  // An early query's last parts have no keys.
  const float share = begin < end ? __fdividef(1, sum) : 0;
  ForOwnVectors<V>(width, [&](int i, int col) {
    for (int j = 0; j < V; ++j) out[i][j] *= share;
    if (a.part_out.present()) {
      a.part_out.Write(team, col, out[i]);
    } else {
      a.out.Write(query, head * a.head_size + col, out[i]);
    }
  });
  if (width == 0 || threadIdx.x > 0) return;
  const float log2_sum = largest + log2f(sum);
  if (a.part_out.present()) {
    Store(a.part_log2_sum + team, log2_sum);
  } else if (a.log_sum_exp.present()) {
    Store(a.log_sum_exp.At(query, head), log2_sum * (1 / kLog2E));
  }
}

// A block for each head of each query, and a thread for each of its columns.
template <typename T>
__global__ void __launch_bounds__(kMaxHeadSize)
    MergeDecodedKernel(const DecodeArgs<T> a) {
  const auto head = static_cast<int>(blockIdx.x % a.heads);
  const auto query = static_cast<int>(blockIdx.x / a.heads);
  const auto col = static_cast<int>(threadIdx.x);
  const auto team = [&](int part) {
    return (query * a.parts + part) * a.heads + head;
  };
  float largest = -FLT_MAX;
#pragma unroll 8
  for (int part = 0; part < a.parts; ++part)
    largest = fmaxf(largest, Load(a.part_log2_sum + team(part)));
  float sum = 0;
  float out = 0;
#pragma unroll 8
  for (int part = 0; part < a.parts; ++part) {
    const float weight = Exp2(Load(a.part_log2_sum + team(part)) - largest);
    sum += weight;
    out += weight * Load(a.part_out.At(team(part), col));
  }
  a.out.Write(query, head * a.head_size + col, Floats<1>{__fdividef(out, sum)});
  if (a.log_sum_exp.present() && col == 0)
    Store(a.log_sum_exp.At(query, head), (largest + log2f(sum)) * (1 / kLog2E));
}

// The cut depends on the shape alone, so that every GPU gives the same bits.
int64_t KeysInEachPart(int64_t most_seen, int64_t query_heads) {
  constexpr int64_t kLeastKeys = 32;
  constexpr int64_t kMostParts = 128;
  constexpr int64_t kMostTeams = 4096;
  static_assert(kMostTeams * (kMaxHeadSize + 1) * sizeof(float) <=
                kScratchBytes);
  const int64_t parts =
      std::clamp<int64_t>(kMostTeams / query_heads, 1, kMostParts);
  return RoundUp(std::max(kLeastKeys, CeilDiv(most_seen, parts)), kKeysAtOnce);
}

template <typename T, int V>
cudaError_t Decode(const DecodeAttention& op, const Queue& queue) {
  const int64_t heads = op.q.cols / op.head_size;
  const int64_t most_seen = op.KeysOf(op.q.rows - 1).size();
  const int64_t part_keys = KeysInEachPart(most_seen, op.q.rows * heads);
  const int64_t parts = CeilDiv(most_seen, part_keys);
  const int64_t teams = op.q.rows * parts * heads;
  auto* scratch = reinterpret_cast<float*>(queue.scratch);
  const DecodeArgs<T> args{
      .q = Matrix<T>::Of(op.q),
      .k = Matrix<T>::Of(op.k),
      .v = Matrix<T>::Of(op.v),
      .out = Matrix<T>::Of(op.out),
      .log_sum_exp = Matrix<float>::Of(op.log_sum_exp),
      .part_out = {parts > 1 ? scratch : nullptr, op.head_size},
      .part_log2_sum = parts > 1 ? scratch + teams * op.head_size : nullptr,
      .queries = static_cast<int>(op.q.rows),
      .keys = static_cast<int>(op.k.rows),
      .most_seen = static_cast<int>(most_seen),
      .heads = static_cast<int>(heads),
      .head_size = static_cast<int>(op.head_size),
      .group = static_cast<int>(op.q.cols / op.k.cols),
      .parts = static_cast<int>(parts),
      .part_keys = static_cast<int>(part_keys),
      .log2_scale = op.scale * kLog2E};
  const int team = TeamFor(op.head_size);
  const cudaError_t error =
      Launch(queue, DecodeKernel<T, V>,
             {.blocks = CeilDiv(teams, kBlockThreads / team),
              .threads = team,
              .threads_y = kBlockThreads / team,
              .shared_bytes = kReductionBytes},
             args);
  if (error != cudaSuccess || parts == 1) return error;
  return Launch(queue, MergeDecodedKernel<T>,
                {.blocks = op.q.rows * heads, .threads = args.head_size}, args);
}

}  // namespace

cudaError_t Run(const DecodeAttention& op, const Queue& queue) {
  static_assert(kMaxHeadSize <= kBlockThreads * kValuesPerThread);
  if (op.head_size > kMaxHeadSize) return cudaErrorNotSupported;
  return WithVectors<kMostlyCompute>(
      op.q.dtype, {op.q, op.k, op.v, op.out, op.q.Cols({0, op.head_size})},
      [&]<typename T, int V>(Instance<T, V>) {
        return Decode<T, V>(op, queue);
      });
}

}  // namespace lockstep::cuda
