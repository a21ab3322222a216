// The small parts of the coordinator and the agent, each alone.
#include "base/random.h"
#include "server/agent/outbox.h"
#include "server/cluster/hang_detector.h"
#include "server/cluster/placement.h"
#include "server/coordinator/store.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using internal::Progress;

TEST(Placement, TakesFewNodesAndKeepsLargeSpaces) {
  const std::vector<int> free = {1, 4, 2, 0};
  EXPECT_THAT(PlaceGang(free, 2), testing::ElementsAre(2, 2));
  EXPECT_THAT(PlaceGang(free, 5), testing::ElementsAre(1, 1, 1, 1, 0));
  EXPECT_THAT(PlaceGang(free, 8), testing::IsEmpty());
}

// The second at which two ranks are found to hang, and who is blamed; 0 if
// they last an hour. `change` makes each rank's progress of each second.
std::pair<int, std::optional<int>> TimeHang(
    const std::function<void(int rank, int second, Progress&)>& change) {
  HangDetector detector;
  for (const int rank : {0, 1}) detector.Add(rank, Seconds(0));
  for (int second = 1; second < 3600; ++second) {
    for (const int rank : {0, 1}) {
      Progress progress;
      progress.set_phase(Progress::STEPPING);
      progress.set_beats(second);
      progress.set_longest_step_seconds(1);
      change(rank, second, progress);
      detector.Hear(rank, progress, Seconds(second));
    }
    if (const auto hang = detector.Check(Seconds(20)))
      return {second, hang->rank};
  }
  return {};
}

TEST(HangDetector, BlamesTheRankThatIsSilentOrBehindAndLetsSlowOnesBe) {
  using Verdict = std::pair<int, std::optional<int>>;
  EXPECT_EQ(TimeHang([](int rank, int second, Progress& progress) {
              progress.set_work(second);
              if (rank == 1) progress.set_beats(1);
            }),
            Verdict(22, 1));
  EXPECT_EQ(TimeHang([](int rank, int, Progress& progress) {
              progress.set_collectives(rank);
            }),
            Verdict(22, 0));
  EXPECT_EQ(TimeHang([](int, int, Progress& progress) {
              progress.set_longest_step_seconds(30);
            }),
            Verdict(302, std::nullopt));
  EXPECT_EQ(TimeHang([](int, int, Progress& progress) {
              progress.set_phase(Progress::CONNECTING);
            }),
            Verdict(122, std::nullopt));
  EXPECT_EQ(TimeHang([](int rank, int second, Progress& progress) {
              progress.set_phase(rank == 0 ? Progress::PREPARING
                                           : Progress::CONNECTING);
              if (rank == 0) progress.set_work(second / 500);
            }),
            Verdict());
}

TEST(Outbox, EachReportArrivesInOrderOverAnyPatternOfBrokenConnections) {
  Random random(1);
  Outbox outbox;
  int added = 0;
  int64_t counted = 0;  // As the coordinator counts them.
  while (counted < 5000) {
    const int64_t choice = random.Between(0, 99);
    internal::WorkerReport report;
    report.mutable_step()->set_step(added + 1);
    if (choice < 30) added = static_cast<int>(outbox.Add(report));
    if (choice == 30) outbox.Rewind();
    if (choice > 95) outbox.Acknowledge(random.Between(0, counted));
    if (const auto message = outbox.Next();
        message && message->sequence() > counted) {
      ASSERT_EQ(message->report().step().step(), ++counted);
    }
  }
}

TEST(Outbox, AFloodOfLogLinesPushesOutOnlyOlderLogLines) {
  Outbox outbox;
  internal::WorkerReport report;
  report.mutable_exited();
  outbox.Add(report);
  for (int i = 0; i < 20'000; ++i) {
    report.set_output_line(std::to_string(i));
    outbox.Add(report);
  }
  EXPECT_TRUE(outbox.Next()->report().has_exited());
  EXPECT_EQ(outbox.Next()->report().output_line(), "16000");
}

TEST(Store, KeepsTheNewestOfAHistoryAndTakesAnyTextAsText) {
  const TempFolder folder;
  const auto store = ValueOf(Store::Open(folder.path()));
  const std::string id = "x'); DROP TABLE history; --";
  Store::Batch batch;
  for (int cursor = 1; cursor <= 2005; ++cursor)
    batch.entries.push_back({id, kLogLines, cursor, std::to_string(cursor)});
  ASSERT_OK(store->Commit(batch));
  int64_t cursor = 1;
  EXPECT_EQ(ValueOf(store->Read(id, kLogLines, cursor)).front(), "6");
  ASSERT_OK(store->Commit({.jobs = {{id, std::nullopt}}}));
  EXPECT_THAT(ValueOf(store->Read(id, kLogLines, cursor)), testing::IsEmpty());
}

}  // namespace
}  // namespace lockstep
