#include "server/cluster/placement.h"

#include <algorithm>
#include <utility>

namespace lockstep {

std::vector<int> PlaceGang(std::vector<int> free_devices, int workers) {
  std::vector<int> nodes;
  while (std::ssize(nodes) < workers) {
    const int needed = workers - static_cast<int>(nodes.size());
    const auto best = std::ranges::min_element(free_devices, {}, [&](int free) {
      return std::pair(free < needed, std::abs(free - needed));
    });
    if (best == free_devices.end() || *best <= 0) return {};
    nodes.insert(nodes.end(), std::min(std::exchange(*best, 0), needed),
                 static_cast<int>(best - free_devices.begin()));
  }
  return nodes;
}

}  // namespace lockstep
