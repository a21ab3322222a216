#pragma once

#include <string>
#include <string_view>

#include "lockstep/internal/worker_task.pb.h"

namespace lockstep {

// For the check of a machine with one GPU, its agent can offer that GPU a
// second time, with this after its UUID.
inline constexpr std::string_view kSecondShareSuffix = "/2";

inline std::string PhysicalUuid(const v1::Gpu& gpu) {
  return gpu.uuid().substr(0, gpu.uuid().find(kSecondShareSuffix));
}

inline const internal::GpuAssignment& GpusOf(const internal::WorkerTask& task) {
  if (task.has_train()) return task.train().gpus();
  if (task.has_self_test()) return task.self_test().gpus();
  return (task.has_eval() ? task.eval().options() : task.sample().options())
      .gpus();
}

inline int ThreadsOf(const internal::WorkerTask& task) {
  if (task.has_train()) return task.train().threads();
  if (task.has_self_test()) return task.self_test().threads();
  return (task.has_eval() ? task.eval().options() : task.sample().options())
      .threads();
}

}  // namespace lockstep
