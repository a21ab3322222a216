#include "server/monitor/http_server.h"

#include <microhttpd.h>

#include <array>
#include <cstring>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"

namespace lockstep {
namespace {

constexpr unsigned kHttpThreads = 4;
constexpr unsigned kMaxHttpConnections = 512;
// For those that have been hung up on, and are not yet closed.
constexpr unsigned kSpareHttpConnections = 64;
constexpr unsigned kIdleHttpSeconds = 30;

// The page may load only itself, and no other site may frame or embed a reply.
constexpr std::array<std::pair<const char*, const char*>, 5> kFixedHeaders = {{
    {"Content-Security-Policy",
     "default-src 'none'; script-src 'self'; style-src 'self'; connect-src "
     "'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
     "frame-ancestors 'none'"},
    {"Cross-Origin-Resource-Policy", "same-origin"},
    {"X-Content-Type-Options", "nosniff"},
    {"Referrer-Policy", "no-referrer"},
    {"Cache-Control", "no-store"},
}};

std::string HeaderOf(MHD_Connection* connection, const char* name) {
  const char* value =
      MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
  return value != nullptr ? value : "";
}

std::string TokenIn(const std::string& authorization) {
  std::string rest = authorization.substr(authorization.find(' ') + 1);
  if (absl::StartsWithIgnoreCase(authorization, "bearer ")) return rest;
  std::string pair;
  if (!absl::StartsWithIgnoreCase(authorization, "basic ") ||
      !absl::Base64Unescape(rest, &pair))
    return "";
  return pair.substr(pair.find(':') + 1);
}

int SocketOf(MHD_Connection* connection) {
  return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)
      ->connect_fd;
}

HttpRequest RequestOn(MHD_Connection* connection, const char* path) {
  HttpRequest request{.path = path,
                      .host = HeaderOf(connection, "Host"),
                      .token = TokenIn(HeaderOf(connection, "Authorization")),
                      .socket = SocketOf(connection)};
  MHD_get_connection_values(
      connection, MHD_GET_ARGUMENT_KIND,
      [](void* to, MHD_ValueKind /*kind*/, const char* key, const char* value) {
        static_cast<HttpRequest*>(to)->query[key] =
            value != nullptr ? value : "";
        return MHD_YES;
      },
      &request);
  return request;
}

MHD_Result Respond(MHD_Connection* connection, HttpResponse response) {
  MHD_Response* reply = MHD_create_response_from_buffer(
      response.body.size(), response.body.data(), MHD_RESPMEM_MUST_COPY);
  if (reply == nullptr) return MHD_NO;
  MHD_add_response_header(reply, "Content-Type", response.content_type.c_str());
  for (const auto& [name, value] : kFixedHeaders)
    MHD_add_response_header(reply, name, value);
  if (response.status == MHD_HTTP_UNAUTHORIZED) {
    MHD_add_response_header(
        reply, "WWW-Authenticate",
        "Basic realm=\"Lockstep: any name, and a token as the password\"");
  }
  if (response.status == MHD_HTTP_METHOD_NOT_ALLOWED)
    MHD_add_response_header(reply, "Allow", "GET, HEAD");
  const MHD_Result result =
      MHD_queue_response(connection, response.status, reply);
  MHD_destroy_response(reply);
  return result;
}

}  // namespace

struct HttpServer::Callbacks {
  static void OnConnection(void* server, MHD_Connection* connection,
                           void** /*state*/,
                           MHD_ConnectionNotificationCode event) {
    ConnectionLimiter& limiter = static_cast<HttpServer*>(server)->limiter_;
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
      limiter.Touch(SocketOf(connection));
    } else {
      limiter.Forget(SocketOf(connection));
    }
  }

  static MHD_Result OnRequest(void* server, MHD_Connection* connection,
                              const char* path, const char* method,
                              const char* /*version*/, const char* /*body*/,
                              size_t* body_bytes, void** seen) {
    if (std::strcmp(method, "GET") != 0 && std::strcmp(method, "HEAD") != 0) {
      return Respond(connection, {MHD_HTTP_METHOD_NOT_ALLOWED,
                                  "This server only reads.\n"});
    }
    // A reply to the first call, which has only the headers, would cost the
    // client its connection.
    if (std::exchange(*seen, connection) == nullptr) return MHD_YES;
    if (*body_bytes > 0) return MHD_NO;
    HttpServer& self = *static_cast<HttpServer*>(server);
    self.limiter_.Touch(SocketOf(connection));
    return Respond(connection, self.handler_(RequestOn(connection, path)));
  }
};

HttpServer::HttpServer(Options options, Handler handler)
    : options_(std::move(options)),
      handler_(std::move(handler)),
      limiter_(kMaxHttpConnections) {}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(Options options,
                                                              Handler handler) {
  ASSIGN_OR_RETURN(UniqueFd socket, options.listen.Listen());
  std::unique_ptr<HttpServer> server(
      new HttpServer(std::move(options), std::move(handler)));
  std::vector<MHD_OptionItem> settings = {
      {MHD_OPTION_LISTEN_SOCKET, socket.Release()},
      {MHD_OPTION_THREAD_POOL_SIZE, kHttpThreads},
      {MHD_OPTION_CONNECTION_LIMIT,
       kMaxHttpConnections + kSpareHttpConnections},
      {MHD_OPTION_NOTIFY_CONNECTION,
       reinterpret_cast<intptr_t>(&Callbacks::OnConnection), server.get()},
      {MHD_OPTION_CONNECTION_TIMEOUT, kIdleHttpSeconds}};
  unsigned flags = MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC;
  std::string versions = "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1";
  if (Options& tls = server->options_; !tls.key_pem.empty()) {
    flags |= MHD_USE_TLS;
    settings.insert(settings.end(),
                    {{MHD_OPTION_HTTPS_MEM_CERT, 0, tls.certificate_pem.data()},
                     {MHD_OPTION_HTTPS_MEM_KEY, 0, tls.key_pem.data()},
                     {MHD_OPTION_HTTPS_PRIORITIES, 0, versions.data()}});
  }
  settings.push_back({MHD_OPTION_END});
  server->daemon_ = MHD_start_daemon(
      flags, 0, nullptr, nullptr, &Callbacks::OnRequest, server.get(),
      MHD_OPTION_ARRAY, settings.data(), MHD_OPTION_END);
  if (server->daemon_ != nullptr) return server;
  return FailedPrecondition(
      "Cannot serve {}. Under TLS, check that server.pem and server.key belong "
      "together.",
      server->url());
}

HttpServer::~HttpServer() {
  if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
}

std::string HttpServer::url() const {
  return (options_.key_pem.empty() ? "http://" : "https://") +
         options_.listen.ToString();
}

}  // namespace lockstep
