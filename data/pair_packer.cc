#include "data/pair_packer.h"

#include <algorithm>
#include <cmath>

#include "base/checksum.h"
#include "data/token_stream.h"

namespace lockstep {

void PairPacker::Add(std::span<const MarkedToken> stored, bool is_own) {
  const auto next_start = [&](int64_t after) {
    return std::find_if(stored.begin() + after + 1, stored.end(),
                        [](MarkedToken token) {
                          return (token & kStartsDocument) != 0;
                        }) -
           stored.begin();
  };
  const int64_t middle = next_start(0);
  const int64_t size = next_start(middle);
  const std::span<const MarkedToken> tokens = stored.first(size);
  const uint64_t hash = Checksum()
                            .Add({reinterpret_cast<const char*>(tokens.data()),
                                  tokens.size_bytes()})
                            .Value();
  batch_.pair_hashes.push_back(hash);
  batch_.trained_tokens += std::ranges::count_if(
      tokens, [](MarkedToken token) { return (token & kTrained) != 0; });
  if (!is_own) return;
  const int64_t index =
      std::ranges::find_if(rows_,
                           [&](const auto& row) {
                             return std::ssize(row) + size <= row_length_;
                           }) -
      rows_.begin();
  if (index == std::ssize(rows_)) rows_.emplace_back();
  std::vector<MarkedToken>& row = rows_[index];
  const int64_t begin = index * row_length_ + std::ssize(row);
  row.insert(row.end(), tokens.begin(), tokens.end());
  const auto gap = gaps_.find(hash);
  batch_.pairs.push_back(
      {.chosen = {begin, begin + middle},
       .rejected = {begin + middle, begin + size},
       .index = std::ssize(batch_.pair_hashes) - 1,
       .reference_gap = gap == gaps_.end() ? NAN : gap->second});
}

Batch PairPacker::Finish(const SequenceArrays& out) {
  for (std::vector<MarkedToken>& row : rows_) {
    row.resize(row_length_ + 1, kStartsDocument);
    WriteSequence(row, out.From(batch_.sequences++ * row_length_));
  }
  std::ranges::sort(batch_.pairs, {}, [](const PreferencePair& pair) {
    return pair.chosen.begin;
  });
  batch_.data = out;
  return std::move(batch_);
}

}  // namespace lockstep
