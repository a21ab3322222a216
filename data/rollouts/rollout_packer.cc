#include "data/rollouts/rollout_packer.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <queue>

#include "base/fp8.h"

namespace lockstep {
namespace {

using RolloutRows = std::vector<std::vector<int>>;

// The last token is only a target.
int64_t PlacesOf(const v1::Rollout& rollout) { return TokensOf(rollout) - 1; }

std::vector<int> LongestFirst(const Rollouts& rollouts) {
  std::vector<int> order(rollouts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int i) { return PlacesOf(rollouts[i]); });
  return order;
}

// Each into the fullest row that has room.
RolloutRows BestFit(const Rollouts& rollouts, std::span<const int> order,
                    int64_t row_length) {
  RolloutRows rows;
  std::multimap<int64_t, size_t> by_room;
  for (const int i : order) {
    const int64_t places = PlacesOf(rollouts[i]);
    auto found = by_room.lower_bound(places);
    if (found == by_room.end()) {
      found = by_room.emplace(row_length, rows.size());
      rows.emplace_back();
    }
    auto node = by_room.extract(found);
    rows[node.mapped()].push_back(i);
    node.key() -= places;
    by_room.insert(std::move(node));
  }
  return rows;
}

// Each into the emptiest of `count` rows, however long they become.
RolloutRows SpreadEvenly(const Rollouts& rollouts, std::span<const int> order,
                         size_t count) {
  using Fill = std::pair<int64_t, size_t>;
  RolloutRows rows(std::min(count, order.size()));
  std::priority_queue<Fill, std::vector<Fill>, std::greater<>> emptiest;
  for (size_t row = 0; row < rows.size(); ++row) emptiest.emplace(0, row);
  for (const int i : order) {
    const auto [fill, row] = emptiest.top();
    emptiest.pop();
    rows[row].push_back(i);
    emptiest.emplace(fill + PlacesOf(rollouts[i]), row);
  }
  return rows;
}

int64_t FullestOf(const Rollouts& rollouts, const RolloutRows& rows) {
  int64_t fullest = 0;
  for (const std::vector<int>& row : rows) {
    int64_t fill = 0;
    for (const int i : row) fill += PlacesOf(rollouts[i]);
    fullest = std::max(fullest, fill);
  }
  return fullest;
}

void WriteRollout(const v1::Rollout& rollout, const SequenceArrays& out,
                  float* logprobs, float* advantages) {
  const auto& completion = rollout.completion_ids();
  std::copy(completion.begin(), completion.end() - 1,
            std::ranges::copy(rollout.prompt_ids(), out.tokens).out);
  std::iota(out.positions, out.positions + PlacesOf(rollout), 0);
  const int64_t first = rollout.prompt_ids_size() - 1;
  for (int i = 0; i < completion.size(); ++i) {
    out.targets[first + i] = completion[i];
    logprobs[first + i] = rollout.logprobs(i);
    advantages[first + i] = AdvantageAt(rollout, i);
  }
}

}  // namespace

RolloutPacker::RolloutPacker(const Rollouts& rollouts, const Options& options)
    : rollouts_(rollouts), options_(options) {
  for (const v1::Rollout& rollout : rollouts) {
    trained_tokens_ += rollout.completion_ids_size();
    input_tokens_ += TokensOf(rollout);
  }
  const std::vector<int> order = LongestFirst(rollouts);
  rows_ = BestFit(rollouts, order, options.row_length);
  // A step lasts as long as its fullest rank's, so all may use as many rows.
  RolloutRows even =
      SpreadEvenly(rollouts, order, rows_per_rank() * options.workers);
  if (FullestOf(rollouts, even) < FullestOf(rollouts, rows_))
    rows_ = std::move(even);
  row_length_ = ShortestRowLength();
}

int64_t RolloutPacker::ShortestRowLength() const {
  const int64_t full = options_.row_length;
  const int64_t needed = FullestOf(rollouts_, rows_);
  if (options_.lengths == RowLengths::kAny)
    return std::min(full, RoundUp(needed, kFp8Multiple));
  if (options_.lengths == RowLengths::kFull || rows_per_rank() > kMostShortRows)
    return full;
  // A GPU is not prepared for two rows that could have been one.
  const std::vector<int64_t> few = GpuRowLengths(full);
  return *std::ranges::lower_bound(
      few, rows_per_rank() == 1 ? needed : std::max(needed, full / 2 + 1));
}

std::vector<const RolloutPacker::Row*> RolloutPacker::RowsOf(int64_t part,
                                                             int rank) const {
  const Range turns = EvenPart(rows_per_rank(), parts(), part);
  std::vector<const Row*> own;
  for (int64_t turn = turns.begin; turn < turns.end; ++turn) {
    const int64_t row = turn * options_.workers + rank;
    if (row < std::ssize(rows_)) own.push_back(&rows_[row]);
  }
  return own;
}

Batch RolloutPacker::WritePart(int64_t part, int rank,
                               std::byte* memory) const {
  const std::vector<const Row*> own = RowsOf(part, rank);
  const int64_t size = std::ssize(own) * row_length_;
  const auto out =
      SequenceArrays::Over(reinterpret_cast<int32_t*>(memory), size);
  auto* logprobs = reinterpret_cast<float*>(out.positions + size);
  float* advantages = logprobs + size;
  WritePadding(size, out);
  std::fill_n(logprobs, 2 * size, 0);
  std::vector<SequencePlace> places;
  for (int64_t row = 0; row < std::ssize(own); ++row) {
    int64_t place = row * row_length_;
    for (const int i : *own[row]) {
      WriteRollout(rollouts_[i], out.From(place), logprobs + place,
                   advantages + place);
      places.push_back({Range{0, PlacesOf(rollouts_[i])}.Shifted(place), i});
      place += PlacesOf(rollouts_[i]);
    }
  }

  Batch batch{.data = out,
              .sequences = std::ssize(own),
              .trained_tokens = trained_tokens_,
              .input_tokens = input_tokens_,
              .row_length = row_length_,
              .places = std::move(places),
              .sampler_logprobs = logprobs,
              .advantages = advantages,
              .step_documents = rollouts_.size()};
  for (int other = 0; other < options_.workers; ++other) {
    std::vector<int64_t>& trained = batch.trained_by_row.emplace_back();
    for (const Row* row : RowsOf(part, other)) {
      trained.push_back(0);
      for (const int i : *row)
        trained.back() += rollouts_[i].completion_ids_size();
    }
  }
  return batch;
}

}  // namespace lockstep
