#include "server/coordinator/branch_holds.h"

#include <set>

#include "base/buckets.h"
#include "base/file_lock.h"
#include "base/storage_area.h"
#include "output/checkpoint_folders.h"

namespace lockstep {

BranchHolds::BranchHolds(Coordinator& coordinator, AllowedPaths allowed)
    : coordinator_(coordinator),
      allowed_(std::move(allowed)),
      thread_([this](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          Update();
          std::this_thread::sleep_for(std::chrono::milliseconds(100));
        }
      }) {}

void BranchHolds::Update() {
  const auto wanted = coordinator_.Read([](const Cluster& cluster) {
    std::set<FolderAndStep> points;
    for (const auto& [folder, needed] : cluster.output_needs().by_folder()) {
      for (const int step : needed.steps()) points.emplace(folder, step);
    }
    return absl::StatusOr<std::set<FolderAndStep>>(std::move(points));
  });
  if (!wanted.ok()) return;
  std::erase_if(
      holds_, [&](const auto& hold) { return !wanted->contains(hold.first); });
  // Requests to a bucket are billed.
  const bool asks_buckets = updates_++ % 20 == 0;
  for (const FolderAndStep& point : *wanted) {
    if (holds_.contains(point) || (IsBucketPath(point.first) && !asks_buckets))
      continue;
    // The branch's owner was found to have the area when it was submitted.
    const std::string area = StorageAreaOf(point.first);
    const ScopedFileConfinement confinement(
        area.empty() ? allowed_ : AllowedPaths({area}));
    // The parent may have yet to reach that step.
    const auto kept = FindKeptCheckpoint(point.first, point.second);
    if (!kept.ok()) continue;
    absl::StatusOr<UniqueFd> hold = HoldFile(ManifestPath(kept->path));
    if (hold.ok()) holds_[point] = *std::move(hold);
  }
}

}  // namespace lockstep
