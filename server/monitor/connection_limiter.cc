#include "server/monitor/connection_limiter.h"

#include <sys/socket.h>

namespace lockstep {

void ConnectionLimiter::Touch(int socket) {
  const std::lock_guard lock(mutex_);
  sockets_.remove(socket);
  sockets_.push_back(socket);
  if (sockets_.size() <= limit_) return;
  // Its owner then sees the end of the stream, and closes it.
  shutdown(sockets_.front(), SHUT_RDWR);
  sockets_.pop_front();
}

void ConnectionLimiter::Forget(int socket) {
  const std::lock_guard lock(mutex_);
  sockets_.remove(socket);
}

}  // namespace lockstep
