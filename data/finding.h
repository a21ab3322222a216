#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

// A way in which a record is not trained just as it was written. Every stage
// that reads records reports these, and FindingLog counts them.
struct Finding {
  // The numbers are stored in the token cache.
  enum class Kind : uint8_t {
    // `what` is just the key.
    kUnusedKey = 1,
    kNotice = 2,
    // Training on it would teach something that the user did not mean.
    kRefusal = 3,
  };

  bool operator==(const Finding&) const = default;

  Kind kind = Kind::kNotice;
  // Completes "an example ...", in words that fit every record like this one.
  std::string what;
  std::string advice;        // Whole sentences, or empty.
  bool found_pairs = false;  // Of a refusal: the record is preference data.
};

using Findings = std::vector<Finding>;

// A record with more unused keys than this has only the first ones listed.
inline constexpr size_t kMostFindings = 64;

}  // namespace lockstep
