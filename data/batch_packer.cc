#include "data/batch_packer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "base/checksum.h"
#include "base/fp8.h"
#include "data/token_stream.h"

namespace lockstep {
namespace {

// Where one rank's sequences go.
struct RankRows {
  explicit RankRows(size_t sequences) : rows(sequences), columns(sequences) {}

  void Put(size_t sequence, int64_t size, size_t row) {
    if (row == fills.size()) fills.push_back(0);
    rows[sequence] = static_cast<int64_t>(row);
    columns[sequence] = fills[row];
    fills[row] += size;
  }
  int64_t fullest() const {
    return fills.empty() ? 0 : std::ranges::max(fills);
  }

  std::vector<int64_t> rows;  // This and the next are by sequence.
  std::vector<int64_t> columns;
  std::vector<int64_t> fills;  // By row.
};

struct GangRows {
  int64_t most_rows() const {
    size_t most = 0;
    for (const RankRows& rank : ranks) most = std::max(most, rank.fills.size());
    return static_cast<int64_t>(most);
  }

  std::vector<RankRows> ranks;
  int64_t row_length = 0;
};

using SizesByRank = std::vector<std::vector<int64_t>>;

RankRows OneInEachRow(std::span<const int64_t> sizes) {
  RankRows placed(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) placed.Put(i, sizes[i], i);
  return placed;
}

RankRows FirstFit(std::span<const int64_t> sizes, int64_t row_length) {
  RankRows placed(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto row = std::ranges::find_if(placed.fills, [&](int64_t fill) {
      return fill + sizes[i] <= row_length;
    });
    placed.Put(i, sizes[i], row - placed.fills.begin());
  }
  return placed;
}

// The longest first, each into the emptiest row.
RankRows Balanced(std::span<const int64_t> sizes, int64_t rows) {
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return sizes[i]; });
  RankRows placed(sizes.size());
  placed.fills.resize(std::min(rows, std::ssize(sizes)));
  for (const size_t i : order) {
    placed.Put(i, sizes[i],
               std::ranges::min_element(placed.fills) - placed.fills.begin());
  }
  return placed;
}

GangRows ShareRows(const SizesByRank& sizes, const PackingOptions& options) {
  GangRows full{.row_length = options.row_length};
  for (const std::vector<int64_t>& own : sizes)
    full.ranks.push_back(FirstFit(own, options.row_length));
  const int64_t rows = full.most_rows();
  if (options.lengths == RowLengths::kFull ||
      (options.lengths == RowLengths::kFew && rows > kMostShortRows))
    return full;

  // A step lasts as long as its fullest rank's, so all may use as many rows.
  GangRows shortened = full;
  int64_t needed = 1;
  for (size_t rank = 0; rank < sizes.size(); ++rank) {
    RankRows& placed = shortened.ranks[rank];
    RankRows balanced = Balanced(sizes[rank], rows);
    if (balanced.fullest() < placed.fullest()) placed = std::move(balanced);
    needed = std::max(needed, placed.fullest());
  }
  // Both kinds of length suit FP8.
  const std::vector<int64_t> few = GpuRowLengths(options.row_length);
  shortened.row_length = options.lengths == RowLengths::kAny
                             ? RoundUp(needed, kFp8Multiple)
                             : *std::ranges::lower_bound(few, needed);
  return shortened.row_length < full.row_length ? shortened : full;
}

// None if a row for each sequence costs hardly more.
std::optional<GangRows> ShareRowsIfCheaper(const SizesByRank& sizes,
                                           const PackingOptions& options) {
  if (options.lengths == RowLengths::kFull) return std::nullopt;
  const int64_t unshared = std::ssize(sizes.front()) * options.row_length;
  const int64_t worthwhile = unshared - CeilDiv(unshared, 8);
  for (const std::vector<int64_t>& own : sizes) {
    if (std::reduce(own.begin(), own.end()) > worthwhile) return std::nullopt;
  }
  GangRows shared = ShareRows(sizes, options);
  if (shared.most_rows() * shared.row_length > worthwhile) return std::nullopt;
  return shared;
}

int64_t TargetsIn(std::span<const MarkedToken> tokens) {
  return std::ranges::count_if(tokens.subspan(1), [](MarkedToken token) {
    return (token & kTrained) != 0;
  });
}

