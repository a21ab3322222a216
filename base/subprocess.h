#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/status.h"

namespace lockstep {

struct ExitStatus {
  int code = 0;
  int signal = 0;  // Nonzero if a signal ended the process.

  // "exited with status 3" or "was killed by signal 9 (Killed)".
  std::string Describe() const;
};

// A child process, started without a shell.
// Ownership: the destructor kills and reaps a child that still runs.
// Threading: one thread may Wait while others Signal.
class Subprocess {
 public:
  struct Options {
    std::vector<std::string> arguments;  // The first is the executable's path.
    std::map<int, int> descriptors;      // The child's number -> ours.
    // Set in the child, over the variables that it inherits.
    std::map<std::string, std::string> environment;
    // Out of reach of the terminal's Ctrl-C, and with the stop signals blocked
    // from its first instruction, so that an early one waits for it.
    bool supervised = false;
  };

  static absl::StatusOr<std::unique_ptr<Subprocess>> Start(Options options);
  ~Subprocess();

  pid_t pid() const { return pid_; }
  // Does nothing once the child is reaped, when its id may be another's.
  void Signal(int number);
  ExitStatus Wait();

 private:
  explicit Subprocess(pid_t pid) : pid_(pid) {}

  const pid_t pid_;
  std::mutex mutex_;
  std::optional<ExitStatus> exit_;
};

// The two ends of a connected, two-way local socket.
struct SocketPair {
  static absl::StatusOr<SocketPair> Create();

  UniqueFd ours;
  UniqueFd theirs;
};

}  // namespace lockstep
