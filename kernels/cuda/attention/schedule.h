// The order in which an attention kernel's blocks take their work.
//
// A tile's cost depends on where its documents begin and end, which only the
// device knows. So a small kernel first lists the tiles, the most costly first,
// and whichever block is free takes the next. A result depends on that list
// alone, and not on the block that computes it.
//
// The host can run the `__device__` functions here too, to replay a schedule.
#pragma once

#include <algorithm>

#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/attention/tiling.h"

namespace lockstep::cuda {

// An entry of the list, which stands for a piece of work in each head.
struct alignas(16) TilePart {
  int first;  // The resident tile's first token.
  // The tokens that stream past it, in steps from `begin`.
  int begin;
  int end;
  // Where the query heads that share a tile of keys are split among blocks.
  int16_t part;
  int16_t parts;  // 0 past the end of the list.
};

// What a block does at a time.
struct Piece : TilePart {
  __device__ bool exists() const { return parts != 0; }

  int head;  // Of the resident tile.
  int first_query_head;
  int query_heads;
};

// What planning knows of a tile.
struct TileCost {
  int begin;
  int end;
  int steps;
  int parts;
  // The highest is taken first: the steps of its largest part, over all that
  // part's query heads, unless the tiling is in order.
  int priority;
};

// Ownership: points into the queue's scratch memory.
class Schedule {
 public:
  // The most tiles that are sorted together.
  static constexpr int kMostRangeTiles = 1024;

  // In the queue's scratch memory, where the lists end.
  static constexpr int64_t kListBytes = (2 << 20) + (8 << 10);
  static constexpr int64_t kFreeOffset = kScratchLeftToCallers + 2 * kListBytes;

  Schedule() = default;
  // Only the full workspace has room for the parts of split tiles.
  Schedule(const AttentionBackward& op, const AttentionTiling& tiling,
           const Queue& queue)
      : Schedule(op.forward, tiling, queue,
                 op.workspace.cols >= 2 * op.forward.q.cols) {}
  Schedule(const AttentionForward& op, const AttentionTiling& tiling,
           const Queue& queue, bool may_split = true)
      : tiling_(tiling),
        tokens_(static_cast<int>(op.q.rows)),
        reach_(ReachOf(op)),
        chain_tokens_(op.sequence_length % tiling.rows == 0
                          ? static_cast<int>(op.sequence_length)
                          : tokens_),
        tiles_(static_cast<int>(CeilDiv(tokens_, tiling.rows))),
        heads_(
            static_cast<int>((owns_keys() ? op.k : op.q).cols / op.head_size)),
        group_(static_cast<int>(op.q.cols / op.head_size / heads_)),
        // Reserved multiprocessors count, so that they change no result.
        slots_(queue.multiprocessors * tiling.tiles_at_once),
        memory_(queue.scratch + kScratchLeftToCallers +
                (owns_keys() ? kListBytes : 0)) {
    // With more pieces, they even out as they are.
    constexpr int kFewPiecesPerSlot = 8;
    splits_ = may_split && !tiling.in_order && group_ > 1 &&
              tiles_ <= kMostRangeTiles &&
              tiles_ * heads_ < kFewPiecesPerSlot * slots_ &&
              StatsBytesOf(op) <= kScratchBytes - kFreeOffset;
    if (splits_) {
      // PartsOf makes at most this many more.
      const auto more = static_cast<int>(CeilDiv(2 * slots_, heads_) +
                                         CeilDiv(slots_, 2 * heads_));
      entries_ = range_entries_ = std::min(tiles_ * group_, tiles_ + more);
      section_heads_ = heads_;
    } else {
      entries_ = tiles_;
      CutIntoSections(op);
    }
  }

  // Whether tiles of keys may be split by query heads. Each part then leaves
  // its sums in the op's workspace, and AddKeyParts adds them up.
  __device__ __host__ bool splits() const { return splits_; }

  // Where backward keeps the queries' softmax stats, of at most 16 bytes each.
  std::byte* StatsMemory(const AttentionBackward& op,
                         const Queue& queue) const {
    // Padding outgrows the workspace only if it has a handful of tokens.
    return splits_ || StatsBytesOf(op.forward) > op.workspace.bytes()
               ? queue.scratch + kFreeOffset
               : op.workspace.data;
  }

