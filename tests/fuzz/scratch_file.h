#pragma once

#include <fcntl.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "base/file.h"
#include "base/logging.h"

namespace lockstep {

// Puts a fuzzer's input where a reader of files can get it.
inline std::string ScratchFile(std::string_view name, std::string_view bytes) {
  static const std::string kFolder = [] {
    std::string folder =
        std::filesystem::temp_directory_path() / "lockstep-fuzz.XXXXXX";
    if (mkdtemp(folder.data()) == nullptr) Crash("There is no scratch folder.");
    return folder;
  }();
  std::string path = JoinPath(kFolder, name);
  const auto file = OpenFile(path, O_WRONLY | O_CREAT | O_TRUNC);
  if (!file.ok() || !WriteAll(file->get(), bytes, path).ok())
    Crash("Cannot write " + path);
  return path;
}

}  // namespace lockstep
