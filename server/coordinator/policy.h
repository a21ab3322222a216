#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "server/coordinator/price_list.h"

namespace lockstep {

// A length of time, or a moment on the coordinator's own clock, which neither
// jumps nor runs while the coordinator is stalled.
using Seconds = std::chrono::duration<double>;

inline constexpr size_t kMaxWaitingJobs = 10'000;
inline constexpr size_t kMaxEndedJobs = 1000;
inline constexpr size_t kMaxNodes = 10'000;

// What the cluster's operator decides.
struct Policy {
  // A node that says nothing for this long is lost.
  Seconds lease{10};
  // The least time for which a gang may stand still.
  Seconds hang{20};
  // The folders that jobs may use, without symbolic links; any, if empty.
  std::vector<std::string> allowed_paths;
  // A job leaves a node that has held it back for this long.
  std::optional<Seconds> move_stragglers_after;
  PriceList prices;
  // Of a job that is submitted, so that one that fails there preempts nobody.
  bool checks_first_records = true;
};

}  // namespace lockstep
