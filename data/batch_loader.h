#pragma once

#include <array>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "base/arithmetic.h"
#include "base/status.h"
#include "data/batch.h"

namespace lockstep {

// Reads batches ahead of the step loop, into a ring of staging buffers.
// Ownership: borrows the staging memory.
// Threading: one thread calls Next. `read` is called on the loader's threads.
class BatchLoader {
 public:
  using Read = std::function<absl::StatusOr<Batch>(int64_t index,
                                                   const SequenceArrays& out)>;

  static int64_t StagingBytes(int64_t batch_tokens) {
    return kSlots * 3 * batch_tokens * sizeof(int32_t);
  }

  // Reads the batches in `indexes`, each of at most `batch_tokens`.
  BatchLoader(Range indexes, int64_t batch_tokens, void* staging, Read read);

  // Waits for the next batch, which stays valid until the call after.
  absl::StatusOr<Batch> Next();

 private:
  static constexpr int64_t kSlots = 4;
  static constexpr int64_t kThreads = 2;

  void Load(const std::stop_token& stop, int64_t first);

  const Range indexes_;
  const int64_t batch_tokens_;
  int32_t* const staging_;
  const Read read_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  int64_t next_;
  int64_t released_;  // The slots of earlier batches may be filled again.
  std::array<std::optional<absl::StatusOr<Batch>>, kSlots> ready_;
  std::vector<std::jthread> threads_;
};

}  // namespace lockstep
