#pragma once

#include <list>
#include <mutex>

namespace lockstep {

// Keeps room for a new connection by hanging up on the one that has been quiet
// for longest, so that idle clients cannot shut out a liveness probe.
// Threading: any thread may call it.
class ConnectionLimiter {
 public:
  explicit ConnectionLimiter(size_t limit) : limit_(limit) {}

  // For a socket that is new, or has just made a request.
  void Touch(int socket);
  // Call it before the socket is closed.
  void Forget(int socket);

 private:
  const size_t limit_;
  std::mutex mutex_;
  std::list<int> sockets_;  // The quietest first.
};

}  // namespace lockstep
