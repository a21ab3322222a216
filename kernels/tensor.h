#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/dtype.h"

namespace lockstep {

// A row-major matrix in a device's memory. It owns nothing. A vector is one
// row, and the default value stands for an optional operand that is absent.
struct Tensor {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // Elements from one row to the next.

  static Tensor Dense(void* data, DType dtype, int64_t rows, int64_t cols) {
    return {static_cast<std::byte*>(data), dtype, rows, cols, cols};
  }

  bool present() const { return data != nullptr; }
  int64_t size() const { return rows * cols; }
  int64_t bytes() const { return size() * SizeOf(dtype); }

  std::byte* At(int64_t row, int64_t col = 0) const {
    return data + (row * stride + col) * SizeOf(dtype);
  }
  template <typename T>
  T* As(int64_t row = 0) const {
    return reinterpret_cast<T*>(At(row));
  }

  // A slice of an absent tensor is absent.
  Tensor Rows(Range range) const {
    return present()
               ? Tensor{At(range.begin), dtype, range.size(), cols, stride}
               : *this;
  }
  Tensor Cols(Range range) const {
    return present()
               ? Tensor{At(0, range.begin), dtype, rows, range.size(), stride}
               : *this;
  }
};

// Matrices of one shape that lie evenly apart, such as one for each expert.
struct TensorStack {
  // Cuts the rows of `all` into equal parts.
  static TensorStack Of(const Tensor& all, int64_t count) {
    return {all.Rows({0, all.rows / count}), count, all.rows / count};
  }

  bool present() const { return first.present(); }

  Tensor operator[](int64_t index) const {
    return first.Rows(Range{0, first.rows}.Shifted(index * spacing));
  }
  // The same part of each.
  TensorStack Rows(Range range) const {
    return {first.Rows(range), count, spacing};
  }
  TensorStack Cols(Range range) const {
    return {first.Cols(range), count, spacing};
  }

  Tensor first;
  int64_t count = 0;
  int64_t spacing = 0;  // Rows from one's start to the next's.
};

}  // namespace lockstep
