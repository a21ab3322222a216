// A stack that can be left and resumed, in a way that AddressSanitizer follows.
#pragma once

#include <cstddef>

namespace lockstep::harness {

class Fiber {
 public:
  // Stands for whichever thread first switches away from it.
  Fiber() = default;

  // Calls `entry`, which must not return, when first switched to. Its stack is
  // kept for the life of the process.
  explicit Fiber(void (*entry)());

  // Abandons what it was doing: the next switch calls `entry` afresh.
  void Restart();

  // Leaves this fiber, which must be the running one, until it is switched to.
  void SwitchTo(Fiber& next);

 private:
  void ResumedBy(void* previous_context, void* previous);

  void (*entry_)() = nullptr;
  void* context_ = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  void* fake_stack_ = nullptr;
  Fiber* switching_to_ = nullptr;
};

}  // namespace lockstep::harness
