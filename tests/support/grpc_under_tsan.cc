// The system's gRPC and Abseil are not built with ThreadSanitizer, which so
// cannot see them hand a call from one thread to another, and would report each
// hand-over as a race. These wrappers show it that order. Suppressing gRPC's
// frames instead would hide every race in an RPC's handler.
#include <dlfcn.h>
#include <grpc/grpc.h>
#include <sanitizer/tsan_interface.h>

#include "absl/synchronization/mutex.h"

namespace {

// Stands for all that gRPC orders. The coordinator and the agent use no Abseil
// locks.
char grpc_core_state;

// The library's own function of that name.
template <typename Function>
Function* Wrapped(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

// The library's own version of the function that calls this.
template <typename Function>
[[gnu::noinline]] Function* WrappedByCaller() {
  Dl_info caller{};
  dladdr(__builtin_return_address(0), &caller);
  return Wrapped<Function>(caller.dli_sname);
}

// A call that may pass work to another thread, or take work from one.
class Handover {
 public:
  Handover() { __tsan_release(&grpc_core_state); }
  Handover(const Handover&) = delete;
  ~Handover() { __tsan_acquire(&grpc_core_state); }
};

}  // namespace

void absl::Mutex::Lock() {
  static auto* const kReal = WrappedByCaller<void(Mutex*)>();
  kReal(this);
  __tsan_acquire(&grpc_core_state);
}

void absl::Mutex::Unlock() {
  static auto* const kReal = WrappedByCaller<void(Mutex*)>();
  __tsan_release(&grpc_core_state);
  kReal(this);
}

bool absl::Mutex::TryLock() {
  static auto* const kReal = WrappedByCaller<bool(Mutex*)>();
  const bool locked = kReal(this);
  if (locked) __tsan_acquire(&grpc_core_state);
  return locked;
}

void absl::CondVar::Wait(Mutex* mu) {
  static auto* const kReal = WrappedByCaller<void(CondVar*, Mutex*)>();
  const Handover handover;
  kReal(this, mu);
}

extern "C" {

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
const char* __tsan_default_options() {
  return "ignore_noninstrumented_modules=1";
}

// A stream ends when a count in the library reaches zero, which cannot be
// wrapped.
const char* __tsan_default_suppressions() { return "race:CallOnDone\n"; }
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops,
                                      size_t nops, void* tag, void* reserved) {
  static auto* const kReal = Wrapped<decltype(grpc_call_start_batch)>(__func__);
  const Handover handover;
  return kReal(call, ops, nops, tag, reserved);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq,
                                      gpr_timespec deadline, void* reserved) {
  static auto* const kReal =
      Wrapped<decltype(grpc_completion_queue_next)>(__func__);
  const Handover handover;
  return kReal(cq, deadline, reserved);
}

grpc_event grpc_completion_queue_pluck(grpc_completion_queue* cq, void* tag,
                                       gpr_timespec deadline, void* reserved) {
  static auto* const kReal =
      Wrapped<decltype(grpc_completion_queue_pluck)>(__func__);
  const Handover handover;
  return kReal(cq, tag, deadline, reserved);
}
}
