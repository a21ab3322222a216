#include "cli/terminal.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>

#include "base/environment.h"
#include "base/file.h"
#include "base/terminal_output.h"
#include "base/text.h"
#include "config/job_file.h"

namespace lockstep::cli {
namespace {

constexpr std::string_view kClearLine = "\r\x1b[K";

// A closed pipe or terminal is no reason to stop a job.
void Write(int fd, std::string_view text) {
  WriteAll(fd, text, "").IgnoreError();
}

}  // namespace

void PrintResult(std::string_view text) {
  WriteStandardOutput(text).IgnoreError();
}

void PrintError(const absl::Status& status) {
  for (const std::string& error : ErrorsListedIn(status))
    PrintRemark((absl::IsCancelled(status) ? "" : "error: ") + error);
}

void PrintRemark(std::string_view text) {
  Write(STDERR_FILENO,
        fmt::format("{}{}\n", HasLiveLine() ? kClearLine : "", OneLine(text)));
}

bool HasLiveLine() {
  return isatty(STDERR_FILENO) == 1 && Variable({"TERM"}) != "dumb";
}

void ShowLiveLine(std::string_view text) {
  if (!HasLiveLine()) return;
  // A line that wrapped could not be replaced.
  winsize size{};
  const bool known =
      ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1;
  Write(STDERR_FILENO,
        fmt::format("{}{}", kClearLine,
                    OneLine(text).substr(0, known ? size.ws_col - 1 : 79)));
}

std::string FormatTable(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], OneLine(row[i]).size());
  }
  std::string table;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i)
      line += fmt::format("{:{}}  ", OneLine(row[i]), widths[i]);
    table += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return table;
}

}  // namespace lockstep::cli
