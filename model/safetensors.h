// The safetensors format: a JSON header, then the tensors end to end.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/input_file.h"
#include "base/status.h"

namespace lockstep {

struct StoredTensor {
  std::string dtype;  // As the file spells it.
  std::vector<int64_t> shape;
  Range bytes;  // Of the file.
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Checks all that the format demands. `start` is the file as far as its header
// goes, or further. `path` only names it in errors.
absl::StatusOr<StoredTensors> ParseSafetensors(std::string_view start,
                                               uint64_t file_bytes,
                                               const std::string& path);

struct SafetensorsFile {
  static absl::StatusOr<SafetensorsFile> Open(const std::string& path);

  InputFile file;
  StoredTensors tensors;
};

struct TensorHeading {
  int64_t bytes() const;

  std::string name;
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;
};

// All that comes before the data of these tensors, in this order.
std::string SafetensorsHeader(const std::vector<TensorHeading>& tensors);
// The same for tensors whose `bytes` count from the end of the header.
std::string SafetensorsHeader(const StoredTensors& tensors);

}  // namespace lockstep
