#include "tests/harness/fiber.h"

#include <sys/mman.h>

#include <boost/context/detail/fcontext.hpp>
#include <cstdio>
#include <cstdlib>

#include "tests/harness/sanitizer.h"

namespace lockstep::harness {

namespace fcontext = boost::context::detail;

namespace {

#ifdef __x86_64__
// jump_fcontext is entered by a call but leaves by a jump, after which the
// processor mispredicts every return. Entering by a jump keeps the two paired.
[[gnu::naked]] fcontext::transfer_t JumpToContext(void* /*to*/,
                                                  void* /*data*/) {
  asm("lea 1f(%rip), %rax; push %rax; jmp jump_fcontext@PLT; 1: ret");
}
#else
fcontext::transfer_t JumpToContext(void* to, void* data) {
  return fcontext::jump_fcontext(to, data);
}
#endif

}  // namespace

Fiber::Fiber(void (*entry)()) : entry_(entry) {
  constexpr size_t kGuardBytes = 64 << 10;
  constexpr size_t kStackBytes = 512 << 10;
  auto* pages = static_cast<std::byte*>(
      mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0));
  if (pages == MAP_FAILED || mprotect(pages, kGuardBytes, PROT_NONE) != 0) {
    std::perror("harness: cannot map a stack");
    std::abort();
  }
  // Staggered, or the tops of all stacks would compete for a few cache sets.
  static size_t count = 0;
  stack_ = pages + kGuardBytes;
  stack_bytes_ = kStackBytes - ++count % 64 * 576;
  Restart();
}

void Fiber::Restart() {
  SetTouchable(stack_, stack_bytes_, true);
  fake_stack_ = nullptr;
  context_ = fcontext::make_fcontext(
      static_cast<std::byte*>(const_cast<void*>(stack_)) + stack_bytes_,
      stack_bytes_, [](fcontext::transfer_t from) {
        Fiber* self = static_cast<Fiber*>(from.data)->switching_to_;
        self->ResumedBy(from.fctx, from.data);
        self->entry_();
      });
}

void Fiber::SwitchTo(Fiber& next) {
  switching_to_ = &next;
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(&fake_stack_, next.stack_, next.stack_bytes_);
#endif
  const fcontext::transfer_t from = JumpToContext(next.context_, this);
  ResumedBy(from.fctx, from.data);
}

void Fiber::ResumedBy(void* previous_context, void* previous) {
  auto* from = static_cast<Fiber*>(previous);
  from->context_ = previous_context;
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(fake_stack_, &from->stack_,
                                  &from->stack_bytes_);
#endif
}

}  // namespace lockstep::harness
