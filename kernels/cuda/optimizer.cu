#include "kernels/cuda/launch.h"
#include "kernels/cuda/reduce.h"
#include "kernels/stochastic_rounding.h"

namespace lockstep::cuda {
namespace {

// Enough to fill any GPU. It does not depend on which, so neither does a sum.
constexpr int64_t kMostSumBlocks = 1024;
constexpr int kSumLoadsAtOnce = 4;

template <typename T>
struct SumArgs {
  Matrix<T> in;
  int64_t count;
  bool squares;
  double* sums;  // One for each block. A lone block adds to its own.
};

// FP32 sums only what is loaded together, which keeps FP64, slow on GeForce
// cards, to one addition in sixteen elements.
template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads) SumKernel(const SumArgs<T> a) {
  constexpr int64_t kLoadSpan = kBlockThreads * V;
  constexpr int64_t kBlockSpan = kSumLoadsAtOnce * kLoadSpan;
  double total = 0;
  for (int64_t first = blockIdx.x * kBlockSpan + threadIdx.x * V;
       first < a.count; first += gridDim.x * kBlockSpan) {
    Floats<V> values[kSumLoadsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kSumLoadsAtOnce; ++i) {
      if (first + i * kLoadSpan < a.count)
        values[i] = a.in.template Read<V>(0, first + i * kLoadSpan);
    }
    float sum = 0;
#pragma unroll
    for (const Floats<V>& vector : values) {
      for (const float value : vector.at)
        sum += value * (a.squares ? value : 1);
    }
    total += sum;
  }
  total = ReduceAcrossX(total, Plus());
  if (threadIdx.x != 0) return;
  Store(a.sums + blockIdx.x, gridDim.x == 1 ? Load(a.sums) + total : total);
}

struct TotalArgs {
  const double* sums;
  int64_t count;
  double* total;
};

__global__ void __launch_bounds__(kBlockThreads)
    TotalKernel(const TotalArgs a) {
  double total = 0;
  for (int64_t i = threadIdx.x; i < a.count; i += kBlockThreads)
    total += Load(a.sums + i);
  total = ReduceAcrossX(total, Plus());
  if (threadIdx.x == 0) Store(a.total, Load(a.total) + total);
}

// One thread.
__global__ void PlanUpdateKernel(const PlanUpdate op) {
  UpdateState* state = op.state;
  const double scale = Load(&state->loss_scale);
  const bool dynamic = op.scale_growth_steps > 0;
  const double norm = sqrt(Load(op.gradient_squares)) / scale;
  const bool finite = norm < INFINITY;
  Store(&state->grad_norm, norm);
  Store(&state->skipped, int64_t{finite ? 0 : 1});
  if (!finite) {
    Store(&state->steps_since_overflow, int64_t{0});
    if (dynamic) Store(&state->loss_scale, scale / 2);
    return;
  }
  // The 1e-6 is PyTorch's.
  const double clip = op.max_grad_norm / (norm + 1e-6);
  Store(&state->gradient_factor,
        (op.max_grad_norm > 0 && clip < 1 ? clip : 1) / scale);
  const int64_t updates = Load(&state->updates) + 1;
  Store(&state->updates, updates);
  Store(&state->moment1_correction,
        1 - pow(op.beta1, static_cast<double>(updates)));
  Store(&state->moment2_correction,
        1 - pow(op.beta2, static_cast<double>(updates)));
  const int64_t clean_steps = Load(&state->steps_since_overflow) + 1;
  const bool grows = dynamic && clean_steps >= op.scale_growth_steps;
  Store(&state->steps_since_overflow, grows ? 0 : clean_steps);
  if (grows) Store(&state->loss_scale, scale * 2);
}

template <typename T, typename State>
struct AdamWArgs {
  int64_t count;
  Matrix<State> gradients, master, moment1, moment2;
  Matrix<T> weights;  // Absent if they are the master weights.
  float blend1, blend2, beta2, epsilon;
  double weight_decay;
  // Read on the device, so that a graph's replay sees this step's.
  const StepInputs* inputs;
  const UpdateState* state;
  uint64_t noise_seed;
  int64_t first_element;
};

__device__ __forceinline__ void RoundWith(uint32_t noise, float& value) {
  value = __uint_as_float(RoundStochastically(__float_as_uint(value), noise));
}

// Reads 16 bytes a parameter and writes 14; with compact state, 8 and 6.
template <typename T, typename State, int V>
__global__ void __launch_bounds__(kBlockThreads)
    AdamWKernel(const AdamWArgs<T, State> a) {
  if (Load(&a.state->skipped) != 0) return;
  const double rate = Load(&a.inputs->learning_rate);
  const auto factor = static_cast<float>(Load(&a.state->gradient_factor));
  const auto decay = static_cast<float>(1 - rate * a.weight_decay);
  const float step = static_cast<float>(rate) /
                     static_cast<float>(Load(&a.state->moment1_correction));
  const float root_correction =
      1 / sqrtf(static_cast<float>(Load(&a.state->moment2_correction)));
  const RoundingNoise noise(a.noise_seed, Load(&a.state->updates));
  for (int64_t at = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) * V;
       at < a.count; at += int64_t{gridDim.x} * kBlockThreads * V) {
    const Floats<V> scaled = a.gradients.template Read<V>(0, at);
    Floats<V> m = a.moment1.template Read<V>(0, at);
    Floats<V> v = a.moment2.template Read<V>(0, at);
    Floats<V> w = a.master.template Read<V>(0, at);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float g = scaled[i] * factor;
      m[i] += (g - m[i]) * a.blend1;
      v[i] = v[i] * a.beta2 + g * a.blend2 * g;
      w[i] = w[i] * decay -
             step * (m[i] / (sqrtf(v[i]) * root_correction + a.epsilon));
      if constexpr (!std::is_same_v<State, float>) {
        const RoundingNoise::Draw draw = noise.For(a.first_element + at + i);
        RoundWith(draw.weight, w[i]);
        RoundWith(draw.moment1, m[i]);
        RoundWith(draw.moment2, v[i]);
      }
    }
    a.moment1.Write(0, at, m);
    a.moment2.Write(0, at, v);
    a.master.Write(0, at, w);
    if (a.weights.present()) a.weights.Write(0, at, w);
  }
}

