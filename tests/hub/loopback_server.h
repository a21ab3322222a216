// Just enough of an HTTP server to stand in for the Hub.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "base/file.h"

namespace lockstep {

// Answers one request at a time on a free port of 127.0.0.1, on its own thread.
class LoopbackServer {
 public:
  struct Request {
    std::string method;
    std::string path;
    std::map<std::string, std::string> headers;
  };
  struct Reply {
    int code = 200;
    std::map<std::string, std::string> headers;
    std::string body;
    size_t drop_after_bytes = std::string::npos;  // Of the body.
  };
  using Handler = std::function<Reply(const Request&)>;

  explicit LoopbackServer(Handler handler);
  ~LoopbackServer() { Stop(); }

  // Later connections are refused.
  void Stop();

  const std::string& url() const { return url_; }
  // The requests since the last call.
  std::vector<Request> TakeRequests();

 private:
  void Answer(int connection);

  Handler handler_;
  UniqueFd listener_;
  std::string url_;
  std::mutex mutex_;
  std::vector<Request> requests_;
  std::thread thread_;
};

}  // namespace lockstep
