// Marks the error for preference pairs that were read as something else, so
// that a caller which can take pairs may try again.
#pragma once

#include "absl/strings/cord.h"
#include "base/status.h"

namespace lockstep {

inline constexpr const char* kFoundPairsKey = "lockstep/found-pairs";

inline absl::Status WithFoundPairs(absl::Status error) {
  error.SetPayload(kFoundPairsKey, absl::Cord());
  return error;
}

inline bool FoundPairs(const absl::Status& status) {
  return status.GetPayload(kFoundPairsKey).has_value();
}

}  // namespace lockstep
