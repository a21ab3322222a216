#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

// The node of each rank, on as few nodes as can be, or nothing if the gang does
// not fit whole. What remains goes to the fullest node that holds it, which
// keeps large spaces for large jobs.
std::optional<std::vector<std::string>> PlaceGang(
    std::map<std::string, int> free_slots, int workers);

}  // namespace lockstep
