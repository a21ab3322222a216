// The delta rule token by token, in FP32, for any type and head size. A team of
// lanes keeps one line of a state in registers. Columns are independent. So are
// rows, once each token's error e = v - Sᵀk and the gradient du of its update
// βe are known, and the rows' sweeps then give dQ and dK with no sum across
// teams.
#include "kernels/cuda/linear_attention/rule_args.h"
#include "kernels/cuda/reduce.h"
#include "kernels/cuda/teams.h"
#include "kernels/cuda/warps.h"

namespace lockstep::cuda {
namespace {

template <typename T>
struct RecurrenceArgs : DeltaRuleArgs<T> {
  using DeltaRuleArgs<T>::DeltaRuleArgs;

  // Only for gradients.
  Matrix<float> errors = {}, d_updates = {};   // [tokens, H·dv]
  Matrix<float> head_d_q = {}, head_d_k = {};  // [tokens, H·dk]
  // After each chunk: its state, and each column's dot(S, dS).
  float* chunk_states = nullptr;
  float* overlaps = nullptr;
};

using LinePart = Floats<kValuesPerThread>;

__device__ __forceinline__ float DotInTeam(const LinePart& a,
                                           const LinePart& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kValuesPerThread; ++i) sum += a[i] * b[i];
  return ReduceLanes(sum, static_cast<int>(blockDim.x), Plus());
}

// A team's row or column of a state, or of its gradient.
template <typename T>
struct StateLine {
  __device__ StateLine(const RecurrenceArgs<T>& args, bool is_row) : a(args) {
    const int count = is_row ? a.key_size : a.value_size;
    const int64_t team = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    // A team past the last only joins in its warp's shuffles.
    inside = team < int64_t{a.sequences} * a.heads * count;
    index = static_cast<int>(team % count);
    head = static_cast<int>(team / count % a.heads);
    sequence = inside ? static_cast<int>(team / count / a.heads) : 0;
    size = is_row ? a.value_size : a.key_size;
    start = is_row ? index * a.value_size : index;
    step = is_row ? 1 : a.value_size;
  }

  __device__ bool leads() const { return inside && threadIdx.x == 0; }
  __device__ int key_col() const { return head / a.group * a.key_size; }
  __device__ int value_col() const { return head * a.value_size; }

  // The line in the state of that number, among `states`, which may be null.
  __device__ LinePart Get(const float* states, int64_t number) const {
    LinePart part{};
    if (states == nullptr || !inside) return part;
    states += number * a.key_size * a.value_size + start;
    ForOwnVectors<1>(
        size, [&](int i, int at) { part[i] = Load(states + at * step); });
    return part;
  }
  __device__ void Put(float* states, int64_t number) const {
    if (states == nullptr || !inside) return;
    states += number * a.key_size * a.value_size + start;
    ForOwnVectors<1>(
        size, [&](int i, int at) { Store(states + at * step, values[i]); });
  }

  // A token's vector that is as long as the line.
  template <typename Element>
  __device__ LinePart Read(const Matrix<Element>& matrix, int token,
                           int first_col) const {
    LinePart part{};
    ForOwnVectors<1>(size, [&](int i, int at) {
      part[i] = matrix.template Read<1>(token, first_col + at)[0];
    });
    return part;
  }

  __device__ void Add(float factor, const LinePart& part) {
#pragma unroll
    for (int i = 0; i < kValuesPerThread; ++i) values[i] += factor * part[i];
  }

  __device__ void Decay(int token) {
    const bool resets = Load(a.positions + token) == 0;
    const float decay = expf(Load(a.log_decay.At(token, head)));
#pragma unroll
    for (int i = 0; i < kValuesPerThread; ++i)
      values[i] = resets ? 0 : decay * values[i];
  }

  __device__ bool EndsChunk(int t) const {
    return t % kDeltaChunk == kDeltaChunk - 1 || t == a.length - 1;
  }
  __device__ int64_t ChunkOf(int t) const {
    return a.ChunkNumber(sequence, t / kDeltaChunk, head);
  }

