// Output for people. Control characters in users' text are shown as escapes, so
// that text cannot drive the terminal.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace lockstep::cli {

// Results go to standard output at once, and to a pipe or a file as they are.
void PrintResult(std::string_view text);

// A line for each error that `status` lists.
void PrintError(const absl::Status& status);

// A line of progress or an error, on standard error, above any live line.
void PrintRemark(std::string_view text);

// Whether standard error can show a live line.
bool HasLiveLine();

// Replaces the last line of the terminal; "" clears it.
void ShowLiveLine(std::string_view text);

// Left-aligned columns.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows);

}  // namespace lockstep::cli
