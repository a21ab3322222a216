// Gates: on a row of values, a warp for each token, and the delta rule's own,
// a thread for each head.
#include "kernels/cuda/activation.h"
#include "kernels/cuda/reduce.h"
#include "kernels/cuda/warps.h"

namespace lockstep::cuda {
namespace {

__device__ __forceinline__ ValueAndSlope GateOf(GateKind kind, float x) {
  if (kind == GateKind::kSilu) return Activate<Activation::kSwiGlu>(x);
  const float sigmoid = __fdividef(1, 1 + Exp2(-kLog2E * x));
  return {sigmoid, sigmoid * (1 - sigmoid)};
}

template <typename T>
struct RowGateArgs {
  template <int V>
  __device__ Floats<V> Gates(int64_t token, int col) const {
    if (!is_single) return gate.template Read<V>(token, col);
    Floats<V> all;
    const float only = gate.template Read<1>(token, 0)[0];
#pragma unroll
    for (int i = 0; i < V; ++i) all[i] = only;
    return all;
  }

  GateKind kind;
  Matrix<T> x, gate;
  int64_t tokens;
  int width;
  bool is_single;
  Matrix<T> addend = {}, out = {};
  Matrix<T> d_out = {}, d_x = {}, d_gate = {};
};

template <typename T, typename Gate>
RowGateArgs<T> RowGateArgsOf(const Gate& op) {
  return {.kind = op.kind,
          .x = Matrix<T>::Of(op.x),
          .gate = Matrix<T>::Of(op.gate),
          .tokens = op.x.rows,
          .width = static_cast<int>(op.x.cols),
          .is_single = op.gate.cols == 1};
}

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    GateForwardKernel(const RowGateArgs<T> a) {
  const int64_t token = ItemOfWarp();
  if (token >= a.tokens) return;
  ForVectorsOfLane<V>(a.width, [&](int col) {
    const Floats<V> x = a.x.template Read<V>(token, col);
    const Floats<V> gates = a.template Gates<V>(token, col);
    Floats<V> out = a.addend.template ReadOrZero<V>(token, col);
#pragma unroll
    for (int i = 0; i < V; ++i) out[i] += x[i] * GateOf(a.kind, gates[i]).value;
    a.out.Write(token, col, out);
  });
}

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    GateBackwardKernel(const RowGateArgs<T> a) {
  const int64_t token = ItemOfWarp();
  if (token >= a.tokens) return;
  float total = 0;
  ForVectorsOfLane<V>(a.width, [&](int col) {
    const Floats<V> x = a.x.template Read<V>(token, col);
    const Floats<V> gates = a.template Gates<V>(token, col);
    const Floats<V> d_out = a.d_out.template Read<V>(token, col);
    Floats<V> d_x, d_gate;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const auto [value, slope] = GateOf(a.kind, gates[i]);
      d_x[i] = d_out[i] * value;
      d_gate[i] = d_out[i] * x[i] * slope;
      total += d_gate[i];
    }
    a.d_x.Write(token, col, d_x);
    if (!a.is_single) a.d_gate.Write(token, col, d_gate);
  });
  if (!a.is_single) return;
  __syncwarp();  // One lane may overwrite the gate that they all read.
  total = ReduceLanes(total, kWarpSize, Plus());
  if (threadIdx.x == 0) a.d_gate.Write(token, 0, Floats<1>{total});
}

// A parameter in FP32 or in the compute type.
template <typename T>
struct HeadParameter {
  static HeadParameter Of(const Tensor& t) {
    return {Matrix<T>::Of(t), t.dtype == DType::kF32};
  }
  __device__ float operator[](int64_t head) const {
    return is_fp32 ? Load(reinterpret_cast<const float*>(values.data) + head)
                   : values.template Read<1>(0, head)[0];
  }

  Matrix<T> values;
  bool is_fp32;
};

template <typename T>
struct DeltaGateArgs {
  // Slice s has tokens s, s + slices and so on.
  static DeltaGateArgs Of(const DeltaGatesForward& op, int64_t slices) {
    return {.a = Matrix<T>::Of(op.a),
            .b = Matrix<T>::Of(op.b),
            .a_log = HeadParameter<T>::Of(op.a_log),
            .dt_bias = HeadParameter<T>::Of(op.dt_bias),
            .tokens = op.a.rows,
            .slices = {slices, op.a.cols}};
  }

  struct Gates {
    float log_decay;
    float log_decay_slope;
    float beta;
  };
  __device__ Gates At(int64_t token, int64_t head) const {
    const float x = a.template Read<1>(token, head)[0] + dt_bias[head];
    const float rate = -expf(a_log[head]);
    return {
        rate * (fmaxf(x, 0) + log1pf(expf(-fabsf(x)))),
        rate * GateOf(GateKind::kSigmoid, x).value,
        GateOf(GateKind::kSigmoid, b.template Read<1>(token, head)[0]).value};
  }

