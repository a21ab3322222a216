#include "base/logging.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <cstdlib>

namespace lockstep {
namespace {

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  if (level == LogLevel::kInfo) return spdlog::level::info;
  return level == LogLevel::kWarning ? spdlog::level::warn : spdlog::level::err;
}

}  // namespace

void SetUpLogging(const std::string& source, LogLevel least) {
  auto logger = std::make_shared<spdlog::logger>(
      source, std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern("%Y-%m-%d %H:%M:%S.%e %l [%n] %v");
  logger->set_level(ToSpdlog(least));
  spdlog::set_default_logger(std::move(logger));
}

void WriteLog(LogLevel level, std::string_view message) {
  spdlog::default_logger_raw()->log(ToSpdlog(level), message);
}

void Crash(std::string_view message) {
  fmt::print(stderr, "Internal error: {}\n", message);
  std::abort();
}

}  // namespace lockstep
