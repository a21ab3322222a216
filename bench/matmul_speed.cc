// Prints the CPU back end's speed on the matrix products of a GPT-2 124M step.
// Usage: matmul-speed [THREADS]
#include <algorithm>
#include <cstdlib>
#include <vector>

#include "base/machine.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "kernels/cpu/cpu_device.h"

namespace lockstep {
namespace {

struct Layer {
  const char* name;
  int64_t tokens, inputs, outputs;
};

class Bench {
 public:
  explicit Bench(int threads)
      : device_(CreateCpuDevice({.threads = threads})) {}

  std::string Description() const { return device_->Description(); }

  void Measure(const Layer& layer, DType dtype) {
    const Tensor x = Filled(dtype, layer.tokens, layer.inputs);
    const Tensor w = Filled(dtype, layer.outputs, layer.inputs);
    const Tensor y = Filled(dtype, layer.tokens, layer.outputs);
    const Tensor d_w = Filled(DType::kF32, layer.outputs, layer.inputs);
    const Tensor d_x = Filled(dtype, layer.tokens, layer.inputs);
    const double work =
        2e-9 * static_cast<double>(layer.tokens * layer.inputs * layer.outputs);
    fmt::print(
        "{:14}{:6}{:9.1f}{:9.1f}{:9.1f}\n", layer.name, NameOf(dtype),
        work / BestSeconds({.a = x, .b = w, .transpose_b = true, .out = y}),
        work / BestSeconds({.a = y, .b = w, .out = d_x}),
        work / BestSeconds({.a = y,
                            .b = x,
                            .transpose_a = true,
                            .out = d_w,
                            .accumulate = true}));
    memory_.clear();
  }

 private:
  Tensor Filled(DType dtype, int64_t rows, int64_t cols) {
    void* data = memory_
                     .emplace_back(
                         device_->Allocate(rows * cols * SizeOf(dtype)).value())
                     .get();
    for (int64_t i = 0; i < rows * cols; ++i)
      StoreElement(data, dtype, i, random_.Uniform() - 0.5);
    return Tensor::Dense(data, dtype, rows, cols);
  }

  double BestSeconds(const MatMul& op) {
    double best = 1e9;
    for (const Stopwatch total; total.Seconds() < 0.5;) {
      const Stopwatch one;
      stream_->Run(op);
      if (!stream_->Synchronize().ok()) std::abort();
      best = std::min(best, one.Seconds());
    }
    return best;
  }

  std::unique_ptr<Device> device_;
  std::vector<Memory> memory_;
  std::unique_ptr<Stream> stream_ = device_->CreateStream(StreamRole::kCompute);
  Random random_{1};
};

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  using lockstep::DType;
  using lockstep::Layer;
  lockstep::Bench bench(argc > 1 ? std::max(1, std::atoi(argv[1]))
                                 : lockstep::UsableCores());
  fmt::print("GFLOP/s on {}\n{:20}{:>9}{:>9}{:>9}\n", bench.Description(), "",
             "forward", "d_input", "d_weight");
  for (const DType dtype : {DType::kBF16, DType::kF32}) {
    for (const Layer& layer :
         {Layer{"qkv", 1024, 768, 2304}, Layer{"attention_out", 1024, 768, 768},
          Layer{"mlp_in", 1024, 768, 3072}, Layer{"mlp_out", 1024, 3072, 768},
          Layer{"head", 512, 768, 50304}}) {
      bench.Measure(layer, dtype);
    }
  }
}
