#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

namespace lockstep {

// The newest `kCapacity` entries of a series, numbered from 1. Readers keep
// their own place, so a slow one costs the writer nothing.
template <typename Entry, int64_t kCapacity>
class History {
 public:
  int64_t last() const { return last_; }

  Entry& Append(Entry entry) {
    if (std::ssize(entries_) == kCapacity) entries_.pop_front();
    ++last_;
    return entries_.emplace_back(std::move(entry));
  }

  // Some of the entries after `cursor`, which is moved past them.
  std::vector<Entry> ReadAfter(int64_t& cursor) const {
    constexpr int64_t kMostAtOnce = 256;
    const int64_t unread = std::min(
        last_ - std::clamp<int64_t>(cursor, 0, last_), std::ssize(entries_));
    const int64_t count = std::min(unread, kMostAtOnce);
    cursor = last_ - unread + count;
    return {entries_.end() - unread, entries_.end() - unread + count};
  }

 private:
  std::deque<Entry> entries_;
  int64_t last_ = 0;
};

}  // namespace lockstep
