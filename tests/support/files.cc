#include "tests/support/files.h"

#include <fcntl.h>

#include <cstdlib>
#include <filesystem>

#include "base/environment.h"
#include "base/file.h"
#include "base/logging.h"
#include "tests/support/status_matchers.h"

namespace lockstep {

std::string SourcePath(std::string_view relative) {
  // A bundle carries the files that its tests read.
  const std::string moved = Variable({"LOCKSTEP_SOURCE_DIR"});
  return JoinPath(moved.empty() ? LOCKSTEP_SOURCE_DIR : moved, relative);
}

std::string Contents(const std::string& path) {
  const auto bytes = ReadFile(path, int64_t{1} << 30);
  EXPECT_OK(bytes);
  return bytes.value_or("");
}

TempFolder::TempFolder()
    : path_(std::filesystem::temp_directory_path() / "lockstep test.XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr)
    Crash(MessageOf(SystemError("create", path_)));
}

TempFolder::~TempFolder() { EXPECT_OK(RemoveRecursively(path_)); }

std::string TempFolder::Path(std::string_view name) const {
  return JoinPath(path_, name);
}

std::string TempFolder::Write(std::string_view name,
                              std::string_view bytes) const {
  std::string path = Path(name);
  EXPECT_OK(CreateFolders(ParentFolder(path)));
  const UniqueFd file = ValueOf(OpenFile(path, O_WRONLY | O_CREAT | O_TRUNC));
  EXPECT_OK(WriteAll(file.get(), bytes, path));
  return path;
}

}  // namespace lockstep
