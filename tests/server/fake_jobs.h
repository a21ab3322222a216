// Jobs and nodes for a coordinator that has no real workers.
#pragma once

#include <fmt/core.h>

#include <string>

#include "config/resolve.h"
#include "lockstep/internal/agent_messages.pb.h"

namespace lockstep {

// `data` must exist if the job goes through the API.
inline v1::JobSpec TinySpec(int workers, const std::string& data = "/data") {
  v1::JobSpec spec;
  spec.mutable_model()->set_preset("tiny");
  spec.mutable_data()->add_train()->set_path(data);
  spec.mutable_training()->set_steps(1'000'000);
  spec.mutable_resources()->set_workers(workers);
  spec.set_output_dir(data + "-output");
  return spec;
}

inline v1::ResolvedJob ResolveUnread(const v1::JobSpec& spec) {
  return ResolveJob(spec, ResolveFor::kPlanning).value().job;
}

struct FakeNode {
  std::string name;
  int cpu_slots = 1;
  int gpus = 0;
  std::string gpu_model = "H100";
  std::string incarnation = "first";

  internal::AgentMessage Hello() const {
    internal::AgentMessage message;
    internal::AgentMessage::Hello& hello = *message.mutable_hello();
    hello.set_version(LOCKSTEP_VERSION);
    hello.set_protocol(internal::PROTOCOL_CURRENT);
    hello.set_incarnation(incarnation);
    v1::Node& node = *hello.mutable_node();
    node.set_name(name);
    node.set_cpu_slots(cpu_slots);
    node.set_memory_bytes(int64_t{64} << 30);
    for (int i = 0; i < gpus; ++i) {
      v1::Gpu& gpu = *node.add_gpus();
      gpu.set_uuid(fmt::format("GPU-{}-{}", name, i));
      gpu.set_model(gpu_model);
      gpu.set_memory_bytes(int64_t{80} << 30);
    }
    return message;
  }
};

}  // namespace lockstep
