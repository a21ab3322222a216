// Arrow allocates whatever a file asks for. These refuse what is too much,
// before any of it is touched.
#pragma once

#include <arrow/memory_pool.h>

#include <functional>
#include <string>

#include "base/status.h"

namespace lockstep {

// The most that a page may unpack to, where `stored_bytes` hold it on disk.
// pyarrow ends a page only every 1,024 values, so a table of books has huge
// ones. Those are allowed, but not to a file that is small.
int64_t MaxPageBytes(int64_t stored_bytes);

// The most that a reader may hold: a page, the copy that Arrow makes of a
// dictionary, and the rows that come of them.
int64_t MaxUnpackedBytes(int64_t stored_bytes);

// What several pools may hold together.
struct MemoryBudget {
  int64_t limit_bytes = 0;
  int64_t used_bytes = 0;
  bool exceeded = false;  // Arrow does not always keep an error's code.
};

// Ownership: borrows `budget`. Both must outlive what is allocated.
// Threading: one thread at a time, for all the pools of a budget.
class BudgetedPool final : public arrow::ProxyMemoryPool {
 public:
  explicit BudgetedPool(MemoryBudget& budget)
      : ProxyMemoryPool(arrow::system_memory_pool()), budget_(budget) {}

  void LimitEachAllocation(int64_t bytes) { max_allocation_bytes_ = bytes; }
  // The size of an allocation that was over that limit, or 0.
  int64_t oversized_bytes() const { return oversized_bytes_; }

  arrow::Status Allocate(int64_t size, int64_t alignment,
                         uint8_t** out) override;
  arrow::Status Reallocate(int64_t old_size, int64_t new_size,
                           int64_t alignment, uint8_t** data) override;
  void Free(uint8_t* data, int64_t size, int64_t alignment) override;

 private:
  arrow::Status Admit(int64_t size);

  MemoryBudget& budget_;
  int64_t max_allocation_bytes_ = INT64_MAX;
  int64_t oversized_bytes_ = 0;
};

// Runs `open`, which parses a table's schema and index. Those go on the heap
// and not in a pool, so the whole process is limited meanwhile.
absl::Status OpenWithinLimit(const std::string& path,
                             const std::function<arrow::Status()>& open);

}  // namespace lockstep
