#pragma once

#include <functional>
#include <string>
#include <vector>

#include "worker/storage/output_folder.h"

namespace lockstep {

// An output folder's models/, and the links `model`, `best` and `adapter` that
// lead into it. It changes nothing once a later attempt has started.
// A bucket has no renames, so there an export is written in its place, between
// its mark as unused and its checksums.
// Ownership: borrows the folder.
class JobExports {
 public:
  explicit JobExports(const OutputFolder& folder) : folder_(folder) {}

  static bool IsAdapterOnly(const std::string& exported);

  // The exports of this step that a link leads to, `model`'s first.
  std::vector<std::string> Find(int step) const;

  // Has `write` fill a new folder, and returns its path.
  absl::StatusOr<std::string> Write(
      int step, bool adapter_only,
      const std::function<absl::Status(const std::string& folder)>& write)
      const;

  absl::Status PointBestAt(const std::string& exported) const;
  absl::Status PointAdapterAt(const std::string& exported) const;
  // `adapter` if the export has one, and then `model`. If it has only an
  // adapter, `model` is removed, since that is an earlier step's.
  absl::Status PointResultsAt(const std::string& exported) const;

  // What earlier attempts were writing or removing when they were killed.
  absl::Status RemoveUnfinished() const;
  // Those that no link leads to. One stays if a job has started from it or
  // waits to, or if someone has added a file to it.
  absl::Status RemoveSuperseded() const;

 private:
  std::string PathOf(std::string_view name) const;
  std::string PartialPath() const;
  // The names of the exports that the links lead to.
  std::vector<std::string> Linked() const;
  // A job that starts from it may remove its mark at any moment.
  absl::Status RemoveIfStillMarked(const std::string& name) const;
  absl::Status Point(const char* link, const std::string& target) const;

  const OutputFolder& folder_;
};

}  // namespace lockstep
