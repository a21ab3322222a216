#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/arithmetic.h"
#include "base/file.h"

namespace lockstep {

// A regular file that is read in pieces over a long time, and never gives bytes
// other than those it had when it was opened. Moving or removing it does no
// harm. It is not mapped, since truncating a mapped file kills the reader.
// Ownership: copies share one descriptor.
// Threading: any number of threads may read.
// Errors: ABORTED, with Blame::kNobody, once the file has been written to.
class InputFile {
 public:
  InputFile() = default;
  static absl::StatusOr<InputFile> Open(const std::string& path);

  const std::string& path() const;
  int64_t size() const;
  Range whole() const { return {0, size()}; }

  // `bytes` must lie within the file.
  absl::Status Read(Range bytes, void* out) const;
  // Gives the part of `bytes` that lies within the file.
  absl::StatusOr<std::string> Read(Range bytes) const;
  // Shows `visit` the pieces of `bytes` in order, in constant memory.
  absl::Status Scan(Range bytes,
                    const std::function<void(std::string_view)>& visit) const;

 private:
  struct Opened;

  absl::Status CheckUnchanged() const;

  std::shared_ptr<const Opened> opened_;
};

}  // namespace lockstep
