#include "tests/harness/work_queue.h"

#include <set>
#include <utility>

#include "tests/harness/process_state.h"

namespace lockstep::harness {
namespace {

std::vector<NodePtr>& ReadyNodes() {
  static auto* nodes = new std::vector<NodePtr>;
  return *nodes;
}

void Retire(const NodePtr& node) {
  node->done = true;
  if (node->task) ++State().microseconds;
  node->finish_time = State().microseconds;
  node->task = nullptr;
  node->prerequisites.clear();
  std::erase(ReadyNodes(), node);
  for (NodePtr& dependent : std::exchange(node->dependents, {})) {
    if (--dependent->unfinished_prerequisites == 0) {
      ReadyNodes().push_back(std::move(dependent));
    }
  }
}

void MarkNeeded(Node* target, int64_t pass) {
  std::vector<Node*> stack{target};
  while (!stack.empty()) {
    Node* node = stack.back();
    stack.pop_back();
    if (std::exchange(node->needed_in_pass, pass) == pass) continue;
    for (const NodePtr& earlier : node->prerequisites) {
      stack.push_back(earlier.get());
    }
  }
}

// `salt` ranks the lanes, so one stream runs as far ahead of the rest as it
// can, which a fresh choice at each node would almost never do.
NodePtr ChooseNode(int64_t pass, uint64_t salt, bool unrelated_too) {
  NodePtr best;
  for (const NodePtr& node : ReadyNodes()) {
    if (node->blocked_in_pass == pass) continue;
    if (node->needed_in_pass != pass && !unrelated_too) continue;
    if (!best || Mix(salt + node->lane) > Mix(salt + best->lane)) best = node;
  }
  return best;
}

}  // namespace

NodePtr AddNode(Task task, int64_t lane,
                const std::vector<NodePtr>& prerequisites) {
  auto node = std::make_shared<Node>();
  node->task = std::move(task);
  node->lane = lane;
  for (const NodePtr& earlier : prerequisites) {
    if (!earlier || earlier->done) continue;
    node->prerequisites.push_back(earlier);
    earlier->dependents.push_back(node);
    ++node->unfinished_prerequisites;
  }
  if (node->prerequisites.empty()) ReadyNodes().push_back(node);
  return node;
}

NodePtr AddNodeAfterEverything() {
  std::vector<NodePtr> all = ReadyNodes();
  std::set<const Node*> seen;
  for (size_t i = 0; i < all.size(); ++i) {
    const NodePtr node = all[i];
    for (const NodePtr& dependent : node->dependents) {
      if (seen.insert(dependent.get()).second) all.push_back(dependent);
    }
  }
  return AddNode(nullptr, 0, all);
}

bool RunUntil(const NodePtr& target) {
  static int64_t pass = 0;
  MarkNeeded(target.get(), ++pass);
  Random& random = State().random;
  uint64_t salt = random.Bits();
  const uint64_t nodes_per_ranking = uint64_t{1} << 2 * random.Between(0, 5);
  bool unrelated_too = random.Between(0, 2) == 0;
  while (!target->done) {
    if (random.Bits() % nodes_per_ranking == 0) salt = random.Bits();
    const NodePtr node = ChooseNode(pass, salt, unrelated_too);
    if (!node) {
      // A peer may be waiting for work that the target does not depend on.
      if (std::exchange(unrelated_too, true)) return false;
      continue;
    }
    const Progress progress = node->task ? node->task() : Progress::kDone;
    if (progress == Progress::kDone) Retire(node);
    if (progress == Progress::kUnderWay) salt = random.Bits();
    if (progress == Progress::kBlocked) node->blocked_in_pass = pass;
    if (State().sticky_error != cudaSuccess) DropQueuedWork();
  }
  return true;
}

void DropQueuedWork() {
  while (!ReadyNodes().empty()) Retire(NodePtr(ReadyNodes().back()));
}

}  // namespace lockstep::harness
