#include "server/coordinator/placement.h"

#include <algorithm>

namespace lockstep {

std::optional<std::vector<std::string>> PlaceGang(
    std::map<std::string, int> free_slots, int workers) {
  std::vector<std::string> nodes;
  while (std::ssize(nodes) < workers) {
    const int needed = workers - static_cast<int>(nodes.size());
    const auto best =
        std::ranges::min_element(free_slots, {}, [&](const auto& node) {
          return std::pair(node.second < needed,
                           std::abs(node.second - needed));
        });
    if (best == free_slots.end() || best->second <= 0) return std::nullopt;
    nodes.insert(nodes.end(), std::min(best->second, needed), best->first);
    free_slots.erase(best);
  }
  return nodes;
}

}  // namespace lockstep