  const RecurrenceArgs<T>& a;
  bool inside;
  int sequence, head, index;
  int size, start, step;
  LinePart values;
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    DeltaColumnsForwardKernel(const RecurrenceArgs<T> a) {
  StateLine<T> s(a, /*is_row=*/false);
  const int col = s.value_col() + s.index;
  s.values = s.Get(a.FirstState(), s.head);
  for (int t = 0; t < a.length; ++t) {
    const int token = s.sequence * a.length + t;
    const LinePart k = s.Read(a.k, token, s.key_col());
    const float v = a.v.template Read<1>(token, col)[0];
    const float beta = Load(a.beta.At(token, s.head));
    s.Decay(token);
    const float error = v - DotInTeam(s.values, k);
    s.Add(beta * error, k);
    if (a.out.present()) {
      const float out = DotInTeam(s.values, s.Read(a.q, token, s.key_col()));
      if (s.leads()) a.out.Write(token, col, Floats<1>{a.scale * out});
    }
    if (a.errors.present() && s.leads()) Store(a.errors.At(token, col), error);
    if (s.EndsChunk(t)) s.Put(a.chunk_states, s.ChunkOf(t));
  }
  s.Put(a.final_state, s.head);
}

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    DeltaColumnsBackwardKernel(const RecurrenceArgs<T> a) {
  StateLine<T> d(a, /*is_row=*/false);
  const int col = d.value_col() + d.index;
  d.values = d.Get(a.d_final_state, d.head);
  for (int t = a.length - 1; t >= 0; --t) {
    if (d.EndsChunk(t)) {
      const float overlap =
          DotInTeam(d.values, d.Get(a.chunk_states, d.ChunkOf(t)));
      if (d.leads())
        Store(a.overlaps + d.ChunkOf(t) * a.value_size + d.index, overlap);
    }
    const int token = d.sequence * a.length + t;
    const LinePart k = d.Read(a.k, token, d.key_col());
    const float beta = Load(a.beta.At(token, d.head));
    d.Add(a.scale * a.d_out.template Read<1>(token, col)[0],
          d.Read(a.q, token, d.key_col()));
    const float d_update = DotInTeam(d.values, k);
    d.Add(-beta * d_update, k);
    d.Decay(token);
    if (!d.leads()) continue;
    Store(a.d_updates.At(token, col), d_update);
    a.d_v.Write(token, col, Floats<1>{beta * d_update});
  }
}

// The rows of S give dQ and a part of dK, and those of dS the rest.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    DeltaRowsKernel(const RecurrenceArgs<T> a) {
  StateLine<T> s(a, /*is_row=*/true);
  const int key_col = s.key_col() + s.index;
  const int col = s.head * a.key_size + s.index;
  s.values = s.Get(a.FirstState(), s.head);
  for (int t = 0; t < a.length; ++t) {
    const int token = s.sequence * a.length + t;
    const float beta = Load(a.beta.At(token, s.head));
    s.Decay(token);
    const float d_k =
        -beta * DotInTeam(s.values, s.Read(a.d_updates, token, s.value_col()));
    s.Add(beta * a.k.template Read<1>(token, key_col)[0],
          s.Read(a.errors, token, s.value_col()));
    const float d_q =
        a.scale * DotInTeam(s.values, s.Read(a.d_out, token, s.value_col()));
    if (!s.leads()) continue;
    Store(a.head_d_q.At(token, col), d_q);
    Store(a.head_d_k.At(token, col), d_k);
  }

  StateLine<T>& d = s;
  d.values = d.Get(a.d_final_state, d.head);
  for (int t = a.length - 1; t >= 0; --t) {
    const int token = d.sequence * a.length + t;
    const float beta = Load(a.beta.At(token, d.head));
    d.Add(a.scale * a.q.template Read<1>(token, key_col)[0],
          d.Read(a.d_out, token, d.value_col()));
    const float d_k =
        beta * DotInTeam(d.values, d.Read(a.errors, token, d.value_col()));
    d.Add(-beta * a.k.template Read<1>(token, key_col)[0],
          d.Read(a.d_updates, token, d.value_col()));
    d.Decay(token);
    float* const sum = a.head_d_k.At(token, col);
    if (d.leads()) Store(sum, Load(sum) + d_k);
  }
  d.Put(a.d_state, d.head);
}

// A warp takes a chunk of a value head. A token's d_log_decay is the next one's
// plus dot(q, dQ) - dot(v, dV). Each chunk starts that sum anew, from
// dot(S, dS), so that its rounding errors do not pile up.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    DeltaDecayGradientKernel(const RecurrenceArgs<T> a) {
  const int64_t number = ItemOfWarp();
  const auto head = static_cast<int>(number % a.heads);
  const auto chunk = static_cast<int>(number / a.heads % a.chunks);
  const auto sequence = static_cast<int>(number / a.heads / a.chunks);
  if (sequence >= a.sequences) return;
  float d_log_decay = 0;  // This lane's share.
  ForVectorsOfLane<1>(a.value_size, [&](int j) {
    d_log_decay += Load(a.overlaps + number * a.value_size + j);
  });
  const int first = chunk * kDeltaChunk;
  for (int t = min(first + kDeltaChunk, a.length) - 1; t >= first; --t) {
    const int token = sequence * a.length + t;
    const float beta = Load(a.beta.At(token, head));
    float d_beta = 0;
    ForVectorsOfLane<1>(a.key_size, [&](int i) {
      d_log_decay +=
          a.q.template Read<1>(token, head / a.group * a.key_size + i)[0] *
          Load(a.head_d_q.At(token, head * a.key_size + i));
    });
    ForVectorsOfLane<1>(a.value_size, [&](int j) {
      const int col = head * a.value_size + j;
      const float d_update = Load(a.d_updates.At(token, col));
      d_log_decay -= beta * d_update * a.v.template Read<1>(token, col)[0];
      d_beta += d_update * Load(a.errors.At(token, col));
    });
    if (Load(a.positions + token) == 0) d_log_decay = 0;
    const Floats<2> sums =
        ReduceLanes(Floats<2>{d_log_decay, d_beta}, kWarpSize, Plus());
    if (threadIdx.x != 0) continue;
    Store(a.d_log_decay.At(token, head), sums[0]);
    Store(a.d_beta.At(token, head), sums[1]);
  }
}

