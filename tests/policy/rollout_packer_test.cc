#include "data/rollouts/rollout_packer.h"

#include <gtest/gtest.h>

#include <set>

#include "base/random.h"

namespace lockstep {
namespace {

// A rollout as the model sees it: each place's token, target, log-probability
// and advantage.
using Document = std::vector<std::tuple<int32_t, int32_t, float, float>>;

Rollouts RandomRollouts(int count, int longest, Random& random) {
  const auto up_to = [&](int most) {
    return static_cast<int>(random.Between(1, most));
  };
  Rollouts rollouts;
  for (int i = 0; i < count; ++i) {
    v1::Rollout& rollout = *rollouts.Add();
    const int prompt = up_to(longest - 1);
    for (int j = 0; j < prompt; ++j) rollout.add_prompt_ids(up_to(99));
    for (int j = up_to(longest - prompt); j > 0; --j) {
      rollout.add_completion_ids(up_to(99));
      rollout.add_logprobs(static_cast<float>(-up_to(9)));
      if (i % 2 == 0 || j == 1)
        rollout.add_advantage(static_cast<float>(up_to(9)));
    }
  }
  return rollouts;
}

Document DocumentOf(const v1::Rollout& rollout) {
  Document document;
  for (const int32_t id : rollout.prompt_ids())
    document.emplace_back(id, kNoTarget, 0, 0);
  for (int i = 0; i < rollout.completion_ids_size(); ++i) {
    document.back() = {std::get<0>(document.back()), rollout.completion_ids(i),
                       rollout.logprobs(i), AdvantageAt(rollout, i)};
    document.emplace_back(rollout.completion_ids(i), kNoTarget, 0, 0);
  }
  document.pop_back();
  return document;
}

void CollectDocuments(const Batch& batch, int rank,
                      std::multiset<Document>& documents) {
  ASSERT_EQ(batch.sequences, std::ssize(batch.trained_by_row[rank]));
  for (int64_t row = 0; row < batch.sequences; ++row) {
    std::vector<Document> found;
    int64_t trained = 0;
    ASSERT_EQ(batch.data.positions[row * batch.row_length], 0);
    for (int64_t i = row * batch.row_length; i < (row + 1) * batch.row_length;
         ++i) {
      if (batch.data.positions[i] == 0) found.emplace_back();
      ASSERT_EQ(batch.data.positions[i], std::ssize(found.back()));
      found.back().emplace_back(batch.data.tokens[i], batch.data.targets[i],
                                batch.sampler_logprobs[i], batch.advantages[i]);
      trained += batch.data.targets[i] == kNoTarget ? 0 : 1;
    }
    EXPECT_EQ(trained, batch.trained_by_row[rank][row]);
    std::erase(found, Document{{0, kNoTarget, 0, 0}});
    documents.insert(found.begin(), found.end());
  }
}

TEST(RolloutPackerTest, EveryRolloutIsTrainedWholeAndOnceOnAnyLayout) {
  Random random(1);
  for (int trial = 0; trial < 120; ++trial) {
    SCOPED_TRACE(trial);
    const RolloutPacker::Options options{
        .row_length = trial % 3 == 0 ? 300 : 21,
        .lengths = trial % 2 == 0 ? RowLengths::kAny : RowLengths::kFew,
        .rows_per_part = 1 + trial % 4,
        .workers = 1 + trial % 5};
    const Rollouts rollouts = RandomRollouts(
        1 + static_cast<int>(random.Bits() % 30),
        2 + static_cast<int>(random.Bits() % (options.row_length - 1)), random);
    std::multiset<Document> want;
    int64_t completion_tokens = 0;
    for (const v1::Rollout& rollout : rollouts) {
      want.insert(DocumentOf(rollout));
      completion_tokens += rollout.completion_ids_size();
    }
    const RolloutPacker packer(rollouts, options);
    std::vector<std::byte> memory(RolloutPacker::BytesOfPart(options));
    std::multiset<Document> got;
    for (int64_t part = 0; part < packer.parts(); ++part) {
      for (int rank = 0; rank < options.workers; ++rank) {
        const Batch batch = packer.WritePart(part, rank, memory.data());
        ASSERT_LE(batch.sequences, options.rows_per_part);
        ASSERT_LE(batch.row_length, options.row_length);
        EXPECT_EQ(batch.trained_tokens, completion_tokens);
        CollectDocuments(batch, rank, got);
      }
    }
    EXPECT_EQ(got, want);
  }
}

TEST(RolloutPackerTest, PadsLittleAndGivesEachRankAnEvenShare) {
  Random random(2);
  const Rollouts rollouts = RandomRollouts(200, 40, random);
  const RolloutPacker::Options options{
      .row_length = 1024, .rows_per_part = 8, .workers = 4};
  const RolloutPacker packer(rollouts, options);
  ASSERT_EQ(packer.parts(), 1);
  std::vector<std::byte> memory(RolloutPacker::BytesOfPart(options));
  for (int rank = 0; rank < options.workers; ++rank) {
    const Batch batch = packer.WritePart(0, rank, memory.data());
    EXPECT_LE(batch.sequences * batch.row_length * options.workers,
              packer.input_tokens() * 21 / 20);
  }
}

}  // namespace
}  // namespace lockstep
