// Attention in FP32 arithmetic, for any head size and alignment. A block has a
// thread for each pair of tokens in a square, and keeps its operands and sums
// in shared memory. threadIdx.y is the token that the block owns.
#include "kernels/cuda/attention/args.h"
#include "kernels/cuda/reduce.h"

namespace lockstep::cuda {
namespace {

constexpr int kMostSide = 16;

__device__ int Side() { return static_cast<int>(blockDim.x); }

// An odd pitch spreads a column over the banks.
__host__ __device__ constexpr int PitchOf(int cols) { return cols | 1; }

// Side() rows of floats in shared memory.
class Panel {
 public:
  // Takes them from `next`.
  __device__ Panel(float*& next, int cols) : data_(next), cols_(cols) {
    next += Side() * PitchOf(cols);
  }

  __device__ float* Row(unsigned row) const {
    return data_ + row * PitchOf(cols_);
  }
  __device__ float& OwnPair() const { return Row(threadIdx.y)[threadIdx.x]; }

  // Calls function(col, element) for this thread's share of its row.
  template <typename Function>
  __device__ void ForOwn(Function function) const {
    for (auto col = static_cast<int>(threadIdx.x); col < cols_; col += Side())
      function(col, Row(threadIdx.y)[col]);
  }

  __device__ void Clear() const {
    ForOwn([](int /*col*/, float& element) { element = 0; });
  }

  template <typename T>
  __device__ void Fill(const Matrix<T>& from, int head, int first,
                       int tokens) const {
    const int token = first + static_cast<int>(threadIdx.y);
    ForOwn([&](int col, float& element) {
      element = token < tokens
                    ? from.template Read<1>(token, head * cols_ + col)[0]
                    : 0;
    });
  }

  template <typename T>
  __device__ void Deliver(const Matrix<T>& to, int head, int first, int tokens,
                          float factor) const {
    const int token = first + static_cast<int>(threadIdx.y);
    if (token >= tokens) return;
    ForOwn([&](int col, float element) {
      to.Write(token, head * cols_ + col, Floats<1>{element * factor});
    });
  }

  // Of our row threadIdx.y with the other's row threadIdx.x.
  __device__ float Dot(const Panel& other) const {
    float sum = 0;
    for (int col = 0; col < cols_; ++col)
      sum += Row(threadIdx.y)[col] * other.Row(threadIdx.x)[col];
    return sum;
  }

  // this = this * keep + weights · values
  __device__ void Accumulate(const Panel& weights, const Panel& values,
                             float keep = 1) const {
    ForOwn([&](int col, float& element) {
      float sum = element * keep;
      for (int i = 0; i < Side(); ++i)
        sum += weights.Row(threadIdx.y)[i] * values.Row(i)[col];
      element = sum;
    });
  }

