#include "worker/storage/kernel_choices.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace lockstep {
namespace {

// Version 1 was the one line attention=NAME.
constexpr const char* kChoicesVersionKey = "format_version";
constexpr const char* kChoicesVersion = "2";

}  // namespace

absl::StatusOr<KernelChoices> ParseKernelChoices(const std::string& text,
                                                 const std::string& source) {
  KernelChoices choices;
  int number = 0;
  for (std::string line :
       std::vector<std::string>(absl::StrSplit(text, '\n'))) {
    ++number;
    absl::StripAsciiWhitespace(&line);
    if (line.empty()) continue;
    const size_t equals = line.find('=');
    if (equals == std::string::npos) {
      return FailedPrecondition(
          "{}:{}: the line is not KEY=VALUE. Remove it, or remove the file to "
          "have the kernels picked again.",
          source, number);
    }
    choices[line.substr(0, equals)] = line.substr(equals + 1);
  }
  const auto version = choices.extract(kChoicesVersionKey);
  if (!version || version.mapped() == kChoicesVersion) return choices;
  return FailedPrecondition(
      "{} has format version {:.20}, and this Lockstep reads up to {}. Upgrade "
      "Lockstep.",
      source, version.mapped(), kChoicesVersion);
}

std::string FormatKernelChoices(const KernelChoices& choices) {
  std::string text =
      fmt::format("{}={}\n", kChoicesVersionKey, kChoicesVersion);
  for (const auto& [key, value] : choices)
    text +=
        fmt::format("{}={}\n", key, absl::StrReplaceAll(value, {{"\n", " "}}));
  return text;
}

}  // namespace lockstep
