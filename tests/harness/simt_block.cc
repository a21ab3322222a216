#include "tests/harness/simt_block.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <utility>

#include "absl/debugging/symbolize.h"
#include "tests/harness/process_state.h"
#include "tests/harness/sanitizer.h"
#include "tests/harness/simt_hopper.h"

namespace lockstep::harness {

ThreadPlace thread_place;
RunningKernel running;

namespace {

constexpr size_t kSharedMarginBytes = 4 << 10;
constexpr size_t kMostSharedBytes = 227 << 10;

// Lanes that are waiting for the rest of their mask.
struct Meeting {
  const WarpOperation* operation;
  uint32_t mask;
  uint32_t arrived;
};

struct Warp {
  uint32_t runnable_lanes = 0;
  uint32_t sleeping_lanes = 0;
  Meeting meetings[kWarpLanes];
  int meeting_count = 0;
  void* operands[kWarpLanes];
};

struct Block {
  SimtThread threads[kMaxBlockThreads];
  int thread_count = 0;
  int exited = 0;
  Random random{0};

  Warp warps[kMaxBlockThreads / kWarpLanes];
  // The others that have runnable lanes. The last goes next.
  std::vector<int> warps_to_run;
  int warp = 0;
  int sleepers = 0;

  int at_barrier = 0;
  int barrier_line = 0;
  bool barrier_votes = false;
  bool barrier_result = false;

  Fiber host;
  std::deque<Fiber> fibers;
  std::vector<Fiber*> idle_fibers;

