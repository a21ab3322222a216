#include "data/batch_loader.h"

#include <utility>

namespace lockstep {

BatchLoader::BatchLoader(Range indexes, int64_t batch_tokens, void* staging,
                         Read read)
    : indexes_(indexes),
      batch_tokens_(batch_tokens),
      staging_(static_cast<int32_t*>(staging)),
      read_(std::move(read)),
      next_(indexes.begin),
      released_(indexes.begin) {
  for (int64_t i = 0; i < kThreads; ++i) {
    threads_.emplace_back([this, i](const std::stop_token& stop) {
      Load(stop, indexes_.begin + i);
    });
  }
}

absl::StatusOr<Batch> BatchLoader::Next() {
  std::unique_lock lock(mutex_);
  released_ = next_;
  changed_.notify_all();
  auto& slot = ready_[next_++ % kSlots];
  changed_.wait(lock, [&] { return slot.has_value(); });
  return *std::exchange(slot, std::nullopt);
}

void BatchLoader::Load(const std::stop_token& stop, int64_t first) {
  for (int64_t index = first; index < indexes_.end; index += kThreads) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait(lock, stop, [&] { return index < released_ + kSlots; }))
      return;
    lock.unlock();
    const int64_t slot = index % kSlots;
    auto batch =
        read_(index, SequenceArrays::Over(staging_ + slot * 3 * batch_tokens_,
                                          batch_tokens_));
    lock.lock();
    ready_[slot] = std::move(batch);
    changed_.notify_all();
  }
}

}  // namespace lockstep
