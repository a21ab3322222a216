#pragma once

#include "lockstep/internal/worker_task.pb.h"

namespace lockstep {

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
