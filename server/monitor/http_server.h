// A small HTTP server for GET and HEAD, on libmicrohttpd.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "base/network.h"
#include "server/monitor/connection_limiter.h"

struct MHD_Daemon;

namespace lockstep {

struct HttpRequest {
  std::string path;
  std::map<std::string, std::string> query;
  std::string host;  // The Host header.
  // The bearer token, or the password of basic authentication.
  std::string token;
  int socket = -1;  // The connection that it came on.
};

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "text/plain; charset=utf-8";
};

// It serves until it is destroyed. An idle or slow client holds no thread, and
// gives way to a new one when there are too many.
class HttpServer {
 public:
  // Called from several threads at once.
  using Handler = std::function<HttpResponse(const HttpRequest&)>;

  struct Options {
    HostPort listen;  // Port 0 takes any free port.
    // With these it speaks TLS.
    std::string certificate_pem;
    std::string key_pem;
  };

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Options options,
                                                           Handler handler);
  HttpServer(const HttpServer&) = delete;
  ~HttpServer();

  // "https://HOST:PORT", with the port that it has.
  std::string url() const;

 private:
  HttpServer(Options options, Handler handler);

  struct Callbacks;

  Options options_;
  Handler handler_;
  ConnectionLimiter limiter_;
  MHD_Daemon* daemon_ = nullptr;
};

}  // namespace lockstep
