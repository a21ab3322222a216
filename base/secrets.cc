#include "base/secrets.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>

#include "absl/strings/ascii.h"
#include "base/logging.h"
#include "base/text_decoder.h"

namespace lockstep {

std::string RandomHex(int bytes) {
  std::vector<unsigned char> random(bytes);
  if (getentropy(random.data(), random.size()) != 0)
    Crash("the kernel gives no random bytes");
  return fmt::format("{:02x}", fmt::join(random, ""));
}

absl::Status WriteNewFile(const std::string& path, const std::string& contents,
                          int mode) {
  const UniqueFd fd(
      open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!fd.valid()) return SystemError("create", path);
  RETURN_IF_ERROR(WriteAll(fd.get(), contents, path));
  return fsync(fd.get()) == 0 ? absl::OkStatus() : SystemError("sync", path);
}

absl::StatusOr<std::vector<std::string>> ReadTokens(const std::string& path) {
  constexpr size_t kLeastBytes = 16;
  constexpr size_t kMostBytes = 256;
  ASSIGN_OR_RETURN(const std::string text,
                   ReadTextFile(path, 1 << 20, Pipes::kAllowed));
  std::istringstream lines(text);
  std::vector<std::string> tokens;
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    absl::StripAsciiWhitespace(&line);
    if (line.empty() || line.starts_with('#')) continue;
    if (line.size() < kLeastBytes || line.size() > kMostBytes ||
        !std::ranges::all_of(line, absl::ascii_isgraph)) {
      return InvalidArgument(
          "{}:{}: a token must be {} to {} ASCII characters with no spaces. "
          "`lockstep credentials` makes them.",
          path, number, kLeastBytes, kMostBytes);
    }
    tokens.push_back(line);
  }
  if (!tokens.empty()) return tokens;
  return InvalidArgument(
      "{} holds no token. `lockstep credentials` makes them.", path);
}

}  // namespace lockstep
