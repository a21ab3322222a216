// A running thread's loads, stores and asynchronous copies.

#include <cstring>

#include "kernels/cuda/counter_ptx.h"
#include "kernels/cuda/hopper_ptx.h"
#include "tests/harness/device_memory.h"
#include "tests/harness/process_state.h"
#include "tests/harness/simt.h"
#include "tests/harness/simt_block.h"
#include "tests/harness/simt_hopper.h"

namespace lockstep::harness {
namespace {

constexpr size_t kChunkBytes = 16;

[[noreturn, gnu::noinline]] void FaultAccess(const void* global, size_t bytes,
                                             bool store) {
  const char* access = store ? "store" : "load";
  if (reinterpret_cast<uintptr_t>(global) % bytes != 0) {
    FaultKernel(
        cudaErrorMisalignedAddress,
        Printed("misaligned %s of %zu bytes at %p", access, bytes, global));
  }
  std::string reason =
      Printed("bad %s: %s", access, DescribeBadRange(global, bytes).c_str());
  FaultKernel(cudaErrorIllegalAddress, std::move(reason));
}

[[gnu::always_inline]] inline std::byte* AccessGlobal(const void* global,
                                                      size_t bytes, bool store,
                                                      const void* site) {
  const auto address = reinterpret_cast<uintptr_t>(global);
  std::byte* contents = Translate(global, bytes, running.grid->device);
  if (contents == nullptr || (address & (bytes - 1)) != 0) [[unlikely]] {
    FaultAccess(global, bytes, store);
  }
  if (running.traffic != nullptr) [[unlikely]] {
    running.requests.Add(
        {site, running.thread->lane, address, static_cast<int>(bytes), store});
  }
  return contents;
}

}  // namespace

const void* BytesToLoad(const void* global, size_t bytes) {
  return AccessGlobal(global, bytes, false, __builtin_return_address(0));
}

void* BytesToStore(void* global, size_t bytes) {
  return AccessGlobal(global, bytes, true, __builtin_return_address(0));
}

std::byte* BlockSharedMemory() { return running.shared; }

void CheckSharedChunk(const void* address, const char* instruction) {
  const size_t offset = reinterpret_cast<uintptr_t>(address) -
                        reinterpret_cast<uintptr_t>(running.shared);
  const size_t bytes = running.grid->shared_bytes;
  if (offset >= bytes || bytes - offset < kChunkBytes) [[unlikely]] {
    FaultKernel(
        cudaErrorIllegalAddress,
        Printed("%s at offset %td is outside %zu bytes of shared memory",
                instruction, static_cast<ptrdiff_t>(offset), bytes));
  }
  if (offset % kChunkBytes != 0) [[unlikely]] {
    FaultKernel(cudaErrorMisalignedAddress,
                Printed("misaligned %s at offset %zu of shared memory",
                        instruction, offset));
  }
}

void StartAsyncCopy(void* shared, const void* global, bool valid) {
  CheckSharedChunk(shared, "cp.async");
  SimtThread& thread = *running.thread;
  const void* site = __builtin_return_address(0);
  const void* source = nullptr;
  if (valid) {
    source = AccessGlobal(global, kChunkBytes, false, site);
  } else if (running.traffic != nullptr) {
    running.requests.Add({.site = site, .lane = thread.lane});
  }
  // The bytes may land at any time up to the wait, so neither the old nor the
  // new ones can be relied on.
  std::memset(shared, kPoison, kChunkBytes);
  thread.copies.push_back({shared, source, thread.committed_groups});
}

void CommitAsyncCopies() { ++running.thread->committed_groups; }

void FinishAsyncCopies(int groups_left_pending) {
  SimtThread& thread = *running.thread;
  const int first_pending = thread.committed_groups - groups_left_pending;
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < first_pending; ++copy) {
    if (copy->source == nullptr) {
      std::memset(copy->shared, 0, kChunkBytes);
    } else {
      std::memcpy(copy->shared, copy->source, kChunkBytes);
    }
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace lockstep::harness

namespace lockstep::cuda {

// No other thread runs in between.
uint32_t FetchAndIncrement(uint32_t* counter) {
  auto* count =
      static_cast<uint32_t*>(harness::BytesToStore(counter, sizeof(*counter)));
  return (*count)++;
}

// Blocks run one at a time, as on a GPU that has room for only one.
void WaitForCount(const uint32_t* counter, uint32_t count) {
  const uint32_t seen = *static_cast<const uint32_t*>(
      harness::BytesToLoad(counter, sizeof(*counter)));
  if (seen != count)
    harness::FaultKernel(
        cudaErrorLaunchFailure,
        harness::Printed(
            "it would wait for ever for a count of %u, which is %u", count,
            seen));
}

void PublishCount(uint32_t* counter, uint32_t count) {
  if (!harness::running.thread->bulk_stores.empty())
    harness::FaultKernel(
        cudaErrorLaunchFailure,
        "it published a count before its bulk store had ended");
  *static_cast<uint32_t*>(harness::BytesToStore(counter, sizeof(*counter))) =
      count;
}

// It reads its source, and then writes, each as late as the waits allow.
void StartBulkStore(void* global, const void* shared, int bytes, bool add) {
  harness::RequireHopper("a bulk store");
  harness::CheckSharedChunk(shared, "a bulk store");
  harness::CheckSharedChunk(static_cast<const std::byte*>(shared) + bytes - 16,
                            "a bulk store");
  std::byte* contents =
      harness::Translate(global, bytes, harness::running.grid->device);
  if (contents == nullptr)
    harness::FaultKernel(
        cudaErrorIllegalAddress,
        "bad bulk store: " + harness::DescribeBadRange(global, bytes));
  if (reinterpret_cast<uintptr_t>(global) % 16 != 0)
    harness::FaultKernel(cudaErrorMisalignedAddress,
                         "a bulk store's destination must be a multiple of 16");
  harness::running.thread->bulk_stores.push_back(
      {reinterpret_cast<float*>(contents), shared,
       std::vector<float>(bytes / sizeof(float)), add});
}

void WaitForBulkReads() {
  for (harness::BulkStore& store : harness::running.thread->bulk_stores) {
    if (store.shared == nullptr) continue;
    std::memcpy(store.values.data(), store.shared,
                store.values.size() * sizeof(float));
    store.shared = nullptr;
  }
}

void WaitForBulkWrites() {
  WaitForBulkReads();
  for (const harness::BulkStore& store : harness::running.thread->bulk_stores) {
    for (size_t i = 0; i < store.values.size(); ++i)
      store.contents[i] = store.values[i] + (store.add ? store.contents[i] : 0);
  }
  harness::running.thread->bulk_stores.clear();
}

}  // namespace lockstep::cuda
