#include "base/nccl_settings.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <sstream>

#include "absl/strings/ascii.h"
#include "base/environment.h"
#include "base/file.h"

namespace lockstep {
namespace {

// NCCL trims nothing, and the first value of a name stands.
void AddSetting(const std::string& line, const std::string& file,
                NcclSettings& settings) {
  const size_t equals = line.find('=');
  if (line.starts_with("NCCL_") && equals != std::string::npos)
    settings.insert({line.substr(0, equals), {line.substr(equals + 1), file}});
}

void AddSettingsOfFile(const std::string& path, NcclSettings& settings) {
  std::istringstream lines(ReadFile(path, 1 << 20).value_or(""));
  for (std::string line; std::getline(lines, line);)
    AddSetting(line, path, settings);
}

}  // namespace

NcclSettings ReadNcclSettings() {
  NcclSettings settings;
  for (char** entry = environ; *entry != nullptr; ++entry)
    AddSetting(*entry, "", settings);
  if (const std::string named = Variable({"NCCL_CONF_FILE"}); !named.empty()) {
    AddSettingsOfFile(named, settings);
  } else if (const passwd* user = getpwuid(getuid())) {
    AddSettingsOfFile(JoinPath(user->pw_dir, ".nccl.conf"), settings);
  }
  AddSettingsOfFile("/etc/nccl.conf", settings);
  std::erase_if(settings,
                [](const auto& entry) { return entry.second.value.empty(); });
  return settings;
}

std::string NcclValue(const NcclSettings& settings, const std::string& name) {
  const auto found = settings.find(name);
  return found == settings.end() ? "" : found->second.value;
}

bool NcclIsOn(const NcclSettings& settings, const std::string& name) {
  return std::strtoll(NcclValue(settings, name).c_str(), nullptr, 0) != 0;
}

bool NcclIsNever(const NcclSettings& settings, const std::string& name) {
  const std::string level = absl::AsciiStrToUpper(NcclValue(settings, name));
  return level == "LOC" || level == "0";
}

bool NcclListSelects(std::string list, const std::string& device, int port) {
  const bool inverted = list.starts_with('^');
  list.erase(0, inverted ? 1 : 0);
  const bool exact = list.starts_with('=');
  list.erase(0, exact ? 1 : 0);
  bool empty = true;
  std::istringstream entries(list);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const size_t colon = entry.find(':');
    const std::string name = entry.substr(0, colon);
    if (name.empty()) continue;
    empty = false;
    if ((exact ? device == name : device.starts_with(name)) &&
        (port == 0 || colon == std::string::npos ||
         std::atoi(&entry[colon + 1]) == port))
      return !inverted;
  }
  return empty != inverted;
}

}  // namespace lockstep
