#include "tests/hub/loopback_server.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <sstream>

#include "base/logging.h"

namespace lockstep {

LoopbackServer::LoopbackServer(Handler handler)
    : handler_(std::move(handler)),
      listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address = {.sin_family = AF_INET,
                         .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  if (bind(listener_.get(), generic, size) != 0 ||
      listen(listener_.get(), SOMAXCONN) != 0 ||
      getsockname(listener_.get(), generic, &size) != 0) {
    Crash(MessageOf(SystemError("listen on", "127.0.0.1")));
  }
  url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
  thread_ = std::thread([this] {
    while (true) {
      const UniqueFd connection(accept(listener_.get(), nullptr, nullptr));
      if (!connection.valid()) return;
      Answer(connection.get());
    }
  });
}

void LoopbackServer::Stop() {
  shutdown(listener_.get(), SHUT_RDWR);
  if (thread_.joinable()) thread_.join();
}

std::vector<LoopbackServer::Request> LoopbackServer::TakeRequests() {
  const std::lock_guard lock(mutex_);
  return std::exchange(requests_, {});
}

void LoopbackServer::Answer(int connection) {
  std::string head;
  for (char c = 0; !head.ends_with("\r\n\r\n"); head += c) {
    if (recv(connection, &c, 1, 0) != 1) return;
  }
  std::istringstream lines(head);
  Request request;
  std::string name;
  std::string value;
  std::getline(lines >> request.method >> request.path, value);
  while (std::getline(lines >> std::ws, name, ':') &&
         std::getline(lines >> std::ws, value, '\r')) {
    request.headers[name] = value;
  }

  std::unique_lock lock(mutex_);
  requests_.push_back(request);
  const Reply reply = handler_(request);
  lock.unlock();
  std::string text = fmt::format(
      "HTTP/1.1 {} -\r\nConnection: close\r\nContent-Length: {}\r\n",
      reply.code, reply.body.size());
  for (const auto& [key, content] : reply.headers) {
    text += fmt::format("{}: {}\r\n", key, content);
  }
  text += "\r\n";
  if (request.method != "HEAD")
    text.append(reply.body, 0, reply.drop_after_bytes);
  send(connection, text.data(), text.size(), MSG_NOSIGNAL);
}

}  // namespace lockstep
