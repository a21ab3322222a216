#include "base/logging.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <cstdlib>

#include "base/json.h"
#include "base/structured_logging.h"
#include "base/text.h"

namespace lockstep {
namespace {

LogFormat log_format = LogFormat::kText;

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  if (level == LogLevel::kInfo) return spdlog::level::info;
  return level == LogLevel::kWarning ? spdlog::level::warn : spdlog::level::err;
}

nlohmann::ordered_json FieldsOf(const LogContext& context) {
  auto fields = nlohmann::ordered_json::object();
  if (!context.job.empty()) fields["job"] = context.job;
  if (context.attempt) fields["attempt"] = *context.attempt;
  if (context.rank) fields["rank"] = *context.rank;
  if (!context.node.empty()) fields["node"] = context.node;
  return fields;
}

// What follows the time, the level and the source, which spdlog writes.
std::string RestOfLine(const LogContext& context, std::string_view message) {
  nlohmann::ordered_json fields = FieldsOf(context);
  if (log_format == LogFormat::kJson) {
    fields["message"] = message;
    return fields
        .dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace)
        .substr(1);
  }
  std::string line;
  for (const auto& [key, value] : fields.items()) {
    line += fmt::format(
        "{}{}={}", line.empty() ? "[" : " ", key,
        value.is_string() ? value.get<std::string>() : value.dump());
  }
  return OneLine(
      fmt::format("{}{}{}", line, line.empty() ? "" : "] ", message));
}

}  // namespace

void SetLogFormat(LogFormat format) { log_format = format; }

LogFormat CurrentLogFormat() { return log_format; }

void SetUpLogging(const std::string& source, LogLevel least) {
  auto logger = std::make_shared<spdlog::logger>(
      source, std::make_shared<spdlog::sinks::stderr_sink_mt>());
  if (log_format == LogFormat::kJson) {
    logger->set_pattern(
        R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","source":"%n",%v)",
        spdlog::pattern_time_type::utc);
  } else {
    logger->set_pattern("%Y-%m-%d %H:%M:%S.%e %l [%n] %v");
  }
  logger->set_level(ToSpdlog(least));
  spdlog::set_default_logger(std::move(logger));
}

void WriteLog(LogLevel level, std::string_view message) {
  WriteLog(level, {}, message);
}

void WriteLog(LogLevel level, const LogContext& context,
              std::string_view message) {
  spdlog::logger& logger = *spdlog::default_logger_raw();
  if (logger.should_log(ToSpdlog(level)))
    logger.log(ToSpdlog(level), RestOfLine(context, message));
}

void RelayLog(const LogContext& context, std::string_view line) {
  constexpr size_t kTimeBytes = std::size("2000-01-01 00:00:00.000");
  const std::string_view rest = line.substr(std::min(kTimeBytes, line.size()));
  const size_t end = rest.find("] ");
  for (const auto& [start, level] : {std::pair{"info [", LogLevel::kInfo},
                                     {"warning [", LogLevel::kWarning},
                                     {"error [", LogLevel::kError}}) {
    if (rest.starts_with(start) && end != std::string_view::npos)
      return WriteLog(level, context, rest.substr(end + 2));
  }
  WriteLog(LogLevel::kInfo, context, line);
}

void Crash(std::string_view message) {
  fmt::print(stderr, "Internal error: {}\n", message);
  std::abort();
}

}  // namespace lockstep
