#include "output/validation_history.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace lockstep {

void ValidationHistory::Add(int step, double loss) {
  losses_[step] =
      std::isfinite(loss) ? loss : std::numeric_limits<double>::infinity();
}

std::vector<ValidationHistory::Entry> ValidationHistory::BestFirst() const {
  std::vector<Entry> entries;
  for (const auto& [step, loss] : losses_) {
    if (std::isfinite(loss)) entries.push_back({step, loss});
  }
  std::ranges::stable_sort(entries, {}, &Entry::loss);
  return entries;
}

std::optional<ValidationHistory::Entry> ValidationHistory::Best() const {
  const std::vector<Entry> entries = BestFirst();
  if (entries.empty()) return std::nullopt;
  return entries.front();
}

bool ValidationHistory::IsAmongBest(int step, int count) const {
  const std::vector<Entry> entries = BestFirst();
  const auto found = std::ranges::find(entries, step, &Entry::step);
  return found != entries.end() && found - entries.begin() < count;
}

int ValidationHistory::SinceBest() const {
  return static_cast<int>(std::distance(
      losses_.upper_bound(Best().value_or(Entry()).step), losses_.end()));
}

}  // namespace lockstep
