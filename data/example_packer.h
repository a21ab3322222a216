#pragma once

#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "data/token_file.h"

namespace lockstep {

// Packs whole examples into rows of one length, each into the oldest open row
// that has room. Few rows are open at once, so memory is bounded and examples
// stay near their place in the file.
class ExamplePacker {
 public:
  // Gets each finished row. Every padding token is a document of its own.
  using Sink = std::function<absl::Status(std::span<const MarkedToken> row)>;

  // Without `packing`, each example has a row to itself.
  ExamplePacker(size_t row_length, bool packing, Sink sink)
      : row_length_(row_length),
        max_open_rows_(packing ? 32 : 0),
        sink_(std::move(sink)) {}

  // The example must not be longer than a row.
  absl::Status Add(std::span<const MarkedToken> example);
  absl::Status Finish();

 private:
  absl::Status CloseOldest();

  size_t row_length_;
  size_t max_open_rows_;
  Sink sink_;
  std::deque<std::vector<MarkedToken>> open_;
};

}  // namespace lockstep
