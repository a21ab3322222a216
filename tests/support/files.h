// Files for tests to work on.
#pragma once

#include <string>
#include <string_view>

namespace lockstep {

// A path in the checkout, such as "tests/golden/gpt2".
std::string SourcePath(std::string_view relative);

// Fails the test, and gives "", if the file cannot be read.
std::string Contents(const std::string& path);

// A fresh folder that is removed with all it holds. Its name has a space in it,
// so every test also covers such paths.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  ~TempFolder();

  const std::string& path() const { return path_; }
  std::string Path(std::string_view name) const;

  // Creates any folders in `name`, and returns the file's path.
  std::string Write(std::string_view name, std::string_view bytes) const;

 private:
  std::string path_;
};

}  // namespace lockstep