template <typename T, typename State, int V>
cudaError_t Update(const AdamW& op, const Queue& queue) {
  // Several vectors a thread pay for its reading of the scalars.
  constexpr int64_t kVectorsPerThread = 4;
  const bool separate = op.weights.data != op.master.data;
  return Launch(
      queue, AdamWKernel<T, State, V>,
      {.blocks =
           CeilDiv(op.master.cols, kVectorsPerThread * kBlockThreads * V)},
      {op.master.cols, Matrix<State>::Of(op.gradients),
       Matrix<State>::Of(op.master), Matrix<State>::Of(op.moment1),
       Matrix<State>::Of(op.moment2),
       Matrix<T>::Of(separate ? op.weights : Tensor()),
       static_cast<float>(1 - op.beta1), static_cast<float>(1 - op.beta2),
       static_cast<float>(op.beta2), static_cast<float>(op.epsilon),
       op.weight_decay, op.inputs, op.state, op.noise_seed, op.first_element});
}

}  // namespace

cudaError_t Run(const Sum& op, const Queue& queue) {
  return WithVectors<kMostlyCompute>(
      op.in.dtype, {op.in}, [&]<typename T, int V>(Instance<T, V>) {
        const int64_t blocks =
            std::min(kMostSumBlocks,
                     CeilDiv(op.in.cols, kSumLoadsAtOnce * kBlockThreads * V));
        double* sums =
            blocks == 1 ? op.total : reinterpret_cast<double*>(queue.scratch);
        const cudaError_t error =
            Launch(queue, SumKernel<T, V>,
                   {.blocks = blocks, .shared_bytes = kReductionBytes},
                   {Matrix<T>::Of(op.in), op.in.cols, op.squares, sums});
        if (error != cudaSuccess || blocks <= 1) return error;
        return Launch(queue, TotalKernel, {.shared_bytes = kReductionBytes},
                      {sums, blocks, op.total});
      });
}

cudaError_t Run(const PlanUpdate& op, const Queue& queue) {
  return Launch(queue, PlanUpdateKernel, {.threads = 1}, op);
}

cudaError_t Run(const AdamW& op, const Queue& queue) {
  const std::initializer_list<Tensor> tensors = {
      op.gradients, op.master, op.moment1, op.moment2, op.weights};
  if (op.master.dtype == DType::kBF16) {
    using Half = __nv_bfloat16;
    return Vectorizes(kMostlyCompute, tensors)
               ? Update<Half, Half, kMostlyCompute>(op, queue)
               : Update<Half, Half, 1>(op, queue);
  }
  return WithVectors<kMostlyFp32>(op.weights.dtype, tensors,
                                  [&]<typename T, int V>(Instance<T, V>) {
                                    return Update<T, float, V>(op, queue);
                                  });
}

}  // namespace lockstep::cuda