  __device__ __host__ const AttentionTiling& tiling() const { return tiling_; }
  __device__ __host__ int entries() const { return entries_; }
  // Pieces are numbered from 0. The last ones may not exist.
  __device__ __host__ int most_pieces() const { return entries_ * heads_; }
  __device__ __host__ int ranges() const {
    return (entries_ + range_entries_ - 1) / range_entries_;
  }
  // How many blocks a kernel has if they stay on their multiprocessors.
  int PersistentBlocks(const Queue& queue) const {
    return std::min(most_pieces(),
                    (queue.multiprocessors - queue.reserved_multiprocessors) *
                        tiling_.tiles_at_once);
  }

  // On the device: how many pieces blocks have drawn, each
  // tile's number of parts if it splits(), and the list.
  __device__ uint32_t* taken() const {
    return reinterpret_cast<uint32_t*>(memory_);
  }
  __device__ int* parts_of_tiles() const {
    return reinterpret_cast<int*>(memory_ + sizeof(TilePart));
  }
  __device__ TilePart* list() const {
    return reinterpret_cast<TilePart*>(parts_of_tiles() + kMostRangeTiles);
  }

  // Lists the tiles of one of the ranges(), using `costs` for kMostRangeTiles.
  //   for_each(n, f)   calls f(0)... f(n - 1), and waits for all of them
  //   position_of(i)   reads a token's position
  //   put(i, part)     writes an entry
  template <typename ForEach, typename PositionOf, typename Put>
  __device__ void Plan(int range, TileCost* costs, ForEach for_each,
                       PositionOf position_of, Put put) const {
    const int start = range * range_entries_;
    const int count = std::min(range_entries_, tiles_ - start);
    for_each(count, [&](int i) {
      costs[i] = CostOf((start + i) * tiling_.rows, position_of);
    });
    if (splits_) {
      for_each(count, [&](int i) {
        const int parts = PartsOf(costs, i);
        costs[i].parts = parts;
        costs[i].priority = (group_ + parts - 1) / parts * costs[i].steps;
      });
      for_each(entries_, [&](int i) { put(i, TilePart{}); });
    }
    for_each(count, [&](int i) {
      const TileCost own = costs[i];
      int place = start;
      for (int j = 0; j < count; ++j) {
        if (costs[j].priority + (j < i ? 1 : 0) > own.priority)
          place += costs[j].parts;
      }
      for (int part = 0; part < own.parts; ++part) {
        put(place + part, TilePart{(start + i) * tiling_.rows, own.begin,
                                   own.end, static_cast<int16_t>(part),
                                   static_cast<int16_t>(own.parts)});
      }
    });
  }

  // `entry_at(i)` reads an entry of the list. Once a piece does not exist, no
  // later one does.
  template <typename EntryAt>
  __device__ __forceinline__ Piece PieceAt(uint32_t number,
                                           EntryAt entry_at) const {
    if (number >= static_cast<uint32_t>(most_pieces())) return {};
    const uint32_t start = number / (range_entries_ * heads_) * range_entries_;
    const uint32_t count = std::min<uint32_t>(range_entries_, entries_ - start);
    number -= start * heads_;
    const uint32_t first_head =
        number / (count * section_heads_) * section_heads_;
    const uint32_t heads =
        std::min<uint32_t>(section_heads_, heads_ - first_head);
    number -= first_head * count;
    const TilePart entry = entry_at(start + number / heads);
    if (entry.parts == 0) return {};
    const auto head = static_cast<int>(first_head + number % heads);
    const int before = group_ * entry.part / entry.parts;
    return {entry, head, head * group_ + before,
            group_ * (entry.part + 1) / entry.parts - before};
  }

 private:
  static_assert((1 + kMostFlashTokens / kWideKeyGradientTiling.rows) *
                        sizeof(TilePart) +
                    kMostRangeTiles * sizeof(int) <=
                kListBytes);

  static int64_t StatsBytesOf(const AttentionForward& op) {
    return 16 * RoundUp(op.q.rows, kFlashTileTokens) * op.q.cols / op.head_size;
  }

  __device__ __host__ bool owns_keys() const {
    return tiling_.resident == ResidentSide::kKeys;
  }

