#pragma once

#include <algorithm>
#include <vector>

#include "data/batch.h"
#include "plan/workload.h"

namespace lockstep {

// Which tokens of a batch's rows are a rank's. All parts are equally long, so
// the last ones may end in padding. With one part, that is the whole row.
struct SequencePart {
  static SequencePart Of(const Workload& work, int rank, const Batch& batch) {
    const int64_t whole =
        batch.row_length > 0 ? batch.row_length : work.whole_length();
    return {whole, work.PartLength(whole), rank % work.context_parallel};
  }

  // Copies it from each of the rows of `whole`.
  template <typename T>
  void Take(const T* whole, int64_t rows, T padding, T* own) const {
    const int64_t first = std::min(index * length, whole_length);
    const int64_t count = std::min(length, whole_length - first);
    for (int64_t row = 0; row < rows; ++row) {
      T* end = std::copy_n(whole + row * whole_length + first, count,
                           own + row * length);
      std::fill_n(end, length - count, padding);
    }
  }

  // The same, of what `fill` writes for whole rows. Padding gets zeros.
  template <typename T, typename Fill>
  void TakeFilled(const Fill& fill, int64_t rows, T* own) const {
    if (index == 0 && length == whole_length) return fill(own);
    std::vector<T> whole(rows * whole_length);
    fill(whole.data());
    Take(whole.data(), rows, T{}, own);
  }

  int64_t whole_length = 0;
  int64_t length = 0;
  int64_t index = 0;
};

}  // namespace lockstep
