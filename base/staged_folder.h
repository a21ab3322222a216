#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "base/file.h"
#include "base/signals.h"

namespace lockstep {

// A command's result, which is filled beside its place and appears there whole.
// A stop signal removes it and ends the process, so call BlockStopSignals
// first. What a killed process left is removed by the next.
class StagedFolder {
 public:
  // Refuses a `to` that exists, unless it is an empty folder.
  static absl::StatusOr<std::unique_ptr<StagedFolder>> Create(
      const std::string& to);
  ~StagedFolder();

  // The folder to fill.
  std::string path() const { return JoinPath(staging_, "model"); }
  // Beside it, for files that are not ready to go in.
  const std::string& scratch() const { return staging_; }

  absl::Status Commit();

 private:
  StagedFolder() = default;

  std::string to_;
  std::string staging_;
  UniqueFd lock_;
  // So that a folder that is being removed is never put in place.
  std::mutex mutex_;
  std::optional<StopSignalListener> listener_;
};

}  // namespace lockstep
