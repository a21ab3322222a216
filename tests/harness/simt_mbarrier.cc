// Barriers in shared memory, and the bulk copies (TMA) that report to them. A
// copy lands only when a thread waits for a phase that lacks nothing else.

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "tests/harness/device_memory.h"
#include "tests/harness/process_state.h"
#include "tests/harness/simt_block.h"
#include "tests/harness/simt_hopper.h"
#include "tests/harness/tensor_map.h"

namespace lockstep::harness {
namespace {

struct BulkCopy {
  std::byte* shared;
  std::vector<std::byte> bytes;
};

struct Mbarrier {
  int arrivals = 0;  // That a phase needs.
  int missing_arrivals = 0;
  int64_t missing_bytes = 0;
  uint32_t phase = 0;
  std::vector<BulkCopy> copies;
  std::vector<const SimtThread*> sleepers;
};

std::map<const void*, Mbarrier>& Mbarriers() {
  static auto* barriers = new std::map<const void*, Mbarrier>;
  return *barriers;
}

Mbarrier& MbarrierAt(const void* address) {
  const auto found = Mbarriers().find(address);
  if (found == Mbarriers().end())
    FaultKernel(cudaErrorIllegalInstruction, "an mbarrier was not initialised");
  return found->second;
}

bool WakeSleepers(Mbarrier& barrier) {
  for (const SimtThread* thread : barrier.sleepers) Wake(*thread);
  return !std::exchange(barrier.sleepers, {}).empty();
}

bool EndPhaseIfComplete(Mbarrier& barrier) {
  if (barrier.missing_arrivals != 0 || barrier.missing_bytes != 0) return false;
  barrier.missing_arrivals = barrier.arrivals;
  ++barrier.phase;
  return true;
}

void LandCopies(Mbarrier& barrier) {
  for (const BulkCopy& copy : std::exchange(barrier.copies, {})) {
    std::ranges::copy(copy.bytes, copy.shared);
    barrier.missing_bytes -= std::ssize(copy.bytes);
  }
  if (EndPhaseIfComplete(barrier)) WakeSleepers(barrier);
}

// The bytes for the caller to fill.
std::vector<std::byte>& NewCopy(void* shared, int bytes, uint32_t alignment,
                                void* barrier) {
  auto* to = static_cast<std::byte*>(shared);
  CheckSharedChunk(to, "a bulk copy");
  CheckSharedChunk(to + bytes - 16, "a bulk copy");
  if ((to - running.shared) % alignment != 0) {
    FaultKernel(cudaErrorMisalignedAddress,
                Printed("a bulk copy's destination must be aligned to %u bytes",
                        alignment));
  }
  // The bytes may land at any time up to the wait.
  std::memset(to, kPoison, bytes);
  Mbarrier& landed = MbarrierAt(barrier);
  WakeSleepers(landed);
  return landed.copies.emplace_back(BulkCopy{to, std::vector<std::byte>(bytes)})
      .bytes;
}

void ReadForCopy(const std::byte* global, size_t bytes, std::byte* to) {
  const std::byte* contents = Translate(global, bytes, running.grid->device);
  if (contents == nullptr)
    FaultKernel(cudaErrorIllegalAddress,
                "bad bulk copy: " + DescribeBadRange(global, bytes));
  std::memcpy(to, contents, bytes);
  if (running.traffic != nullptr) running.traffic->bulk_copied_bytes += bytes;
}

}  // namespace

void RequireHopper(const char* instruction) {
  if (State().machine.major != 9)
    FaultKernel(cudaErrorIllegalInstruction,
                Printed("%s needs sm_90a", instruction));
}

void ForgetBarriers() { Mbarriers().clear(); }

void CheckNoBulkCopiesPending() {
  for (const auto& [address, barrier] : Mbarriers()) {
    if (!barrier.copies.empty())
      FaultKernel(cudaErrorLaunchFailure,
                  "the block exited without waiting for a bulk copy");
  }
}

void InitMbarrier(void* barrier, int arrivals) {
  RequireHopper("mbarrier.init");
  const auto offset =
      static_cast<size_t>(static_cast<std::byte*>(barrier) - running.shared);
  if (offset % 8 != 0 || offset >= running.grid->shared_bytes || arrivals < 1)
    FaultKernel(
        cudaErrorIllegalInstruction,
        "an mbarrier needs 8 aligned bytes of shared memory, and a count");
  Mbarriers()[barrier] = {.arrivals = arrivals, .missing_arrivals = arrivals};
}

void ArriveAtMbarrier(void* barrier, int expected_bytes) {
  Mbarrier& state = MbarrierAt(barrier);
  if (state.missing_arrivals == 0)
    FaultKernel(cudaErrorLaunchFailure,
                "an mbarrier's phase has more arrivals than its count");
  state.missing_bytes += expected_bytes;
  if (--state.missing_arrivals > 0) return;
  const bool ended = EndPhaseIfComplete(state);
  // Whoever waits for a slot refills it at once, before this warp goes on.
  if (WakeSleepers(state) && ended) YieldWarp();
}

void WaitAtMbarrier(void* barrier, uint32_t parity) {
  Mbarrier& state = MbarrierAt(barrier);
  while (state.phase % 2 == parity) {
    if (state.missing_arrivals == 0 && !state.copies.empty()) {
      LandCopies(state);
    } else {
      state.sleepers.push_back(running.thread);
      Sleep();
    }
  }
}

void StartBulkCopy(void* shared, const void* global, int bytes, void* barrier) {
  if (reinterpret_cast<uintptr_t>(global) % 16 != 0 || bytes % 16 != 0)
    FaultKernel(cudaErrorMisalignedAddress,
                "a bulk copy's source and size must be multiples of 16");
  ReadForCopy(static_cast<const std::byte*>(global), bytes,
              NewCopy(shared, bytes, 16, barrier).data());
}

void StartBoxCopy(void* shared, const void* tensor_map, int x, int y, int z,
                  void* barrier) {
  TensorMap map;
  std::memcpy(&map, tensor_map, sizeof(map));
  if (map.magic != TensorMap::kMagic || x < 0 || y < 0 || z < 0 || x % 8 != 0)
    FaultKernel(cudaErrorIllegalInstruction,
                "a box needs an encoded tensor map, and aligned coordinates");
  const int row_bytes = map.box[0] * TensorMap::kElementBytes;
  const int rows = map.box[1] * map.box[2];
  // A swizzle repeats every 8 rows, counted from the start of shared memory.
  std::vector<std::byte>& bytes = NewCopy(
      shared, rows * row_bytes, std::max(128U, 8 * map.swizzle_bytes), barrier);
  const int64_t inside_bytes =
      std::clamp<int64_t>(map.sizes[0] - x, 0, map.box[0]) *
      TensorMap::kElementBytes;
  for (int row = 0; row < rows && inside_bytes > 0; ++row) {
    const int64_t at[] = {x, y + row % map.box[1], z + row / map.box[1]};
    if (at[1] >= map.sizes[1] || at[2] >= map.sizes[2]) continue;
    const std::byte* from = map.data;
    for (int i = 0; i < 3; ++i) from += at[i] * map.stride_bytes[i];
    for (int byte = 0; byte < inside_bytes; byte += 16) {
      ReadForCopy(from + byte, std::min<int64_t>(16, inside_bytes - byte),
                  &bytes[Swizzled(row * row_bytes + byte, map.swizzle_bytes)]);
    }
  }
}

}  // namespace lockstep::harness