  alignas(1024) std::byte shared[kMostSharedBytes + 2 * kSharedMarginBytes];
};

Block* this_block = nullptr;

template <typename T>
void ShuffleOrder(std::vector<T>& items) {
  for (int64_t i = std::ssize(items) - 1; i > 0; --i) {
    std::swap(items[i], items[this_block->random.Between(0, i)]);
  }
}

uint3 Unflatten(uint64_t index, dim3 shape) {
  return {static_cast<unsigned>(index % shape.x),
          static_cast<unsigned>(index / shape.x % shape.y),
          static_cast<unsigned>(index / shape.x / shape.y)};
}

void ReleaseAllWarps() {
  Block& block = *this_block;
  for (int warp = 0; warp * kWarpLanes < block.thread_count; ++warp) {
    const int lanes =
        std::min(kWarpLanes, block.thread_count - warp * kWarpLanes);
    block.warps[warp].runnable_lanes = ~0U >> (kWarpLanes - lanes);
    block.warps_to_run.push_back(warp);
  }
  ShuffleOrder(block.warps_to_run);
}

// Returns false once the whole block has exited.
bool StartNextWarp() {
  Block& block = *this_block;
  if (const Warp& last = block.warps[block.warp];
      last.meeting_count > 0 &&
      (last.runnable_lanes | last.sleeping_lanes) == 0) {
    const Meeting& stuck = last.meetings[0];
    FaultKernel(cudaErrorIllegalInstruction,
                Printed("%s waits for lanes 0x%08x, which have exited, do not "
                        "exist or wait elsewhere",
                        stuck.operation->name, stuck.mask & ~stuck.arrived));
  }
  if (running.traffic != nullptr) running.requests.Flush(*running.traffic);
  if (block.warps_to_run.empty()) {
    if (block.exited == block.thread_count) return false;
    if (block.sleepers > 0) {
      FaultKernel(cudaErrorLaunchFailure,
                  Printed("%d threads would wait for ever at an mbarrier",
                          block.sleepers));
    }
    if (block.exited > 0) {
      FaultKernel(cudaErrorLaunchFailure,
                  Printed("%d threads exited without reaching the "
                          "__syncthreads on line %d",
                          block.exited, block.barrier_line));
    }
    block.at_barrier = 0;
    block.barrier_result = std::exchange(block.barrier_votes, false);
    ReleaseAllWarps();
  }
  block.warp = block.warps_to_run.back();
  block.warps_to_run.pop_back();
  return true;
}

// Makes another thread the running one. Returns false if none is left.
bool ChooseThread(bool leave_warp = false) {
  Block& block = *this_block;
  if ((leave_warp || block.warps[block.warp].runnable_lanes == 0) &&
      !StartNextWarp())
    return false;
  uint32_t& runnable = block.warps[block.warp].runnable_lanes;
  const int start = block.random.Bits() % kWarpLanes;
  const int lane =
      (start + std::countr_zero(std::rotr(runnable, start))) % kWarpLanes;
  runnable &= ~(1U << lane);
  running.thread = &block.threads[block.warp * kWarpLanes + lane];
  thread_place.thread_index = running.thread->index;
  return true;
}

// A fiber goes straight on to the next thread if that has not started, so a
// kernel that never waits needs no switches.
[[noreturn]] void RunThreads() {
  Block& block = *this_block;
  while (true) {
    running.grid->thread_body();
    CheckNoMatmulsPending();
    if (!running.thread->bulk_stores.empty())
      FaultKernel(cudaErrorLaunchFailure,
                  "it exited without waiting for a bulk store");
    if (block.exited + 1 == block.thread_count) {
      CheckNoBulkCopiesPending();
      CheckWarpgroupsAgreed();
    }
    ++block.exited;
    Fiber* self = running.thread->fiber;
    const bool more = ChooseThread();
    if (more && running.thread->fiber == nullptr) {
      running.thread->fiber = self;
    } else {
      block.idle_fibers.push_back(self);
      self->SwitchTo(more ? *running.thread->fiber : block.host);
    }
  }
}

void SwitchToChosenThread(Fiber& from) {
  Block& block = *this_block;
  Fiber*& fiber = running.thread->fiber;
  if (fiber == nullptr) {
    if (block.idle_fibers.empty()) {
      block.idle_fibers.push_back(&block.fibers.emplace_back(RunThreads));
    }
    fiber = block.idle_fibers.back();
    block.idle_fibers.pop_back();
  }
  if (fiber != &from) from.SwitchTo(*fiber);
}

void Suspend(bool leave_warp = false) {
  Fiber& self = *running.thread->fiber;
  ChooseThread(leave_warp);
  SwitchToChosenThread(self);
}

void RunBlock() {
  Block& block = *this_block;
  for (int i = 0; i < block.thread_count; ++i) {
    block.threads[i].fiber = nullptr;
    block.threads[i].copies.clear();
    block.threads[i].bulk_stores.clear();
    block.threads[i].committed_groups = 0;
  }
  for (Warp& warp : block.warps)
    warp.runnable_lanes = warp.sleeping_lanes = warp.meeting_count = 0;
  block.exited = block.at_barrier = block.sleepers = 0;
  ForgetBarriers();
  ForgetWarpgroups();
  block.barrier_votes = false;
  block.warps_to_run.clear();
  std::memset(running.shared, kPoison, running.grid->shared_bytes);
  ReleaseAllWarps();
  ChooseThread(/*leave_warp=*/true);
  SwitchToChosenThread(block.host);
}

std::vector<uint64_t> BlocksToRun(const Grid& grid) {
  const uint64_t count =
      uint64_t{grid.blocks.x} * grid.blocks.y * grid.blocks.z;
  const uint64_t edge = grid.edge_blocks;
  std::vector<uint64_t> blocks;
  for (uint64_t i = 0; i < count; ++i) {
    if (edge > 0 && i == edge) i = std::max(i, count - edge);
    blocks.push_back(i);
  }
  ShuffleOrder(blocks);
  return blocks;
}

// Margins around shared memory show stray writes. AddressSanitizer also sees
// stray reads, and says where they are.
void FenceSharedMemory() {
  Block& block = *this_block;
  const size_t bytes = running.grid->shared_bytes;
  running.shared = block.shared + kSharedMarginBytes;
  std::memset(running.shared - kSharedMarginBytes, kPoison, kSharedMarginBytes);
  std::memset(running.shared + bytes, kPoison, kSharedMarginBytes);
  SetTouchable(block.shared, sizeof(block.shared), false);
  SetTouchable(running.shared, bytes, true);
}

void CheckSharedMargins() {
  SetTouchable(this_block->shared, sizeof(this_block->shared), true);
  static const std::vector kUntouched(kSharedMarginBytes, std::byte{kPoison});
  for (const std::byte* margin :
       {running.shared - kSharedMarginBytes,
        running.shared + running.grid->shared_bytes}) {
    if (std::memcmp(margin, kUntouched.data(), kSharedMarginBytes) == 0) {
      continue;
    }
    Fault(cudaErrorIllegalAddress,
          KernelName(running.grid->kernel) +
              Printed(" wrote outside its %zu bytes of shared memory",
                      running.grid->shared_bytes));
  }
}

}  // namespace

void RunGrid(const Grid& grid) {
  if (this_block == nullptr) this_block = new Block;
  Block& block = *this_block;
  ProcessState& state = State();
  block.random = Random(state.random.Bits());
  block.thread_count = grid.threads.x * grid.threads.y * grid.threads.z;
  for (int i = 0; i < block.thread_count; ++i) {
    block.threads[i].index = Unflatten(i, grid.threads);
    block.threads[i].warp = i / kWarpLanes;
    block.threads[i].lane = i % kWarpLanes;
  }
  thread_place.block_shape = grid.threads;
  thread_place.grid_shape = grid.blocks;
  running.grid = &grid;
  running.traffic = state.counting_traffic ? &state.traffic : nullptr;
  if (state.counting_traffic) ++state.traffic.launches;
  FenceSharedMemory();
  for (const uint64_t index : BlocksToRun(grid)) {
    thread_place.block_index = Unflatten(index, grid.blocks);
    RunBlock();
    if (state.sticky_error == cudaSuccess) continue;
    running.requests = {};
    block.idle_fibers.clear();
    for (Fiber& fiber : block.fibers) {
      fiber.Restart();
      block.idle_fibers.push_back(&fiber);
    }
    break;
  }
  CheckSharedMargins();
}

std::string KernelName(const void* kernel) {
  char name[512];
  return absl::Symbolize(kernel, name, sizeof(name)) ? name : "a kernel";
}

void FaultKernel(cudaError_t error, std::string&& reason) {
  const uint3 block = thread_place.block_index;
  const uint3 thread = thread_place.thread_index;
  Fault(error,
        KernelName(running.grid->kernel) +
            Printed(", block (%u, %u, %u), thread (%u, %u, %u): ", block.x,
                    block.y, block.z, thread.x, thread.y, thread.z) +
            reason);
  // The caller's frame is abandoned, so nothing else would free its text.
  std::string().swap(reason);
  running.thread->fiber->SwitchTo(this_block->host);
  std::abort();
}

bool BlockBarrier(bool predicate, int line) {
  Block& block = *this_block;
  if (block.at_barrier++ > 0 && line != block.barrier_line) {
    FaultKernel(cudaErrorLaunchFailure,
                Printed("threads diverged to the __syncthreads on lines %d "
                        "and %d",
                        block.barrier_line, line));
  }
  block.barrier_line = line;
  block.barrier_votes |= predicate;
  Suspend();
  return block.barrier_result;
}

void Sleep() {
  Block& block = *this_block;
  block.warps[block.warp].sleeping_lanes |= 1U << running.thread->lane;
  ++block.sleepers;
  Suspend();
}

void Wake(const SimtThread& thread) {
  Block& block = *this_block;
  Warp& warp = block.warps[thread.warp];
  if (warp.runnable_lanes == 0 && thread.warp != block.warp)
    block.warps_to_run.push_back(thread.warp);
  warp.runnable_lanes |= 1U << thread.lane;
  warp.sleeping_lanes &= ~(1U << thread.lane);
  --block.sleepers;
}

void YieldWarp() {
  Block& block = *this_block;
  block.warps[block.warp].runnable_lanes |= 1U << running.thread->lane;
  block.warps_to_run.insert(block.warps_to_run.begin(), block.warp);
  Suspend(/*leave_warp=*/true);
}

void MeetLanes(const WarpOperation& operation, uint32_t mask, void* operands) {
  Warp& warp = this_block->warps[this_block->warp];
  const int lane = running.thread->lane;
  if ((mask >> lane & 1) == 0) {
    FaultKernel(cudaErrorIllegalInstruction,
                Printed("the mask of %s, 0x%08x, omits the calling lane",
                        operation.name, mask));
  }
  Meeting* meeting = warp.meetings;
  Meeting* const end = warp.meetings + warp.meeting_count;
  while (meeting != end && meeting->mask != mask) ++meeting;
  if (meeting == end) {
    *meeting = {&operation, mask, 0};
    ++warp.meeting_count;
  } else if (meeting->operation != &operation) {
    FaultKernel(cudaErrorIllegalInstruction,
                Printed("lanes diverged to %s and %s", meeting->operation->name,
                        operation.name));
  }
  warp.operands[lane] = operands;
  meeting->arrived |= 1U << lane;
  if (meeting->arrived == mask) {
    *meeting = warp.meetings[--warp.meeting_count];
    operation.complete(warp.operands, mask);
    warp.runnable_lanes |= mask;
    if (running.traffic != nullptr && mask == ~0U) {
      running.requests.Flush(*running.traffic);
    }
  }
  Suspend();
}

}  // namespace lockstep::harness
