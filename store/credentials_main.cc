// lockstep-aws-credentials: prints the key id, secret and session token that
// AWS's default chain finds, a line each. The chain is the AWS SDK's, which
// Apache Arrow ships. In a process of its own, it costs the daemons no memory.

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "arrow/filesystem/s3fs.h"
#include "arrow/status.h"

int main() {
  // The caller waits for this process, which may wait for a network.
  constexpr unsigned kMostSeconds = 60;
  alarm(kMostSeconds);
  // The wheel's OpenSSL was built for another distribution's paths.
  constexpr const char* kDebianCertificates =
      "/etc/ssl/certs/ca-certificates.crt";
  if (access(kDebianCertificates, R_OK) == 0)
    setenv("SSL_CERT_FILE", kDebianCertificates, /*replace=*/0);
  if (!arrow::fs::InitializeS3({.log_level = arrow::fs::S3LogLevel::Off}).ok())
    return 1;
  const auto options = arrow::fs::S3Options::Defaults();
  // The chain is slow to find nothing, so it is not asked three times.
  const std::string key_id = options.GetAccessKey();
  if (key_id.empty()) _exit(1);
  std::printf("%s\n%s\n%s\n", key_id.c_str(), options.GetSecretKey().c_str(),
              options.GetSessionToken().c_str());
  std::fflush(stdout);
  _exit(0);
}
