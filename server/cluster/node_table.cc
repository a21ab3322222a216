#include "server/cluster/node_table.h"

#include <fmt/core.h>

#include <algorithm>

namespace lockstep {
namespace {

int CountHolders(const NodeRecord& node, const std::string& gpu) {
  return static_cast<int>(std::ranges::count_if(
      node.occupants, [&](const auto& held) { return held.second == gpu; }));
}

}  // namespace

NodeRecord* NodeTable::Find(const std::string& name) {
  const auto found = records_.find(name);
  return found == records_.end() ? nullptr : &found->second;
}

int NodeTable::PoolOf(const std::string& gpu_model) {
  for (int i = 0; i < std::ssize(pools_); ++i) {
    if (pools_[i].gpu.model() == gpu_model) return i;
  }
  pools_.emplace_back().gpu.set_model(gpu_model);
  return static_cast<int>(pools_.size()) - 1;
}

void NodeTable::Admit(NodeRecord& node, v1::Node description) {
  Dismiss(node);
  google::protobuf::RepeatedPtrField<v1::Gpu> offered;
  offered.Swap(description.mutable_gpus());
  std::string other_owner;
  for (const v1::Gpu& gpu : offered) {
    const auto [owner, ours] =
        gpu_owners_.try_emplace(gpu.uuid(), description.name());
    if (ours) {
      *description.add_gpus() = gpu;
    } else {
      other_owner = owner->second;
    }
  }
  if (!other_owner.empty()) {
    description.set_gpu_problem(fmt::format(
        "GPUs that the agent {} already offers are left out. Run one agent on "
        "a machine, or give each its own CUDA_VISIBLE_DEVICES.",
        other_owner));
  }
  *node.stored.mutable_node() = std::move(description);
  node.stored.set_present(true);
  Recount(node);

  const v1::Node& admitted = node.stored.node();
  if (DevicePool& cpu = pools_[kCpuPool];
      cpu.revision == 0 || admitted.memory_bytes() > cpu.node_memory_bytes) {
    cpu.node_memory_bytes = admitted.memory_bytes();
    cpu.devices_per_node = admitted.cpu_slots();
    ++cpu.revision;
  }
  for (const v1::Gpu& gpu : admitted.gpus()) {
    DevicePool& pool = pools_[PoolOf(gpu.model())];
    const bool is_new = pool.revision == 0;
    if (is_new || admitted.memory_bytes() < pool.node_memory_bytes) {
      pool.node_memory_bytes = admitted.memory_bytes();
      ++pool.revision;
    }
    if (!is_new && pool.gpu.memory_bytes() <= gpu.memory_bytes()) continue;
    pool.gpu = gpu;
    pool.devices_per_node = admitted.gpus_size();
    ++pool.revision;
  }
}

void NodeTable::Dismiss(NodeRecord& node) {
  if (node.stored.present()) {
    for (const v1::Gpu& gpu : node.stored.node().gpus())
      gpu_owners_.erase(gpu.uuid());
  }
  node.stored.set_present(false);
  node.connected = node.awaited = false;
  node.occupants.clear();
  node.shelves.clear();
}

void NodeTable::Occupy(NodeRecord& node, const WorkerKey& worker,
                       const std::string& gpu) {
  node.occupants[worker] = gpu;
  Recount(node);
}

void NodeTable::Vacate(NodeRecord& node, const WorkerKey& worker) {
  if (node.occupants.erase(worker) > 0) Recount(node);
}

const v1::Gpu* NodeTable::FreeGpu(const NodeRecord& node, int pool,
                                  const std::string& uuid) const {
  for (const v1::Gpu& gpu : node.stored.node().gpus()) {
    if ((uuid.empty() || gpu.uuid() == uuid) &&
        gpu.model() == pools_[pool].gpu.model() &&
        CountHolders(node, gpu.uuid()) == 0)
      return &gpu;
  }
  return nullptr;
}

v1::Node::State NodeTable::StateOf(const NodeRecord& node) {
  if (!node.connected) return v1::Node::ABSENT;
  if (node.stored.leaving()) return v1::Node::LEAVING;
  if (node.stored.drained())
    return node.occupants.empty() ? v1::Node::DRAINED : v1::Node::DRAINING;
  return node.open() ? v1::Node::READY : v1::Node::QUARANTINED;
}

v1::Node NodeTable::Describe(const NodeRecord& node) {
  v1::Node described = node.stored.node();
  described.set_state(StateOf(node));
  described.set_message(node.stored.quarantine());
  described.clear_free_cpu_slots();
  described.clear_free_gpus();
  if (!node.open()) return described;
  for (const NodeRecord::Shelf& shelf : node.shelves) {
    if (shelf.pool == kCpuPool) {
      described.set_free_cpu_slots(shelf.free);
    } else {
      described.set_free_gpus(described.free_gpus() + shelf.free);
    }
  }
  return described;
}

void NodeTable::Recount(NodeRecord& node) {
  const int slots = node.stored.node().cpu_slots();
  node.shelves = {
      {kCpuPool, slots, std::max(0, slots - CountHolders(node, ""))}};
  for (const v1::Gpu& gpu : node.stored.node().gpus()) {
    const int pool = PoolOf(gpu.model());
    auto shelf =
        std::ranges::find(node.shelves, pool, &NodeRecord::Shelf::pool);
    if (shelf == node.shelves.end()) shelf = node.shelves.insert(shelf, {pool});
    ++shelf->total;
    if (CountHolders(node, gpu.uuid()) == 0) ++shelf->free;
  }
}

}  // namespace lockstep
