// Tells AddressSanitizer, if it is on, which bytes may be touched.
#pragma once

#include <cstddef>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace lockstep::harness {

inline void SetTouchable([[maybe_unused]] const void* address,
                         [[maybe_unused]] size_t bytes,
                         [[maybe_unused]] bool touchable) {
#ifdef __SANITIZE_ADDRESS__
  (touchable ? __asan_unpoison_memory_region : __asan_poison_memory_region)(
      address, bytes);
#endif
}

}  // namespace lockstep::harness
