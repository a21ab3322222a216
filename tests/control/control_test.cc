#include <barrier>
#include <thread>

#include "base/random.h"
#include "tests/support/status_matchers.h"
#include "worker/control/request_agreement.h"
#include "worker/control/save_protocol.h"
#include "worker/control/trace_queue.h"

namespace lockstep {
namespace {

using Action = SaveProtocol::Action;
using testing::Each;
using testing::ElementsAre;

constexpr SaveStatus kBusy = {};
constexpr SaveStatus kDone = {.done = true};
constexpr SaveStatus kFailed = {.done = true, .failed = true};

Action Advance(SaveProtocol& protocol,
               const std::vector<SaveStatus>& statuses) {
  return protocol.Advance(statuses).action;
}

TEST(SaveProtocol, PublishesOnlyOnceEveryShardIsWritten) {
  SaveProtocol protocol;
  EXPECT_EQ(Advance(protocol, {kDone, kDone}), Action::kNone);
  protocol.Begin(5, /*last=*/false);
  EXPECT_EQ(Advance(protocol, {kDone, kBusy}), Action::kNone);
  EXPECT_EQ(Advance(protocol, {kDone, kDone}), Action::kPublish);
  EXPECT_EQ(Advance(protocol, {kBusy, kDone}), Action::kNone);
  EXPECT_TRUE(protocol.in_flight());
  EXPECT_EQ(Advance(protocol, {kDone, kDone}), Action::kNone);
  EXPECT_FALSE(protocol.in_flight());
  EXPECT_TRUE(protocol.dropped_steps().empty());
}

TEST(SaveProtocol, DropsAFailedSaveOnceNoRankIsWritingIt) {
  SaveProtocol protocol;
  protocol.Begin(5, /*last=*/false);
  EXPECT_EQ(Advance(protocol, {kBusy, kFailed, kFailed}), Action::kNone);
  const auto decision = protocol.Advance(std::vector{kDone, kFailed, kFailed});
  EXPECT_EQ(decision.action, Action::kDrop);
  EXPECT_EQ(decision.failed_rank, 1);
  EXPECT_FALSE(protocol.in_flight());
  EXPECT_THAT(protocol.dropped_steps(), ElementsAre(5));
}

TEST(SaveProtocol, TheThirdFailureInARowEndsTheJob) {
  SaveProtocol protocol;
  int step = 0;
  const auto save = [&](const SaveStatus& publishing) {
    protocol.Begin(++step, /*last=*/false);
    EXPECT_EQ(Advance(protocol, {kDone}), Action::kPublish);
    return Advance(protocol, {publishing});
  };
  EXPECT_THAT((std::vector{save(kFailed), save(kFailed), save(kDone),
                           save(kFailed), save(kFailed), save(kFailed)}),
              ElementsAre(Action::kDrop, Action::kDrop, Action::kNone,
                          Action::kDrop, Action::kDrop, Action::kEndJob));
  EXPECT_THAT(protocol.dropped_steps(), ElementsAre(1, 2, 4, 5, 6));
}

TEST(SaveProtocol, AFailedLastSaveOrAFailureForGoodEndsTheJob) {
  SaveProtocol last;
  last.Begin(1, /*last=*/true);
  EXPECT_EQ(Advance(last, {kDone, kFailed}), Action::kEndJob);
  SaveProtocol early;
  early.Begin(1, /*last=*/false);
  const SaveStatus for_good = {
      .done = true, .failed = true, .failed_for_good = true};
  EXPECT_EQ(Advance(early, {kFailed, for_good}), Action::kEndJob);
}

TEST(RequestAgreement, AllRanksCarryOutWhatAnyOneRequested) {
  constexpr int kRanks = 3;
  constexpr int kSteps = 40;
  Random random(1);
  std::vector<std::vector<Requests>> own(kRanks, std::vector<Requests>(kSteps));
  std::vector<Requests> expected(kSteps);
  for (int step = 0; step < kSteps; ++step) {
    expected[step] = {.stop = step >= 30,
                      .save = random.Between(0, 3) == 0,
                      .trace = random.Between(0, 3) == 0};
    const auto any_rank = [&]() -> Requests& {
      return own[random.Between(0, 99) % kRanks][step];
    };
    any_rank().stop = step == 30;
    any_rank().save = expected[step].save;
    any_rank().trace = expected[step].trace;
  }

  std::barrier barrier(kRanks);
  std::vector<RankStatus> gathered(kRanks);
  std::vector<std::vector<Requests>> agreed(kRanks);
  const auto run = [&](int rank) {
    RequestAgreement agreement([&](const RankStatus& status) {
      gathered[rank] = status;
      barrier.arrive_and_wait();
      std::vector<RankStatus> all = gathered;
      barrier.arrive_and_wait();
      return all;
    });
    for (const Requests& requests : own[rank]) {
      const std::vector<SaveStatus> saves =
          ValueOf(agreement.AgreeOnRequests({requests, {.done = rank == 1}}));
      EXPECT_TRUE(!saves[0].done && saves[1].done && !saves[2].done);
      agreed[rank].push_back(agreement.agreed());
      agreement.NoteSaveBegun();
      agreement.NoteTraceBegun();
    }
  };
  std::vector<std::jthread> ranks;
  ranks.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) ranks.emplace_back(run, rank);
  ranks.clear();
  EXPECT_THAT(agreed, Each(expected));
}

TEST(RequestAgreement, ARequestIsNewUntilItIsAgreed) {
  RequestAgreement agreement(
      [](const RankStatus& own) { return std::vector{own}; });
  EXPECT_FALSE(agreement.HasNew({}));
  EXPECT_TRUE(agreement.HasNew({.save = true}));
  ASSERT_OK(agreement.AgreeOnRequests({{.save = true}}));
  ASSERT_OK(agreement.AgreeOnRequests({}));
  EXPECT_FALSE(agreement.HasNew({.save = true}));
  EXPECT_TRUE(agreement.HasNew({.trace = true}));
  EXPECT_TRUE(agreement.HasNew({.stop = true}));
  agreement.NoteSaveBegun();
  EXPECT_TRUE(agreement.HasNew({.save = true}));
}

TEST(RequestAgreement, NothingIsAgreedIfAPeerIsLost) {
  RequestAgreement agreement(
      [](const RankStatus&) { return absl::UnavailableError("lost"); });
  EXPECT_TRUE(absl::IsUnavailable(
      agreement.AgreeOnRequests({{.stop = true}}).status()));
  EXPECT_FALSE(agreement.agreed().stop);
}

TEST(TraceQueue, EachRequestIsTracedOnceWhicheverRanksItReaches) {
  std::vector<TraceQueue> ranks(2);
  const auto agree = [&] {
    const std::vector proposals = {ranks[0].Propose(), ranks[1].Propose()};
    const TraceProposal chosen = ranks[0].Choose(proposals);
    EXPECT_EQ(ranks[1].Choose(proposals), chosen);
    return chosen;
  };
  ranks[1].Add(7, 0);
  EXPECT_EQ(agree(), (TraceProposal{7, 1}));
  ranks[0].Add(7, 0);
  EXPECT_TRUE(ranks[0].empty());

  ranks[1].Add(8, 3);
  ranks[1].Add(9, 1000);
  ranks[0].Add(9, 1000);
  EXPECT_EQ(agree(), (TraceProposal{9, TraceQueue::kMostSteps}));
  EXPECT_EQ(agree(), (TraceProposal{8, 3}));
  EXPECT_TRUE(ranks[0].empty() && ranks[1].empty());
}

}  // namespace
}  // namespace lockstep
