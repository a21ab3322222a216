#pragma once

#include <vector>

namespace lockstep {

// For each rank, the index of its node, on as few nodes as can be; empty if the
// gang does not fit whole. What remains goes to the fullest node that holds it,
// which keeps large spaces for large jobs.
std::vector<int> PlaceGang(std::vector<int> free_devices, int workers);

}  // namespace lockstep
