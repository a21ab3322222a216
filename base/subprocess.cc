#include "base/subprocess.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/signals.h"

namespace lockstep {
namespace {

std::vector<std::string> EnvironmentWith(
    const std::map<std::string, std::string>& overrides) {
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string variable = *entry;
    if (!overrides.contains(variable.substr(0, variable.find('='))))
      variables.push_back(variable);
  }
  for (const auto& [name, value] : overrides)
    variables.push_back(fmt::format("{}={}", name, value));
  return variables;
}

std::vector<char*> NullTerminated(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

}  // namespace

std::string ExitStatus::Describe() const {
  if (signal == 0) return fmt::format("exited with status {}", code);
  const char* name = sigdescr_np(signal);
  return fmt::format("was killed by signal {} ({})", signal,
                     name != nullptr ? name : "unknown");
}

absl::StatusOr<std::unique_ptr<Subprocess>> Subprocess::Start(Options options) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  // From above all the child's numbers, or one could land on another's source.
  std::vector<UniqueFd> sources;
  for (const auto& [theirs, ours] : options.descriptors) {
    const UniqueFd& source = sources.emplace_back(
        fcntl(ours, F_DUPFD_CLOEXEC, options.descriptors.rbegin()->first + 1));
    posix_spawn_file_actions_adddup2(
        &actions, source.valid() ? source.get() : ours, theirs);
  }
  sigset_t blocked = StopSignals();
  if (!options.supervised) sigemptyset(&blocked);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(
      &attributes, POSIX_SPAWN_SETSIGMASK |
                       (options.supervised ? POSIX_SPAWN_SETPGROUP : 0));

  std::vector<std::string> variables = EnvironmentWith(options.environment);
  const std::vector<char*> argv = NullTerminated(options.arguments);
  const std::vector<char*> envp = NullTerminated(variables);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, argv[0], &actions, &attributes,
                                argv.data(), envp.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    errno = error;
    return SystemError("start", options.arguments[0]);
  }
  return std::unique_ptr<Subprocess>(new Subprocess(pid));
}

Subprocess::~Subprocess() {
  Signal(SIGKILL);
  Wait();
}

void Subprocess::Signal(int number) {
  const std::lock_guard lock(mutex_);
  if (!exit_) kill(pid_, number);
}

ExitStatus Subprocess::Wait() {
  if (const std::lock_guard lock(mutex_); exit_) return *exit_;
  // WNOWAIT keeps the id ours until the lock shuts Signal out.
  siginfo_t info{};
  while (waitid(P_PID, pid_, &info, WEXITED | WNOWAIT) != 0 && errno == EINTR) {
  }
  const std::lock_guard lock(mutex_);
  waitpid(pid_, nullptr, 0);
  exit_ = info.si_code == CLD_EXITED ? ExitStatus{.code = info.si_status}
                                     : ExitStatus{.signal = info.si_status};
  return *exit_;
}

absl::StatusOr<SocketPair> SocketPair::Create() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError("create", "a socket pair");
  }
  return SocketPair{UniqueFd(ends[0]), UniqueFd(ends[1])};
}

}  // namespace lockstep
