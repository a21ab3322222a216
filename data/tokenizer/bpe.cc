#include "data/tokenizer/bpe.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "base/random.h"

namespace lockstep {

MergeTable::MergeTable(size_t capacity)
    : slots_(std::bit_ceil(2 * capacity + 1)) {}

size_t MergeTable::SlotOf(int32_t left, int32_t right) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = Mix(static_cast<uint64_t>(left) << 32 | right) & mask;
  while (slots_[slot].left >= 0 &&
         (slots_[slot].left != left || slots_[slot].right != right)) {
    slot = (slot + 1) & mask;
  }
  return slot;
}

void MergeTable::Add(const Merge& merge) {
  slots_[SlotOf(merge.left, merge.right)] = merge;
  empty_ = false;
}

const Merge* MergeTable::Find(int32_t left, int32_t right) const {
  const Merge& merge = slots_[SlotOf(left, right)];
  return merge.left >= 0 ? &merge : nullptr;
}

void WordMerger::Apply(const MergeTable& merges, std::vector<Symbol>& symbols) {
  const auto count = static_cast<int32_t>(symbols.size());
  if (count < 2) return;
  links_.resize(count);
  const auto consider = [&](int32_t position) {
    Link& link = links_[position];
    link.merge = link.next < count
                     ? merges.Find(symbols[position].id, symbols[link.next].id)
                     : nullptr;
    if (link.merge == nullptr) return;
    heap_.push_back(uint64_t{link.merge->rank} << 32 | position);
    std::push_heap(heap_.begin(), heap_.end(), std::greater<>());
  };
  for (int32_t i = 0; i < count; ++i) {
    links_[i] = {i - 1, i + 1, nullptr};
    consider(i);
  }
  while (!heap_.empty()) {
    std::pop_heap(heap_.begin(), heap_.end(), std::greater<>());
    const uint64_t entry = heap_.back();
    heap_.pop_back();
    const auto position = static_cast<int32_t>(entry);
    Link& link = links_[position];
    // An entry outlives its pair when either symbol merges with another first.
    if (link.merge == nullptr || link.merge->rank != entry >> 32) continue;
    symbols[position] = {link.merge->merged, symbols[link.next].end};
    links_[link.next].merge = nullptr;
    link.next = links_[link.next].next;
    if (link.next < count) links_[link.next].previous = position;
    consider(position);
    if (link.previous >= 0) consider(link.previous);
  }
  size_t kept = 0;
  for (int32_t i = 0; i < count; i = links_[i].next) {
    symbols[kept++] = symbols[i];
  }
  symbols.resize(kept);
}

}  // namespace lockstep