// `begin` is where the pair lies among its rank's tokens, if that is this rank.
void AddPair(std::span<const MarkedToken> tokens, std::optional<int64_t> begin,
             const ReferenceGaps& gaps, Batch& batch) {
  const uint64_t hash = Checksum()
                            .Add({reinterpret_cast<const char*>(tokens.data()),
                                  tokens.size_bytes()})
                            .Value();
  batch.pair_hashes.push_back(hash);
  const auto rejected = std::find_if(
      tokens.begin() + 1, tokens.end(),
      [](MarkedToken token) { return (token & kStartsDocument) != 0; });
  batch.chosen_tokens += TargetsIn({tokens.begin(), rejected});
  if (!begin) return;
  const int64_t middle = rejected - tokens.begin();
  const auto gap = gaps.find(hash);
  batch.pairs.push_back(
      {.chosen = Range{0, middle}.Shifted(*begin),
       .rejected = Range{middle, std::ssize(tokens)}.Shifted(*begin),
       .index = std::ssize(batch.pair_hashes) - 1,
       .reference_gap = gap == gaps.end() ? NAN : gap->second});
}

void WriteRows(std::span<const StepSequence> sequences, const RankRows& placed,
               int64_t row_length, const SequenceArrays& out) {
  for (int64_t row = 0; row < std::ssize(placed.fills); ++row) {
    const int64_t fill = placed.fills[row];
    WritePadding(row_length - fill, out.From(row * row_length + fill));
  }
  std::vector<MarkedToken> window;
  for (size_t i = 0; i < sequences.size(); ++i) {
    window = sequences[i].tokens;
    window.resize(std::min(sequences[i].size, row_length) + 1, kStartsDocument);
    WriteSequence(window,
                  out.From(placed.rows[i] * row_length + placed.columns[i]));
  }
}

}  // namespace

StepSequence StepSequence::Of(std::vector<MarkedToken> tokens) {
  const int64_t targets = TargetsIn(tokens);
  return {std::ssize(tokens), targets, std::move(tokens)};
}

Batch PackBatch(std::span<const StepSequence> sequences,
                const PackingOptions& options, const SequenceArrays& out) {
  const auto sequences_of = [&](int rank) {
    const Range own = EvenPart(std::ssize(sequences), options.workers, rank);
    return sequences.subspan(own.begin, own.size());
  };
  Batch batch{.data = out, .global_sequences = std::ssize(sequences)};
  SizesByRank sizes(options.workers);
  for (int rank = 0; rank < options.workers; ++rank) {
    for (const StepSequence& sequence : sequences_of(rank)) {
      sizes[rank].push_back(std::min(sequence.size, options.row_length));
      batch.input_tokens += sizes[rank].back();
      batch.trained_tokens += sequence.targets;
    }
  }
  const std::optional<GangRows> shared =
      options.reference_gaps ? ShareRows(sizes, options)
                             : ShareRowsIfCheaper(sizes, options);
  if (!shared) {
    for (const StepSequence& sequence : sequences)
      batch.trained_by_sequence.push_back(sequence.targets);
    batch.sequences = std::ssize(sizes[options.rank]);
    WriteRows(sequences_of(options.rank), OneInEachRow(sizes[options.rank]),
              options.row_length, out);
    return batch;
  }

  batch.row_length = shared->row_length;
  for (int rank = 0; rank < options.workers; ++rank) {
    const RankRows& placed = shared->ranks[rank];
    const std::span<const StepSequence> own = sequences_of(rank);
    std::vector<int64_t>& trained =
        batch.trained_by_row.emplace_back(placed.fills.size());
    for (size_t i = 0; i < own.size(); ++i) {
      trained[placed.rows[i]] += own[i].targets;
      const int64_t begin =
          placed.rows[i] * batch.row_length + placed.columns[i];
      if (rank == options.rank)
        batch.places.push_back(
            {{begin, begin + sizes[rank][i]}, &own[i] - sequences.data()});
      if (options.reference_gaps == nullptr) continue;
      AddPair(own[i].tokens,
              rank == options.rank ? std::optional(begin) : std::nullopt,
              *options.reference_gaps, batch);
    }
  }
  std::ranges::sort(batch.pairs, {}, [](const PreferencePair& pair) {
    return pair.chosen.begin;
  });
  batch.sequences = std::ssize(batch.trained_by_row[options.rank]);
  WriteRows(sequences_of(options.rank), shared->ranks[options.rank],
            batch.row_length, out);
  return batch;
}

}  // namespace lockstep