  // To keep what streams in the L2 cache, the pieces are taken a section at a
  // time: all heads of a range of sequences, or some heads of one sequence.
  void CutIntoSections(const AttentionForward& op) {
    constexpr int64_t kCachedBytes = 24 << 20;  // Half of an H100's.
    // With fewer, the last section's long pieces would start too late.
    constexpr int64_t kLeastPiecesPerSlot = 4;
    const int64_t streamed_cols = 2 * (owns_keys() ? op.q : op.k).cols;
    // Over all of a section's heads.
    const int64_t tokens =
        std::max(kCachedBytes * heads_ / (SizeOf(op.q.dtype) * streamed_cols),
                 kLeastPiecesPerSlot * slots_ * tiling_.rows);
    const auto even_share = [](int64_t whole, int64_t most) {
      return CeilDiv(whole, CeilDiv(whole, std::max<int64_t>(1, most)));
    };
    const int64_t length = op.sequence_length;
    const int64_t sequences =
        even_share(tokens_ / length, tokens / (length * heads_));
    range_entries_ = static_cast<int>(
        even_share(CeilDiv(sequences * length, tiling_.rows), kMostRangeTiles));
    section_heads_ = static_cast<int>(even_share(heads_, tokens / length));
  }

  // Tiles that the mask hides whole do not stream.
  template <typename PositionOf>
  __device__ TileCost CostOf(int first, PositionOf position_of) const {
    const auto first_key = [&](int query) {
      return FirstKeyOf(query, position_of(query), reach_);
    };
    const int step = tiling_.step;
    if (!owns_keys()) {
      const int begin = first_key(first) / step * step;
      const int end = std::min(first + tiling_.rows, tokens_);
      const int steps = (end - begin + step - 1) / step;
      return {begin, end, steps, 1, steps};
    }
    // Bisects for the first step whose queries see none of these keys.
    const int last_key = first + tiling_.rows - 1;
    int steps = 1;
    for (int most = (tokens_ - first + step - 1) / step; steps < most;) {
      const int middle = (steps + most) / 2;
      if (first_key(first + middle * step) > last_key) {
        most = middle;
      } else {
        steps = middle + 1;
      }
    }
    return {first, first + steps * step, steps, 1,
            tiling_.in_order ? -(first % chain_tokens_) : group_ * steps};
  }

  // Parts cost a trip through memory, so only two kinds of tile are split:
  // those that would outlast a slot's fair share of the work, and the cheapest,
  // whose halves fill the gaps at the end.
  __device__ int PartsOf(const TileCost* costs, int tile) const {
    constexpr int kFillersPerShare = 8;
    constexpr int kFewSteps = 4;  // They take no longer than that trip.
    const int steps = costs[tile].steps;
    if (group_ * steps <= kFewSteps) return 1;
    int all_steps = 0;
    int cheaper = 0;
    for (int j = 0; j < tiles_; ++j) {
      all_steps += costs[j].steps;
      if (costs[j].steps < steps + (j < tile ? 1 : 0)) ++cheaper;
    }
    const auto share =
        static_cast<int>(CeilDiv(int64_t{all_steps} * group_ * heads_, slots_));
    if (group_ * steps > share) {
      const int heads_in_part = std::max(1, share / steps);
      return (group_ + heads_in_part - 1) / heads_in_part;
    }
    const bool fills = 2 * cheaper * heads_ < slots_;
    return fills && kFillersPerShare * group_ * steps > share ? 2 : 1;
  }

  AttentionTiling tiling_{};
  int tokens_ = 0;
  int reach_ = 0;
  // No query sees a key across a multiple of it, and no tile straddles one.
  int chain_tokens_ = 0;
  int tiles_ = 0;
  int heads_ = 0;  // Those of the resident tiles.
  int group_ = 0;  // Query heads for each of them.
  int slots_ = 0;  // How many pieces the GPU works on at once.
  std::byte* memory_ = nullptr;
  bool splits_ = false;
  int entries_ = 0;
  int range_entries_ = 1;
  int section_heads_ = 0;
};

// Queues the kernel that writes the list of one schedule, or of two.
cudaError_t PlanSchedules(const AttentionForward& op, const Queue& queue,
                          const Schedule& first, const Schedule& second = {});

}  // namespace lockstep::cuda
