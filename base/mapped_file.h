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

  // Hands the pages round `part` of bytes() back to the system's cache, so that
  // reading a large file does not grow this process. They can be read again.
  void Release(std::string_view part) const;

 private:
  std::shared_ptr<const char> data_;
  size_t size_ = 0;
};

}  // namespace lockstep
