#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/status.h"

namespace lockstep {

// A regular file mapped read-only. Copies share the mapping. The file must not
// shrink while it is mapped.
class MappedFile {
 public:
  MappedFile() = default;
  static absl::StatusOr<MappedFile> Open(const std::string& path);

  std::string_view bytes() const { return {data_.get(), size_}; }

 private:
  std::shared_ptr<const char> data_;
  size_t size_ = 0;
};

}  // namespace lockstep
