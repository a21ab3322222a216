#pragma once

#include <barrier>
#include <thread>

#include "comm/gloo_communicator.h"
#include "kernels/cpu/cpu_device.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/local_rendezvous.h"

namespace lockstep {

// Ranks connect and hang up together, and `body` runs on each.
inline void OnEachRank(
    int size, bool tree,
    const std::function<void(Device&, Communicator&)>& body) {
  const auto device = CreateCpuDevice({.threads = 2});
  LocalRendezvous rendezvous;
  std::barrier together(size);
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      const auto communicator =
          ValueOf(ConnectGloo({.rank = rank,
                               .size = size,
                               .algorithm = tree ? AllReduceAlgorithm::kTree
                                                 : AllReduceAlgorithm::kRing},
                              rendezvous));
      body(*device, *communicator);
      together.arrive_and_wait();
    });
  }
}

}  // namespace lockstep
