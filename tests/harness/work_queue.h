// The device's unfinished work, as a graph that runs in any order its edges
// allow, and only when the host asks about it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace lockstep::harness {

enum class Progress {
  kDone,
  kUnderWay,  // Call again; other work may run in between.
  kBlocked,   // Waits for something outside this queue.
};

using Task = std::function<Progress()>;

struct Node;
using NodePtr = std::shared_ptr<Node>;

struct Node {
  Task task;         // Empty if the node only orders others.
  int64_t lane = 0;  // The stream that it was queued on or captured from.
  bool done = false;
  bool polled = false;
  // On the harness's own clock, so that timers do not depend on the host.
  int64_t finish_time = 0;
  std::vector<NodePtr> prerequisites;
  std::vector<NodePtr> dependents;
  int unfinished_prerequisites = 0;
  int64_t needed_in_pass = 0;
  int64_t blocked_in_pass = 0;
};

// Null prerequisites count as finished.
NodePtr AddNode(Task task, int64_t lane,
                const std::vector<NodePtr>& prerequisites);

// A node that follows all the work queued so far.
NodePtr AddNodeAfterEverything();

// Runs what `target` depends on, and now and then unrelated work. Returns false
// if it is still blocked. A fault drops all work, which then counts as done.
bool RunUntil(const NodePtr& target);

void DropQueuedWork();

}  // namespace lockstep::harness
