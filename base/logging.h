// Log lines on standard error. Only logging.cc includes spdlog, which is slow
// to compile.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

namespace lockstep {

enum class LogLevel { kInfo, kWarning, kError };

// `source` names this process in each line. Call it before starting threads.
void SetUpLogging(const std::string& source, LogLevel least);

void WriteLog(LogLevel level, std::string_view message);

template <typename... Args>
void LogInfo(fmt::format_string<Args...> format, Args&&... args) {
  WriteLog(LogLevel::kInfo, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void LogWarning(fmt::format_string<Args...> format, Args&&... args) {
  WriteLog(LogLevel::kWarning,
           fmt::format(format, std::forward<Args>(args)...));
}

// Ends the process. For our own broken invariants, never for bad input.
[[noreturn]] void Crash(std::string_view message);

}  // namespace lockstep