 private:
  float* data_;
  int cols_;
};

template <typename T>
__global__ void __launch_bounds__(kMostSide* kMostSide, 1)
    PlainForwardKernel(const AttentionArgs<T> a) {
  auto* next = reinterpret_cast<float*>(SharedMemory());
  const Panel q(next, a.head_size), k(next, a.head_size), v(next, a.head_size);
  const Panel out(next, a.head_size), scores(next, Side()),
      weights(next, Side());
  const int first = static_cast<int>(blockIdx.x) * Side();
  const auto head = static_cast<int>(blockIdx.y);
  const int query = first + static_cast<int>(threadIdx.y);
  const int first_key = a.FirstKey(query);
  q.Fill(a.q, head, first, a.tokens);
  out.Clear();
  float largest = -INFINITY;
  float sum = 0;
  for (int tile = a.FirstKey(first) / Side() * Side(); tile <= first;
       tile += Side()) {
    k.Fill(a.k, head / a.group, tile, a.tokens);
    v.Fill(a.v, head / a.group, tile, a.tokens);
    __syncthreads();
    const int key = tile + static_cast<int>(threadIdx.x);
    const bool seen = key >= first_key && key <= query;
    scores.OwnPair() = seen ? q.Dot(k) * a.scale : -INFINITY;
    __syncthreads();
    float raised = largest;
    for (int i = 0; i < Side(); ++i)
      raised = fmaxf(raised, scores.Row(threadIdx.y)[i]);
    // A query whose document starts in a later tile has seen nothing yet.
    const float base = raised == -INFINITY ? 0 : raised;
    const float shrink = expf(largest - base);
    largest = raised;
    weights.OwnPair() = expf(scores.OwnPair() - base);
    __syncthreads();
    sum *= shrink;
    for (int i = 0; i < Side(); ++i) sum += weights.Row(threadIdx.y)[i];
    out.Accumulate(weights, v, shrink);
    __syncthreads();
  }
  out.Deliver(a.out, head, first, a.tokens, 1 / sum);
  if (threadIdx.x == 0 && query < a.tokens)
    Store(a.log_sum_exp.At(query, head), largest + logf(sum));
}

// d_out · out, which the queries' kernel leaves for the keys'.
template <typename T>
__device__ float* DeltaOf(const AttentionGradientArgs<T>& a, int head,
                          int query) {
  return reinterpret_cast<float*>(a.stats) + int64_t{head} * a.tokens + query;
}

template <typename T>
__device__ bool Sees(const AttentionArgs<T>& a, int query, int key) {
  return query < a.tokens && key <= query && key >= a.FirstKey(query);
}

template <typename T>
__global__ void __launch_bounds__(kMostSide* kMostSide, 1)
    PlainQueryGradientKernel(const AttentionGradientArgs<T> a) {
  auto* next = reinterpret_cast<float*>(SharedMemory());
  const Panel q(next, a.head_size), k(next, a.head_size), v(next, a.head_size);
  const Panel d_out(next, a.head_size), d_q(next, a.head_size);
  const Panel d_scores(next, Side());
  const int first = static_cast<int>(blockIdx.x) * Side();
  const auto head = static_cast<int>(blockIdx.y);
  const int query = first + static_cast<int>(threadIdx.y);
  q.Fill(a.q, head, first, a.tokens);
  d_out.Fill(a.d_out, head, first, a.tokens);
  d_q.Fill(a.out, head, first, a.tokens);
  float delta = 0;
  d_q.ForOwn(
      [&](int col, float out) { delta += out * d_out.Row(threadIdx.y)[col]; });
  d_q.Clear();
  delta = ReduceLanes(delta, Side(), Plus());
  if (threadIdx.x == 0 && query < a.tokens)
    Store(DeltaOf(a, head, query), delta);
  for (int tile = a.FirstKey(first) / Side() * Side(); tile <= first;
       tile += Side()) {
    k.Fill(a.k, head / a.group, tile, a.tokens);
    v.Fill(a.v, head / a.group, tile, a.tokens);
    __syncthreads();
    d_scores.OwnPair() =
        Sees(a, query, tile + static_cast<int>(threadIdx.x))
            ? expf(q.Dot(k) * a.scale - Load(a.log_sum_exp.At(query, head))) *
                  (d_out.Dot(v) - delta)
            : 0;
    __syncthreads();
    d_q.Accumulate(d_scores, k);
    __syncthreads();
  }
  d_q.Deliver(a.d_q, head, first, a.tokens, a.scale);
}

template <typename T>
__global__ void __launch_bounds__(kMostSide* kMostSide, 1)
    PlainKeyGradientKernel(const AttentionGradientArgs<T> a) {
  auto* next = reinterpret_cast<float*>(SharedMemory());
  const Panel q(next, a.head_size), k(next, a.head_size), v(next, a.head_size);
  const Panel d_out(next, a.head_size), d_k(next, a.head_size);
  const Panel d_v(next, a.head_size), weights(next, Side()),
      d_scores(next, Side());
  const int first = static_cast<int>(blockIdx.x) * Side();
  const auto key_head = static_cast<int>(blockIdx.y);
  k.Fill(a.k, key_head, first, a.tokens);
  v.Fill(a.v, key_head, first, a.tokens);
  d_k.Clear();
  d_v.Clear();
  for (int head = key_head * a.group; head < (key_head + 1) * a.group; ++head) {
    for (int tile = first; tile < a.tokens && a.FirstKey(tile) < first + Side();
         tile += Side()) {
      q.Fill(a.q, head, tile, a.tokens);
      d_out.Fill(a.d_out, head, tile, a.tokens);
      __syncthreads();
      const int query = tile + static_cast<int>(threadIdx.x);
      weights.OwnPair() = d_scores.OwnPair() = 0;
      if (Sees(a, query, first + static_cast<int>(threadIdx.y))) {
        weights.OwnPair() =
            expf(k.Dot(q) * a.scale - Load(a.log_sum_exp.At(query, head)));
        d_scores.OwnPair() =
            weights.OwnPair() * (v.Dot(d_out) - Load(DeltaOf(a, head, query)));
      }
      __syncthreads();
      d_v.Accumulate(weights, d_out);
      d_k.Accumulate(d_scores, q);
      __syncthreads();
    }
  }
  d_k.Deliver(a.d_k, key_head, first, a.tokens, a.scale);
  d_v.Deliver(a.d_v, key_head, first, a.tokens, 1);
}

// Over the heads of `owned`, with room for `panels` of a head and two of pairs.
Grid PlainGrid(const AttentionForward& op, const Tensor& owned, int panels) {
  // Six panels must fit the least shared memory of any GPU that we support.
  const int side = op.head_size > kMaxHeadSize / 2 ? kMostSide / 2 : kMostSide;
  const int floats =
      panels * PitchOf(static_cast<int>(op.head_size)) + 2 * PitchOf(side);
  return {.blocks = CeilDiv(owned.rows, side),
          .blocks_y = owned.cols / op.head_size,
          .threads = side,
          .threads_y = side,
          .shared_bytes = side * floats * int64_t{sizeof(float)}};
}

}  // namespace

cudaError_t RunPlain(const AttentionForward& op, const Queue& queue) {
  if (op.head_size > kMaxHeadSize) return cudaErrorNotSupported;
  return WithType(op.q.dtype, [&]<typename T>(Instance<T>) {
    return Launch(queue, PlainForwardKernel<T>, PlainGrid(op, op.q, 4),
                  AttentionArgs<T>::Of(op));
  });
}

cudaError_t RunPlain(const AttentionBackward& op, const Queue& queue) {
  const AttentionForward& in = op.forward;
  if (in.head_size > kMaxHeadSize) return cudaErrorNotSupported;
  return WithType(in.q.dtype, [&]<typename T>(Instance<T>) {
    const auto args = AttentionGradientArgs<T>::Of(op);
    const cudaError_t error = Launch(queue, PlainQueryGradientKernel<T>,
                                     PlainGrid(in, in.q, 5), args);
    if (error != cudaSuccess) return error;
    return Launch(queue, PlainKeyGradientKernel<T>, PlainGrid(in, in.k, 6),
                  args);
  });
}

}  // namespace lockstep::cuda