  Matrix<T> a, b;
  HeadParameter<T> a_log, dt_bias;
  int64_t tokens;
  Cells slices;
  Matrix<float> log_decay = {}, beta = {};  // Or their gradients.
  Matrix<T> d_a = {}, d_b = {};
  Matrix<float> sums = {};  // [slices, 2H]: for d_a_log, then for d_dt_bias
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    DeltaGatesForwardKernel(const DeltaGateArgs<T> a) {
  const auto [token, head, inside] = a.slices.template Own<1>();
  if (!inside) return;
  const auto gates = a.At(token, head);
  Store(a.log_decay.At(token, head), gates.log_decay);
  Store(a.beta.At(token, head), gates.beta);
}

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    DeltaGatesBackwardKernel(const DeltaGateArgs<T> a) {
  const auto [slice, head, inside] = a.slices.template Own<1>();
  if (!inside) return;
  float d_a_log = 0;
  float d_dt_bias = 0;
  for (int64_t token = slice; token < a.tokens; token += a.slices.rows) {
    const auto gates = a.At(token, head);
    const float d_log_decay = Load(a.log_decay.At(token, head));
    const float d_beta = Load(a.beta.At(token, head));
    const float d_a = d_log_decay * gates.log_decay_slope;
    d_a_log += d_log_decay * gates.log_decay;
    d_dt_bias += d_a;
    a.d_a.Write(token, head, Floats<1>{d_a});
    a.d_b.Write(token, head, Floats<1>{d_beta * gates.beta * (1 - gates.beta)});
  }
  Store(a.sums.At(slice, head), d_a_log);
  Store(a.sums.At(slice, a.slices.vectors_per_row + head), d_dt_bias);
}

Tensor UnlessSingle(const Tensor& gate) {
  return gate.cols == 1 ? Tensor() : gate;
}

}  // namespace

cudaError_t Run(const GateForward& op, const Queue& queue) {
  return WithVectors<kMostlyCompute>(
      op.x.dtype, {op.x, UnlessSingle(op.gate), op.addend, op.out},
      [&]<typename T, int V>(Instance<T, V>) {
        RowGateArgs<T> args = RowGateArgsOf<T>(op);
        args.addend = Matrix<T>::Of(op.addend);
        args.out = Matrix<T>::Of(op.out);
        return Launch(queue, GateForwardKernel<T, V>, GridOfWarps(args.tokens),
                      args);
      });
}

cudaError_t Run(const GateBackward& op, const Queue& queue) {
  return WithVectors<kMostlyCompute>(
      op.x.dtype,
      {op.x, UnlessSingle(op.gate), op.d_out, op.d_x, UnlessSingle(op.d_gate)},
      [&]<typename T, int V>(Instance<T, V>) {
        RowGateArgs<T> args = RowGateArgsOf<T>(op);
        args.d_out = Matrix<T>::Of(op.d_out);
        args.d_x = Matrix<T>::Of(op.d_x);
        args.d_gate = Matrix<T>::Of(op.d_gate);
        return Launch(queue, GateBackwardKernel<T, V>, GridOfWarps(args.tokens),
                      args);
      });
}

cudaError_t Run(const DeltaGatesForward& op, const Queue& queue) {
  return WithType(op.a.dtype, [&]<typename T>(Instance<T>) {
    auto args = DeltaGateArgs<T>::Of(op, op.a.rows);
    args.log_decay = Matrix<float>::Of(op.log_decay);
    args.beta = Matrix<float>::Of(op.beta);
    return Launch(queue, DeltaGatesForwardKernel<T>, GridOver(args.slices),
                  args);
  });
}

cudaError_t Run(const DeltaGatesBackward& op, const Queue& queue) {
  // Enough to fill any GPU. The cut depends on the shape alone, so that every
  // GPU gives the same bits.
  constexpr int64_t kThreads = 65536;
  constexpr int64_t kLeastTokens = 4;
  const int64_t heads = op.d_a.cols;
  const Tensor sums = Tensor::Dense(
      queue.scratch, DType::kF32,
      std::min(CeilDiv(kThreads, heads), CeilDiv(op.d_a.rows, kLeastTokens)),
      2 * heads);
  cudaError_t error = WithType(op.d_a.dtype, [&]<typename T>(Instance<T>) {
    auto args = DeltaGateArgs<T>::Of(op.forward, sums.rows);
    args.log_decay = Matrix<float>::Of(op.d_log_decay);
    args.beta = Matrix<float>::Of(op.d_beta);
    args.d_a = Matrix<T>::Of(op.d_a);
    args.d_b = Matrix<T>::Of(op.d_b);
    args.sums = Matrix<float>::Of(sums);
    return Launch(queue, DeltaGatesBackwardKernel<T>, GridOver(args.slices),
                  args);
  });
  Queue rest = queue;
  rest.scratch += RoundUp(sums.bytes(), 256);
  if (error == cudaSuccess && op.d_a_log.present())
    error = Run(AddRows{sums.Cols({0, heads}), op.d_a_log}, rest);
  if (error == cudaSuccess && op.d_dt_bias.present())
    error = Run(AddRows{sums.Cols({heads, 2 * heads}), op.d_dt_bias}, rest);
  return error;
}

}  // namespace lockstep::cuda
