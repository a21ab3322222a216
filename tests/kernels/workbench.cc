#include "tests/kernels/workbench.h"

#include <sanitizer/asan_interface.h>

#include <cmath>

#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

// Device memory comes in pages, so AddressSanitizer is told where a tensor
// ends.
constexpr int64_t kGuardBytes = 256;

}  // namespace

double Epsilon(DType dtype) {
  if (dtype == DType::kBF16) return 0x1p-7;
  return dtype == DType::kF16 ? 0x1p-10 : 0x1p-23;
}

Workbench::Workbench(Device& device, uint64_t seed)
    : device_(device),
      random_(seed),
      stream_(device.CreateStream(StreamRole::kCompute)) {}

Tensor Workbench::Normal(DType dtype, int64_t rows, int64_t cols,
                         double deviation, double mean) {
  return Fill(dtype, rows, cols, Comparison::kAsTensor,
              [&] { return mean + deviation * random_.Normal(); });
}

Tensor Workbench::Output(DType dtype, int64_t rows, int64_t cols) {
  return Fill(dtype, rows, cols, Comparison::kAsTensor, [] { return NAN; });
}

Tensor Workbench::Workspace(int64_t rows, int64_t cols) {
  return Fill(DType::kF32, rows, cols, Comparison::kNone, [] { return NAN; });
}

Tensor Workbench::Values(DType dtype, int64_t rows,
                         const std::vector<double>& values) {
  auto next = values.begin();
  return Fill(dtype, rows, std::ssize(values) / rows, Comparison::kAsTensor,
              [&] { return *next++; });
}

Tensor Workbench::Fill(DType dtype, int64_t rows, int64_t cols,
                       Comparison comparison,
                       const std::function<double()>& next) {
  const Tensor shape{
      .dtype = dtype, .rows = rows, .cols = cols, .stride = cols + 3};
  const int64_t count = rows * shape.stride - 3;
  std::vector<std::byte> bytes(count * SizeOf(dtype));
  for (int64_t i = 0; i < count; ++i)
    StoreElement(bytes.data(), dtype, i,
                 i % shape.stride < cols ? next() : NAN);
  return Place(shape, bytes, comparison);
}

Tensor Workbench::Place(Tensor shape, const std::vector<std::byte>& bytes,
                        Comparison comparison) {
  const int64_t size = std::ssize(bytes);
  Memory block = ValueOf(device_.Allocate(size + 2 * kGuardBytes));
  shape.data = block.get() + kGuardBytes;
  ASAN_POISON_MEMORY_REGION(block.get(), kGuardBytes);
  ASAN_POISON_MEMORY_REGION(shape.data + size, kGuardBytes);
  Memory guarded(block.release(),
                 [release = block.get_deleter(),
                  total = size + 2 * kGuardBytes](std::byte* data) {
                   ASAN_UNPOISON_MEMORY_REGION(data, total);
                   release(data);
                 });
  stream_->Copy(bytes.data(), shape.data, size);
  EXPECT_OK(stream_->Synchronize());
  buffers_.push_back({std::move(guarded), shape, size, comparison});
  return shape;
}

std::vector<std::byte> Workbench::Download(const Buffer& buffer) {
  std::vector<std::byte> bytes(buffer.bytes);
  stream_->Copy(buffer.tensor.data, bytes.data(), buffer.bytes);
  EXPECT_OK(stream_->Synchronize());
  return bytes;
}

void Workbench::ExpectCloseTo(Workbench& reference) {
  for (size_t index = 0; index < buffers_.size(); ++index) {
    const auto& [memory, tensor, size, comparison] = buffers_[index];
    if (comparison == Comparison::kNone) continue;
    const std::vector<std::byte> got = Download(buffers_[index]);
    const std::vector<std::byte> want =
        reference.Download(reference.buffers_[index]);
    const int64_t count = size / SizeOf(tensor.dtype);
    double largest = 0;
    for (int64_t i = 0; i < count; ++i) {
      const double value = LoadElement(want.data(), tensor.dtype, i);
      if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
    }
    for (int64_t i = 0; i < count; ++i) {
      const double a = LoadElement(got.data(), tensor.dtype, i);
      const double b = LoadElement(want.data(), tensor.dtype, i);
      const double subnormal_step = tensor.dtype == DType::kF16 ? 0x1p-24 : 0;
      const double allowed =
          Epsilon(tensor.dtype) * std::abs(b) + subnormal_step +
          noise_ *
              (comparison == Comparison::kEachAlone ? std::abs(b) : largest);
      if (a == b || (std::isnan(a) && std::isnan(b)) ||
          (std::isfinite(b) && std::abs(a - b) <= allowed))
        continue;
      ADD_FAILURE() << fmt::format(
          "tensor {} of {} x {}, at [{}, {}]: got {}, want {} within {}", index,
          tensor.rows, tensor.cols, i / tensor.stride, i % tensor.stride, a, b,
          allowed);
      break;
    }
  }
}

void Workbench::ExpectSameBitsAs(Workbench& other) {
  for (size_t index = 0; index < buffers_.size(); ++index) {
    if (buffers_[index].comparison == Comparison::kNone) continue;
    EXPECT_TRUE(Download(buffers_[index]) ==
                other.Download(other.buffers_[index]))
        << "tensor " << index << " depends on the number of threads";
  }
}

}  // namespace lockstep
