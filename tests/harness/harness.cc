#include "tests/harness/harness.h"

#include <mutex>

#include "tests/harness/device_memory.h"
#include "tests/harness/nccl_communicator.h"
#include "tests/harness/process_state.h"
#include "tests/harness/streams.h"
#include "tests/harness/work_queue.h"

namespace lockstep::harness {

void Reset() {
  const std::lock_guard lock(StateMutex());
  DropQueuedWork();
  DropStreamsAndGraphs();
  DropCommunicators();
  FreeAllMemory();
  ResetState();
}

void SetSeed(uint64_t seed) {
  const std::lock_guard lock(StateMutex());
  State().random = Random(seed);
}

std::string LastErrorText() {
  const std::lock_guard lock(StateMutex());
  return State().error_text;
}

void ClearError() {
  const std::lock_guard lock(StateMutex());
  State().sticky_error = cudaSuccess;
  State().error_text.clear();
  this_thread.last_error = cudaSuccess;
}

void RunOnlyEdgeBlocks(int count) {
  const std::lock_guard lock(StateMutex());
  State().edge_blocks = count;
}

void SupportBiasEpilogue(bool supported) {
  const std::lock_guard lock(StateMutex());
  State().supports_bias_epilogue = supported;
}

void StartCountingTraffic() {
  const std::lock_guard lock(StateMutex());
  State().traffic = {};
  State().counting_traffic = true;
}

Traffic StopCountingTraffic() {
  const std::lock_guard lock(StateMutex());
  State().counting_traffic = false;
  return State().traffic;
}

CallCounts Calls() {
  const std::lock_guard lock(StateMutex());
  return State().calls;
}

void ResetCalls() {
  const std::lock_guard lock(StateMutex());
  State().calls = {};
}

}  // namespace lockstep::harness
