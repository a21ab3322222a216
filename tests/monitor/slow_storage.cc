// Preloaded into a worker, it makes reads of a file wait as they would on a
// slow network disk. LOCKSTEP_SLOW_FILE is the end of its path.
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

constexpr int kReadMicroseconds = 100'000;

bool IsSlowFile(int fd) {
  const char* ending = std::getenv("LOCKSTEP_SLOW_FILE");
  std::array<char, 64> link{};
  std::array<char, 4096> path{};
  std::snprintf(link.data(), link.size(), "/proc/self/fd/%d", fd);
  return ending != nullptr &&
         readlink(link.data(), path.data(), path.size() - 1) > 0 &&
         std::string_view(path.data()).ends_with(ending);
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t pread(int fd, void* out, size_t bytes, off_t offset) {
  if (IsSlowFile(fd)) usleep(kReadMicroseconds);
  return syscall(SYS_pread64, fd, out, bytes, offset);
}