// Sums dQ and dK over each key head's value heads.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    DeltaKeyGradientKernel(const RecurrenceArgs<T> a) {
  const auto [token, col, inside] =
      Cells{a.sequences * a.length, a.heads / a.group * a.key_size}.Own<1>();
  if (!inside) return;
  const int64_t first =
      col / a.key_size * a.group * a.key_size + col % a.key_size;
  Floats<1> d_q{}, d_k{};
  for (int i = 0; i < a.group; ++i) {
    d_q[0] += Load(a.head_d_q.At(token, first + i * a.key_size));
    d_k[0] += Load(a.head_d_k.At(token, first + i * a.key_size));
  }
  a.d_q.Write(token, col, d_q);
  a.d_k.Write(token, col, d_k);
}

template <typename T>
cudaError_t RunRecurrence(const DeltaRuleBackward& op, const DeltaPass& pass,
                          const Queue& queue) {
  RecurrenceArgs<T> a(op, pass);
  // A block is one warp, so that a few heads still reach every multiprocessor.
  const auto lines = [&](int count, int size) {
    const int team = TeamFor(size);
    return Grid{
        .blocks = CeilDiv(pass.sequences * a.heads * count, kWarpSize / team),
        .threads = team,
        .threads_y = kWarpSize / team};
  };
  const Grid columns = lines(a.value_size, a.key_size);
  if (pass.goal != DeltaPass::Goal::kGradients)
    return Launch(queue, DeltaColumnsForwardKernel<T>, columns, a);

  float* scratch = pass.scratch;
  const auto by_token = [&](int size) {
    const int64_t cols = int64_t{a.heads} * size;
    return Matrix<float>{TakeScratch<float>(scratch, pass.tokens.size() * cols),
                         cols};
  };
  a.errors = by_token(a.value_size);
  a.d_updates = by_token(a.value_size);
  a.head_d_q = by_token(a.key_size);
  a.head_d_k = by_token(a.key_size);
  a.overlaps = TakeScratch<float>(scratch, a.all_chunks() * a.value_size);
  a.chunk_states = scratch;
  for (const auto& [kernel, grid] :
       {std::pair{&DeltaColumnsForwardKernel<T>, columns},
        {&DeltaColumnsBackwardKernel<T>, columns},
        {&DeltaRowsKernel<T>, lines(a.key_size, a.value_size)},
        {&DeltaDecayGradientKernel<T>, GridOfWarps(a.all_chunks())},
        {&DeltaKeyGradientKernel<T>,
         GridOver({pass.tokens.size(), op.d_q.cols})}}) {
    if (const cudaError_t error = Launch(queue, kernel, grid, a)) return error;
  }
  return cudaSuccess;
}

cudaError_t RunRecurrence(const DeltaRuleBackward& op,
                          const std::vector<DeltaPass>& passes,
                          const Queue& queue) {
  return WithType(op.forward.q.dtype, [&]<typename T>(Instance<T>) {
    for (const DeltaPass& pass : passes) {
      if (const cudaError_t error = RunRecurrence<T>(op, pass, queue))
        return error;
    }
    return cudaSuccess;
  });
}

}  // namespace

cudaError_t Run(const DeltaRuleForward& op, const Queue& queue) {
  return RunRecurrence({.forward = op}, PassesOf(op), queue);
}

cudaError_t Run(const DeltaRuleBackward& op, const Queue& queue) {
  return RunRecurrence(op, PassesOf(op), queue);
}

}  // namespace lockstep::cuda
