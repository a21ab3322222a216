#include "data/tables/memory_limits.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <new>

#include "base/units.h"
#include "data/tables/table.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxMetadataBytes = 320 << 20;

// Arrow catches some failures of `new`, and reports them as damage.
bool heap_ran_out = false;

// What RLIMIT_DATA counts, and the stack.
int64_t DataSegmentBytes() {
  constexpr int kDataField = 6;
  std::ifstream sizes("/proc/self/statm");
  int64_t pages = 0;
  for (int i = 0; i < kDataField; ++i) sizes >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

}  // namespace

int64_t MaxPageBytes(int64_t stored_bytes) {
  constexpr int64_t kAlwaysAllowed = 128 << 20;
  constexpr int64_t kLargest = 512 << 20;
  constexpr int64_t kCompression = 10;  // Prose reaches about 4.
  return std::clamp(
      std::clamp<int64_t>(stored_bytes, 0, kLargest) * kCompression,
      kAlwaysAllowed, kLargest);
}

int64_t MaxUnpackedBytes(int64_t stored_bytes) {
  return 3 * MaxPageBytes(stored_bytes);
}

arrow::Status BudgetedPool::Admit(int64_t size) {
  if (size > max_allocation_bytes_) {
    oversized_bytes_ = size;
  } else if (size > budget_.limit_bytes - budget_.used_bytes) {
    budget_.exceeded = true;
  } else {
    return arrow::Status::OK();
  }
  return arrow::Status::OutOfMemory("over the limit");
}

arrow::Status BudgetedPool::Allocate(int64_t size, int64_t alignment,
                                     uint8_t** out) {
  ARROW_RETURN_NOT_OK(Admit(size));
  ARROW_RETURN_NOT_OK(ProxyMemoryPool::Allocate(size, alignment, out));
  budget_.used_bytes += size;
  return arrow::Status::OK();
}

arrow::Status BudgetedPool::Reallocate(int64_t old_size, int64_t new_size,
                                       int64_t alignment, uint8_t** data) {
  // It copies, so for a moment it holds both.
  ARROW_RETURN_NOT_OK(Admit(new_size));
  ARROW_RETURN_NOT_OK(
      ProxyMemoryPool::Reallocate(old_size, new_size, alignment, data));
  budget_.used_bytes += new_size - old_size;
  return arrow::Status::OK();
}

void BudgetedPool::Free(uint8_t* data, int64_t size, int64_t alignment) {
  ProxyMemoryPool::Free(data, size, alignment);
  budget_.used_bytes -= size;
}

absl::Status OpenWithinLimit(const std::string& path,
                             const std::function<arrow::Status()>& open) {
  rlimit usual{};
  if (getrlimit(RLIMIT_DATA, &usual) != 0)
    return SystemError("limit the memory for", path);
  const rlimit lowered = {
      std::min<rlim_t>(usual.rlim_cur, DataSegmentBytes() + kMaxMetadataBytes),
      usual.rlim_max};
  const std::new_handler usual_handler = std::set_new_handler([] {
    heap_ran_out = true;
    throw std::bad_alloc();
  });
  setrlimit(RLIMIT_DATA, &lowered);
  arrow::Status opened;
  try {
    opened = open();
  } catch (const std::bad_alloc&) {
    heap_ran_out = true;
  }
  setrlimit(RLIMIT_DATA, &usual);
  std::set_new_handler(usual_handler);
  if (heap_ran_out || opened.IsOutOfMemory()) {
    return InvalidArgument(
        "{} has a schema and index that unpack to over the limit of {}. Write "
        "it with fewer columns or row groups, or as several files.",
        path, FormatBytes(kMaxMetadataBytes));
  }
  return opened.ok() ? absl::OkStatus() : DamagedTable(path, 0, opened);
}

}  // namespace lockstep
