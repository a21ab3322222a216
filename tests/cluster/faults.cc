// Preloaded into the real programs, so that they need no hooks of their own. It
// obeys two files in the folder that LOCKSTEP_FAULTS names; see faults.py.
#include <dlfcn.h>
#include <fcntl.h>
#include <gloo/allreduce.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <string>
#include <vector>

namespace {

template <typename Function>
Function* Real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

std::string InFolder(const char* name) {
  const char* folder = std::getenv("LOCKSTEP_FAULTS");
  return std::string(folder != nullptr ? folder : "") + "/" + name;
}

std::string Slurp(const std::string& path) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return "";
  std::string text(4096, '\0');
  text.resize(std::max<ssize_t>(0, read(fd, text.data(), text.size())));
  close(fd);
  return text;
}

void AppendTo(const char* name, const std::string& line) {
  const int fd = open(InFolder(name).c_str(),
                      O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  syscall(SYS_write, fd, line.data(), line.size());
  close(fd);
}

std::string PathOf(int fd) {
  std::string path(4096, '\0');
  const std::string link = "/proc/self/fd/" + std::to_string(fd);
  path.resize(
      std::max<ssize_t>(0, readlink(link.c_str(), path.data(), path.size())));
  return path;
}

// The rule's action if it fires for this call, or "".
std::string Consult(const std::string& call, const std::string& subject) {
  enum { kWho, kCall, kSubject, kSkip, kAction, kTimes, kFields };
  static std::atomic<int> matches = 0;
  const std::string text = Slurp(InFolder("rule"));
  std::vector<std::string> rule;
  for (size_t at = 0, end = 0; (end = text.find('\n', at)) != std::string::npos;
       at = end + 1)
    rule.push_back(text.substr(at, end - at));
  if (rule.size() != kFields || rule[kCall].find(call) == std::string::npos ||
      subject.find(rule[kSubject]) == std::string::npos ||
      Slurp("/proc/self/cmdline").find(rule[kWho]) == std::string::npos ||
      matches++ < std::stoi(rule[kSkip]))
    return "";
  if (rule[kTimes] == "once" &&
      syscall(SYS_unlinkat, AT_FDCWD, InFolder("rule").c_str(), 0) != 0)
    return "";
  AppendTo("fired", call + " " + subject.substr(0, subject.find('\n')) + "\n");
  return rule[kAction];
}

void Delay(const std::string& action) {
  if (action.starts_with("delay ")) usleep(std::stoi(action.substr(6)));
}

template <typename Call>
auto Intercept(const std::string& call, const std::string& subject,
               const Call& real) {
  const std::string action = Consult(call, subject);
  Delay(action);
  if (action == "kill") raise(SIGKILL);
  if (action == "abort") std::abort();
  if (action == "exit") _exit(3);
  while (action == "hold" && access(InFolder("fired").c_str(), F_OK) == 0)
    usleep(5000);
  for (int i = 0; action == "flood" && i < 30'000; ++i) {
    const std::string line = std::to_string(i) + std::string(1000, '.') + "\n";
    syscall(SYS_write, STDERR_FILENO, line.data(), line.size());
  }
  const auto result = action == "eio" ? (errno = EIO, -1) : real();
  if (action == "kill-after") raise(SIGKILL);
  return result;
}

const volatile int64_t* clock_offset = nullptr;

__attribute__((constructor)) void Start() {
  if (const int fd = open(InFolder("clock").c_str(), O_RDONLY); fd >= 0) {
    clock_offset = static_cast<const int64_t*>(
        mmap(nullptr, sizeof(int64_t), PROT_READ, MAP_SHARED, fd, 0));
    close(fd);
  }
  Intercept("start", "", [] { return 0; });
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ssize_t write(int fd, const void* bytes, size_t count) {
  const std::string start(static_cast<const char*>(bytes),
                          std::min<size_t>(count, 40));
  return Intercept("write", PathOf(fd) + " " + start,
                   [&] { return syscall(SYS_write, fd, bytes, count); });
}

ssize_t pwrite64(int fd, const void* bytes, size_t count, off64_t offset) {
  return Intercept("write", PathOf(fd), [&] {
    return syscall(SYS_pwrite64, fd, bytes, count, offset);
  });
}

int fsync(int fd) {
  return Intercept("sync", PathOf(fd) + "$",
                   [&] { return Real<int(int)>("fsync")(fd); });
}

int fdatasync(int fd) { return fsync(fd); }

int renameat(int from_folder, const char* from, int to_folder,
             const char* to) noexcept {
  return Intercept("rename", PathOf(to_folder) + "/" + to, [&] {
    return Real<int(int, const char*, int, const char*)>("renameat")(
        from_folder, from, to_folder, to);
  });
}

int unlinkat(int folder, const char* name, int flags) noexcept {
  return Intercept("remove", PathOf(folder) + "/" + name, [&] {
    return Real<int(int, const char*, int)>("unlinkat")(folder, name, flags);
  });
}

int clock_gettime(clockid_t clock, timespec* time) noexcept {
  static const auto kReal = Real<int(clockid_t, timespec*)>("clock_gettime");
  const int result = kReal(clock, time);
  if (clock == CLOCK_REALTIME && clock_offset != nullptr)
    time->tv_sec += *clock_offset;
  return result;
}

int gettimeofday(timeval* time, void* /*zone*/) noexcept {
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  *time = {now.tv_sec, now.tv_nsec / 1000};
  return 0;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

// FP32 sums are gradients. The FP64 one comes once a step, after them.
void gloo::allreduce(const AllreduceOptions& opts) {
  const bool gradients = opts.impl_.elementSize == sizeof(float);
  const std::string action = gradients ? Consult("gradients", "") : "";
  auto* values = static_cast<float*>(opts.impl_.out[0]->ptr);
  Delay(action);
  if (action == "nan") values[0] = NAN;
  if (action == "inf") values[0] = INFINITY;
  Intercept(gradients ? "no rule" : "totals", "", [&] {
    Real<void(const AllreduceOptions&)>(
        "_ZN4gloo9allreduceERKNS_16AllreduceOptionsE")(opts);
    return 0;
  });
  if (action == "drift") values[0] += 1e-3F;
}
