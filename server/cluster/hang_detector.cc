#include "server/cluster/hang_detector.h"

#include <fmt/core.h>

#include <algorithm>
#include <tuple>

#include "base/units.h"

namespace lockstep {
namespace {

using internal::Progress;

// Of two ranks of one gang, the one with the lesser position is behind.
auto PositionOf(const Progress& progress) {
  return std::tuple(progress.collectives(), progress.batches(),
                    progress.phase());
}

// How long a gang with a rank in this state may show no sign of work.
Seconds Allowance(const Progress& progress, Seconds patience) {
  switch (progress.phase()) {
    case Progress::STEPPING:
      return progress.longest_step_seconds() == 0
                 ? 15 * patience
                 : std::max(patience,
                            Seconds(10 * progress.longest_step_seconds()));
    case Progress::RESTORING:
      return 15 * patience;
    case Progress::PREPARING:
    case Progress::SAVING:
      return 30 * patience;
    default:
      return 6 * patience;
  }
}

std::string_view Activity(const Progress& progress) {
  switch (progress.phase()) {
    case Progress::PREPARING:
      return "reading the job's inputs";
    case Progress::CONNECTING:
      return "connecting to the other workers";
    case Progress::RESTORING:
      return "loading the weights";
    case Progress::STEPPING:
      return "training";
    case Progress::SAVING:
    case Progress::AGREEING:
      return "saving";
    case Progress::EXITING:
      return "exiting";
    default:
      return "starting";
  }
}

}  // namespace

void HangDetector::Add(int rank, Seconds now) {
  ranks_[rank] = {.heard_at = now, .beat_at = now};
  moved_at_ = now;
}

void HangDetector::Hear(int rank, const Progress& progress, Seconds now) {
  const auto found = ranks_.find(rank);
  if (found == ranks_.end()) return;
  Rank& known = found->second;
  known.heard_at = now;
  if (progress.beats() == known.progress.beats()) return;
  known.beat_at = now;
  if (PositionOf(progress) != PositionOf(known.progress) ||
      progress.work() != known.progress.work())
    moved_at_ = now;
  known.progress = progress;
}

std::optional<HangDetector::Hang> HangDetector::Check(Seconds patience) const {
  if (ranks_.empty()) return std::nullopt;
  Seconds heard_at = Seconds::max();
  Seconds allowance{};
  for (const auto& [rank, known] : ranks_) {
    // A GPU's driver can take long to start and stop, and nothing beats then.
    const bool beating = known.progress.phase() != Progress::STARTING &&
                         known.progress.phase() != Progress::EXITING;
    const Seconds silent = known.heard_at - known.beat_at;
    if (silent > (beating ? 1 : 6) * patience) {
      return Hang{rank, fmt::format("hung: its process did not answer for {} "
                                    "while {}",
                                    FormatSeconds(silent.count()),
                                    Activity(known.progress))};
    }
    heard_at = std::min(heard_at, known.heard_at);
    allowance = std::max(allowance, Allowance(known.progress, patience));
  }
  if (heard_at - moved_at_ <= allowance) return std::nullopt;
  return Blame(heard_at - moved_at_);
}

HangDetector::Hang HangDetector::Blame(Seconds stalled) const {
  const auto [last, first] = std::ranges::minmax_element(
      ranks_, {},
      [](const auto& entry) { return PositionOf(entry.second.progress); });
  // A process that has stopped holds up the rest, wherever it last was.
  const auto [quietest, liveliest] = std::ranges::minmax_element(
      ranks_, {}, [](const auto& entry) { return entry.second.beat_at; });
  const bool silent =
      liveliest->second.beat_at - quietest->second.beat_at > stalled / 2;
  const auto culprit = silent ? quietest : last;
  const std::string what =
      fmt::format("no progress for {} while {}", FormatSeconds(stalled.count()),
                  Activity(culprit->second.progress));
  if (silent || ranks_.size() == 1 ||
      PositionOf(last->second.progress) != PositionOf(first->second.progress))
    return {culprit->first, "hung: it made " + what};
  return {std::nullopt,
          fmt::format("The workers hung: they made {}, and none is behind the "
                      "others. Check the network between their nodes.",
                      what)};
}

}  // namespace lockstep
