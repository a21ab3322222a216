// A storage area is one user's part of a coordinator's --storage:
//   STORAGE/lockstep-user-storage/USER/area.json   Shows a node that it is
//   there.
//                                     /inputs/ID/  An upload, by its contents.
//                                     /outputs/ID/ A job's, by its output_dir.
//                                     /scratch/    Files on their way in or
//                                     out.
// A path says by itself which area it is in, so AllowedPaths keeps users apart
// even where the storage lies in a folder that all of them may use.
#pragma once

#include <string>
#include <string_view>

#include "base/file.h"

namespace lockstep {

inline constexpr std::string_view kStorageAreasName = "lockstep-user-storage";
inline constexpr const char* kStorageMarkerName = "area.json";

// `user` is empty where there are no tokens.
inline std::string StorageAreaFor(const std::string& storage,
                                  const std::string& user) {
  return JoinPath(JoinPath(storage, kStorageAreasName),
                  user.empty() ? "_local" : user);
}

// The area that `path` is at or under, or "".
inline std::string StorageAreaOf(const std::string& path) {
  const std::string areas = fmt::format("/{}/", kStorageAreasName);
  const size_t at = path.find(areas);
  if (at == std::string::npos) return "";
  return path.substr(0, path.find('/', at + areas.size()));
}

}  // namespace lockstep
