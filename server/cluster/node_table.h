#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "lockstep/internal/cluster_state.pb.h"
#include "server/cluster/policy.h"

namespace lockstep {

// Devices that one gang may mix: all CPU slots, or all GPUs of one model.
struct DevicePool {
  bool is_gpu() const { return !gpu.model().empty(); }
  std::string model() const { return is_gpu() ? gpu.model() : "cpu"; }

  // What jobs are planned for: the smallest such GPU, or the roomiest CPU node.
  v1::Gpu gpu;
  int64_t node_memory_bytes = 0;
  int devices_per_node = 0;
  int revision = 0;  // Rises when those change.
};

using WorkerKey = std::tuple<std::string, int, int>;

inline WorkerKey KeyOf(const internal::WorkerId& id) {
  return {id.job_id(), id.attempt(), id.rank()};
}

struct NodeRecord {
  // Its devices of one pool.
  struct Shelf {
    int pool = 0;
    int total = 0;
    int free = 0;
  };

  const std::string& name() const { return stored.node().name(); }
  // Whether it may be given new workers.
  bool open() const {
    return connected && !stored.leaving() && !stored.drained() &&
           stored.quarantine().empty();
  }

  internal::StoredNode stored;
  bool connected = false;
  // It was present before the coordinator started, and has not called since.
  bool awaited = false;
  Seconds heard_at{};
  Seconds struck_at{};
  // When its agent's token was found to be replaced. It is then leaving.
  std::optional<Seconds> revoked_at;
  // Who holds a device, and the GPU's UUID if it is one.
  std::map<WorkerKey, std::string> occupants;
  std::vector<Shelf> shelves;
};

// The nodes, their devices, and who holds each.
class NodeTable {
 public:
  static constexpr int kCpuPool = 0;

  // Records stay where they are until they are erased.
  std::map<std::string, NodeRecord>& records() { return records_; }
  const std::map<std::string, NodeRecord>& records() const { return records_; }
  NodeRecord* Find(const std::string& name);

  const std::vector<DevicePool>& pools() const { return pools_; }
  // Adds the pool if it is new. "" is the CPU's.
  int PoolOf(const std::string& gpu_model);

  // Makes the node present with these devices, none of them held. A GPU that
  // another present node offers is left out.
  void Admit(NodeRecord& node, v1::Node description);
  // Makes it absent.
  void Dismiss(NodeRecord& node);

  // A CPU slot for an empty `gpu`.
  void Occupy(NodeRecord& node, const WorkerKey& worker,
              const std::string& gpu);
  void Vacate(NodeRecord& node, const WorkerKey& worker);
  // One of the pool that nobody holds, or null. With a `uuid`, only that one.
  const v1::Gpu* FreeGpu(const NodeRecord& node, int pool,
                         const std::string& uuid) const;

  static v1::Node::State StateOf(const NodeRecord& node);
  static v1::Node Describe(const NodeRecord& node);

 private:
  void Recount(NodeRecord& node);

  std::map<std::string, NodeRecord> records_;
  std::vector<DevicePool> pools_{1};
  std::map<std::string, std::string> gpu_owners_;  // By UUID.
};

}  // namespace lockstep
