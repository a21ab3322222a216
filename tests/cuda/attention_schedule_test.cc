// The attention kernels' schedules: replayed at full size, and run at a small
// one.
#include <map>

#include "bench/step/attention_replay.h"
#include "bench/step/packed_positions.h"
#include "kernels/selftest/scenarios.h"
#include "tests/cuda/emulated_gpu.h"

namespace lockstep {
namespace {

class AttentionSchedule : public testing::Test {
 protected:
  static AttentionForward OpOf(int64_t sequences, int64_t length, int64_t heads,
                               int64_t key_heads, int64_t head_size = 128,
                               int64_t window = 0) {
    const auto matrix = [&](int64_t count) {
      return Tensor::Dense(nullptr, DType::kBF16, sequences * length,
                           count * head_size);
    };
    return {.q = matrix(heads),
            .k = matrix(key_heads),
            .sequence_length = length,
            .head_size = head_size,
            .window = window};
  }

  // On an H100, alone and beside a collective. Tiles are split for the former.
  void ExpectBusy(const AttentionForward& op, int64_t mean_document,
                  uint64_t seed = 1) {
    for (const int reserved : {0, 16}) {
      const cuda::Queue queue = QueueOf(132, reserved);
      std::vector<BlockLoads> kernels =
          ReplayAttention(AttentionBackward{op}, mean_document, seed, queue);
      for (BlockLoads& kernel : ReplayAttention(op, mean_document, seed, queue))
        kernels.push_back(std::move(kernel));
      ASSERT_EQ(kernels.size(), 7);
      // Its tiles are neither split nor sorted by cost.
      std::erase_if(kernels, [](const BlockLoads& kernel) {
        return kernel.kernel.starts_with("hopper_fused");
      });
      for (const BlockLoads& kernel : kernels) {
        EXPECT_GE(kernel.BusyShare(), reserved == 0 ? 0.9 : 0.85)
            << kernel.kernel << ", sequences of " << op.sequence_length
            << ", documents of " << mean_document << ", seed " << seed << ", "
            << reserved << " reserved";
      }
    }
  }

  cuda::Queue QueueOf(int multiprocessors, int reserved = 0) {
    return {.scratch = scratch_.data(),
            .multiprocessors = multiprocessors,
            .reserved_multiprocessors = reserved};
  }

