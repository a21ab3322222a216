#pragma once

#include <map>
#include <set>
#include <string>

#include "server/uploads/user_storage.h"

namespace lockstep {

// Turns the paths of a user's machine into those of their storage area, as
// lockstep.v1.Uploads describes it.
// Ownership: borrows the storage.
class PathMapping {
 public:
  // `named` has the StoredFolderOf each path that any job names, and `awaited`
  // is the output_dir of the job that the new ones wait for, or "".
  static absl::StatusOr<PathMapping> Create(const UserStorage& storage,
                                            const v1::Uploads& uploads,
                                            std::set<std::string> named,
                                            std::string awaited);

  const std::set<std::string>& input_ids() const { return input_ids_; }

  void Apply(v1::JobSpec& spec) const;
  // The error, with uploaded files under the names that their user knows.
  absl::Status WithLocalPaths(const absl::Status& error) const;

 private:
  explicit PathMapping(const UserStorage& storage) : storage_(storage) {}

  // "" if it leads into no job's output.
  std::string InEarlierOutput(const std::string& path) const;

  const UserStorage& storage_;
  std::set<std::string> named_;
  std::string awaited_;
  std::set<std::string> input_ids_;
  std::map<std::string, std::string> uploaded_;    // By local path.
  std::map<std::string, std::string> local_tops_;  // By stored folder.
};

}  // namespace lockstep