  std::vector<std::byte> scratch_{static_cast<size_t>(cuda::kScratchBytes)};
};

TEST_F(AttentionSchedule, KeepsAnH100BusyWithTwoKeyHeads) {
  // Qwen2.5-1.5B.
  for (const AttentionForward& op :
       {OpOf(16, 1024, 12, 2), OpOf(8, 2048, 12, 2)}) {
    ExpectBusy(op, 0);
    for (const int64_t mean_document : {200, 400, 800}) {
      for (uint64_t seed = 1; seed <= 4; ++seed)
        ExpectBusy(op, mean_document, seed);
    }
  }
}

TEST_F(AttentionSchedule, KeepsAnH100BusyAcrossTheCachesSections) {
  // Llama 3 8B, and GPT-2.
  for (const AttentionForward& op :
       {OpOf(2, 8192, 32, 8), OpOf(64, 1024, 12, 12, 64)}) {
    for (const int64_t mean_document : {0, 800}) ExpectBusy(op, mean_document);
  }
}

// The first and last token that a tile meets, by the mask's definition.
std::pair<int, int> MetBy(int first, const cuda::AttentionTiling& tiling,
                          const std::vector<int32_t>& positions,
                          int64_t window) {
  const auto tokens = static_cast<int>(positions.size());
  const auto sees = [&](int query, int key) {
    return query - key <= positions[query] &&
           (window == 0 || query - key < window);
  };
  int last = std::min(first + tiling.rows, tokens) - 1;
  if (tiling.resident == cuda::ResidentSide::kKeys) {
    const int key = last;
    while (last + 1 < tokens && sees(last + 1, key)) ++last;
  } else {
    const int query = first;
    while (first > 0 && sees(query, first - 1)) --first;
  }
  return {first, last};
}

TEST_F(AttentionSchedule, HasEachTileOfEachHeadOnceWithJustWhatItSees) {
  Random random(1);
  for (int i = 0; i < 200; ++i) {
    const int64_t sequences = random.Between(1, 5);
    const int64_t length = random.Between(1, i % 4 == 0 ? 40'000 : 700);
    const int64_t key_heads = random.Between(1, 5);
    const int64_t heads = key_heads * random.Between(1, 7);
    const int d = 64 << i % 3;
    const AttentionForward op =
        OpOf(sequences, length, heads, key_heads, d,
             random.Between(0, 1) * random.Between(1, 500));
    const std::vector<int32_t> positions =
        PackedPositions(sequences, length, random.Between(1, 600), i);
    const cuda::Queue queue = QueueOf(static_cast<int>(random.Between(1, 140)));
    for (const cuda::AttentionTiling& tiling :
         {cuda::HopperQueryTiling(d), cuda::HopperKeyTiling(d),
          cuda::FlashForwardTiling(d), cuda::FlashKeyGradientTiling(d),
          cuda::HopperFusedTiling(d), cuda::kWideKeyGradientTiling}) {
      std::vector<int> times(CeilDiv(op.q.rows, tiling.rows) * heads);
      std::vector<std::pair<int, int>> met;
      for (int first = 0; first < op.q.rows; first += tiling.rows)
        met.push_back(MetBy(first, tiling, positions, op.window));
      for (const cuda::Piece& piece :
           ReplayPieces({op, tiling, queue}, positions)) {
        const int tile = piece.first / tiling.rows;
        ASSERT_EQ(piece.begin / tiling.step, met[tile].first / tiling.step);
        ASSERT_EQ((piece.end - 1) / tiling.step,
                  met[tile].second / tiling.step);
        ASSERT_GT(piece.query_heads, 0);
        for (int head = 0; head < piece.query_heads; ++head)
          ++times.at(tile * heads + piece.first_query_head + head);
      }
      ASSERT_EQ(std::ranges::count(times, 1), std::ssize(times)) << i;
    }
  }
}

// The fused backward pass's blocks, as far as their turns to add to d_q go.
class FusedBlocks {
 public:
  FusedBlocks(const AttentionForward& op, const cuda::Queue& queue,
              const std::vector<int32_t>& positions)
      : tiling_(cuda::HopperFusedTiling(static_cast<int>(op.head_size))),
        reach_(cuda::ReachOf(op)),
        positions_(positions),
        pieces_(ReplayPieces({op, tiling_, queue}, positions)) {}

  // With room for so many blocks, of which a random one that can goes on.
  testing::AssertionResult RunOn(int blocks, Random& random) {
    std::vector<cuda::Piece> running;
    for (size_t next = 0; next < pieces_.size() || !running.empty();) {
      while (std::ssize(running) < blocks && next < pieces_.size())
        running.push_back(pieces_[next++]);
      std::ranges::rotate(
          running,
          running.begin() + random.Between(0, std::ssize(running) - 1));
      const auto ready = std::ranges::find_if(
          running, [&](const cuda::Piece& piece) { return HasTurn(piece); });
      if (ready == running.end())
        return testing::AssertionFailure() << "deadlock";
      ready->end -= tiling_.step;
      std::vector<int>& added = added_[{ready->head, ready->end}];
      if (!added.empty() && added.back() + tiling_.rows != ready->first)
        return testing::AssertionFailure() << "out of order";
      added.push_back(ready->first);
      if (ready->end == ready->first) running.erase(ready);
    }
    return testing::AssertionSuccess();
  }

 private:
  bool HasTurn(const cuda::Piece& piece) {
    const int query = piece.end - tiling_.step;
    return std::ssize(added_[{piece.head, query}]) ==
           cuda::EarlierKeyTiles(
               tiling_, piece.first,
               cuda::FirstKeyOf(query, positions_[query], reach_));
  }

  cuda::AttentionTiling tiling_;
  int reach_;
  std::vector<int32_t> positions_;
  std::vector<cuda::Piece> pieces_;
  // By key head and step of queries: the tiles of keys that have added.
  std::map<std::pair<int, int>, std::vector<int>> added_;
};

TEST_F(AttentionSchedule, FusedBlocksAddInOrderAndNeverDeadlock) {
  Random random(2);
  for (int i = 0; i < 120; ++i) {
    const int64_t sequences = random.Between(1, 4);
    // The longest have several ranges and sections, and a window.
    const bool is_long = i % 30 == 0;
    int64_t length = is_long ? 150'000 : random.Between(1, 2000);
    if (i % 4 < 2) length = RoundUp(length, 128);
    const int64_t key_heads = random.Between(1, 3);
    const int64_t window =
        (is_long ? 1 : random.Between(0, 1)) * random.Between(1, 500);
    FusedBlocks blocks(
        OpOf(sequences, length, 2 * key_heads, key_heads,
             64 << random.Between(0, 1), window),
        QueueOf(132),
        PackedPositions(sequences, length,
                        random.Between(0, 1) * random.Between(1, 900), i));
    ASSERT_TRUE(blocks.RunOn(
        static_cast<int>(random.Between(1, i % 3 == 0 ? 2 : 20)), random))
        << i;
  }
}

TEST_F(AttentionSchedule, ListsFourMillionTokensWithinItsScratch) {
  const AttentionForward op = OpOf(1, cuda::kMostFlashTokens, 4, 1);
  const cuda::Queue queue = QueueOf(132);
  const cuda::Schedule widest(op, cuda::kWideKeyGradientTiling, queue);
  EXPECT_LE(reinterpret_cast<std::byte*>(widest.list() + widest.entries()),
            queue.scratch + cuda::Schedule::kFreeOffset);
  const std::vector<cuda::Piece> pieces =
      ReplayPieces({op, cuda::HopperFusedTiling(128), queue},
                   PackedPositions(1, op.q.rows, 0));
  ASSERT_EQ(std::ssize(pieces), op.q.rows / 128);
  for (int i = 0; i < std::ssize(pieces); ++i) {
    ASSERT_EQ(pieces[i].first, 128 * i);
    ASSERT_EQ(pieces[i].end, op.q.rows);
  }
}

TEST_F(AttentionSchedule, SplitsNoTileThroughANarrowWorkspace) {
  for (const bool hopper : {false, true}) {
    const auto gpu =
        hopper ? EmulatedHopper(1, "sms=8") : EmulatedGpuOf("sms=8");
    EXPECT_OK(CheckScenarios(
        {Attention(DType::kBF16, {1, 270, 5, 1, 8, 0, 0, 1, 0, false,
                                  /*workspace_cols=*/28})},
        {gpu.get()}));
  }
}

TEST_F(AttentionSchedule, SplitsTilesOfWideHeadsToo) {
  EXPECT_GT(ReplayPieces({OpOf(1, 40, 3, 1, 264), cuda::kWideKeyGradientTiling,
                          QueueOf(8)},
                         PackedPositions(1, 40, 0))[0]
                .parts,
            1);
  EXPECT_OK(CheckScenarios({Attention(DType::kBF16, {1, 40, 3, 1, 264, 0, 0})},
                           {EmulatedGpuOf("sms=8").get()}));
}

// Five heads make parts of unequal size. Other seeds give the pieces to other
// blocks.
TEST_F(AttentionSchedule, SplitTilesOfKeysAreRightAndRepeatTheirBits) {
  for (const auto& [head_size, length, multiprocessors, some_parts] :
       {std::tuple{24, 270, 2, std::vector{1, 2}}, {136, 140, 8, {2, 3, 5}}}) {
    const std::string machine = fmt::format("sms={}", multiprocessors);
    std::vector<int> parts;
    for (const cuda::Piece& piece :
         ReplayPieces({OpOf(1, length, 5, 1, head_size),
                       cuda::HopperKeyTiling(cuda::PaddedHeadSize(head_size)),
                       QueueOf(multiprocessors)},
                      PackedPositions(1, length, 0)))
      parts.push_back(piece.parts);
    EXPECT_THAT(parts, testing::IsSupersetOf(some_parts));
    for (const bool hopper : {false, true}) {
      const auto gpu =
          hopper ? EmulatedHopper(1, machine) : EmulatedGpuOf(machine);
      EXPECT_OK(CheckScenarios(
          {Attention(DType::kBF16, {1, length, 5, 1, head_size, 0, 0})},
          {gpu.get(), gpu.get()}));
    }
  }
}

}  // namespace
}  // namespace lockstep
